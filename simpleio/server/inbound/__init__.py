"""Messages up: each runs once and in order, under a lease, and its ack is put on record."""
