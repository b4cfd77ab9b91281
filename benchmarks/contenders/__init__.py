"""One module for each library. Its ``start()`` is a context manager that gives a connected ``Pair``."""
