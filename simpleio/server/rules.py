"""A server's times and limits."""

from dataclasses import dataclass, fields

from .. import options


@dataclass(frozen=True, kw_only=True)
class Rules:
    hold: float
    ttl: float
    offline_after: float
    max_message_size: int
    max_request_size: int
    max_mailbox: int
    max_mailbox_bytes: int
    max_id_length: int
    max_clients: int
    max_anonymous: int
    max_attempts: int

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
