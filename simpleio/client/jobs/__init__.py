"""Working on job queues: a pure core, and the part of the runtime that drives it."""
