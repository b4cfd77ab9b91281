"""Messages, limits and wire formats. Nothing here has a socket, a thread or a clock."""
