"""Requests of any kind: where they go, the connections, and the threads that make them."""
