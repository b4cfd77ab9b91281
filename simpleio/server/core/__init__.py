"""The server's rules. Pure: nothing here locks, reads a clock or does I/O."""
