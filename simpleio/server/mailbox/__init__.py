"""Messages down: each user's mailbox, the clients that read it, and the deliveries that wait on it.

Start with `moves`, which has every rule of who gets which message.
"""
