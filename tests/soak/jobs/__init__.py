"""The soak of job queues. It shares the stores and the conventions of the one for messages."""
