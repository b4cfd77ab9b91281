"""Job queues: each job goes to one worker of a pool. Start with `queue`, which has the rules."""
