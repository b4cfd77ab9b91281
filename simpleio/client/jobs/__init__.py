"""Working on job queues: a pure core, and its driver."""
