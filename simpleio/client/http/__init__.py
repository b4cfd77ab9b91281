"""The client's requests: where they go, the connections, and the threads that make them."""
