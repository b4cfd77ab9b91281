"""The client's waits that are not options of their own."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Timings:
    """All in seconds. Only tests pass others, as ``Client(timings=...)``."""

    greeting: float = 0.5  # that a server gets to answer a request which asked not to be held
    goodbye: float = 0.5  # for a goodbye; without one, the server only takes longer to see that we have gone
    exit_outage: float = 1.0  # that an exit waits for a server that is failing; and then for acks
    linger: float = 0.002  # that a poll waits for quick handlers, so that their acks ride with it
    quick_job: float = 0.02  # that a worker with no free slot waits for a job to end, before it polls
    progress: float = 1.0  # between a worker's requests with progress
    gather: float = 1.0  # that acks which nobody waits for may wait for others, beside an event stream
    full_inbox: float = 1.0  # that a poll waits for room in the inbox
    unclaimed: float = 3.0  # from the first message until a client that takes none passes them
    held: float = 0.01  # after which our server's answer to a poll counts as held
    quick: float = 0.25  # before which any other answer to a poll counts as not held
    first_event: float = 2.0  # that an event stream's first event may take
    stream_pause: float = 60.0  # without event streams after one is blamed, the first time
    relearn: float = 600.0  # after which a proxy's limit, of time or size, is tried again
    glance: float = 1.0  # between an alarm's looks at the clock, so that it rings soon after a suspension


DEFAULT_TIMINGS = Timings()
