"""The file in which a client keeps its unconfirmed messages across restarts."""
