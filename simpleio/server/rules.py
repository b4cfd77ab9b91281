"""A server's times and limits. The defaults here are those of `Server`."""

from dataclasses import dataclass, fields

from .. import options
from ..protocol.limits import MAX_ID, MAX_MESSAGE, MAX_QUEUE, MAX_QUEUE_BYTES, MAX_REQUEST


@dataclass(frozen=True, kw_only=True)
class Timings:
    """Seconds that the guarantees are written around. Only tests pass others, as ``Server(timings=...)``."""

    lease: float = 3.0  # for which a killed worker keeps others from its clients' messages
    lease_grace: float = 2.0  # more, once that is noticed: it may be the store that was away, not the worker
    heartbeat: float = 1.0
    slice: float = 1.0  # of handling, after which a batch is recorded as far as it got
    at_hand: float = 2.0  # after a client's last request, for which a refusal waits for its answer
    logout_pause: float = 1.0  # for a logout's response to clear the cookie, before a poll is held again
    login_fresh: float = 1.0  # for which the result of `authenticate` is trusted
    commit_tolerance: float = 1.0  # by which a transaction's `now` may be off as a remote store commits it
    stall: float = 10.0  # without progress, after which an ASGI response that has outlasted its hold is cut
    sweep: float = 1.0  # between looks for records that are due
    bystander_lag: float = 5.0  # for which a process that serves nobody leaves tidying to the others


@dataclass(frozen=True, kw_only=True)
class Rules:
    hold: float = 25
    ttl: float = 86_400
    offline_after: float = 40
    max_message_size: int = MAX_MESSAGE
    max_request_size: int = MAX_REQUEST
    max_mailbox: int = MAX_QUEUE
    max_mailbox_bytes: int = MAX_QUEUE_BYTES
    max_id_length: int = MAX_ID
    max_clients: int = 256
    max_anonymous: int = 100_000
    max_attempts: int = 3
    timings: Timings = Timings()

    def __post_init__(self) -> None:
        options.seconds("hold", self.hold, zero=True)
        options.seconds("ttl", self.ttl)
        options.seconds("offline_after", self.offline_after)
        for field in fields(self):
            if field.name.startswith("max_"):
                options.count(field.name, getattr(self, field.name))
        options.count("max_id_length", self.max_id_length, least=32)  # our own ids must fit
        if self.max_message_size >= self.max_request_size:
            raise ValueError("max_message_size must be below max_request_size")

    @property
    def longest_hold(self) -> float:
        """A client is seen when its poll begins, so a poll must end before that sighting is too old."""
        return min(self.hold, 0.75 * self.offline_after)

    @property
    def response_budget(self) -> int:
        """Bytes of acks, or of messages, after which the largest message still fits in a response."""
        return (self.max_request_size - self.max_message_size) // 2
