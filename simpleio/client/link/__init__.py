"""What any kind of request learns about the way to the server. Pure: the time is always an argument."""
