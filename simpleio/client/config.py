"""What a client was made with, checked once. It outlives a fork, unlike the runtime."""

from dataclasses import dataclass

from .. import options
from ..handlers import Handlers
from ..protocol.bodies.codec import Codec
from ..protocol.wire import Wire
from ..signals import PeerSignals, Signal
from .http.endpoint import Endpoint
from .link.backoff import Backoff
from .mailbox.protocol import Settings
from .multiplexer import Multiplexer


class ClientSignals(PeerSignals):
    def __init__(self) -> None:
        super().__init__()
        self.missed = Signal("The server no longer has something that this client did not handle: (client)")


@dataclass(frozen=True, kw_only=True, repr=False)
class Config:
    endpoint: Endpoint
    wire: Wire
    client_id: str | int
    settings: Settings
    multiplex: Multiplexer
    max_pending: int
    max_pending_bytes: int
    max_response_size: int
    queue_timeout: float
    flush_on_sigterm: bool
    codec: Codec
    signals: ClientSignals
    handlers: Handlers

    def __post_init__(self) -> None:
        settings = self.settings
        options.count("disconnected_after", settings.disconnected_after)
        for name in ("max_pending", "max_pending_bytes", "max_response_size"):
            options.count(name, getattr(self, name))
        options.seconds("poll_timeout", settings.poll_timeout)
        options.seconds("ack_timeout", settings.ack_timeout)
        options.seconds("queue_timeout", self.queue_timeout, zero=True)
        if not isinstance(settings.backoff, Backoff):
            raise TypeError("backoff must be a simpleio.Backoff")
        if not isinstance(self.multiplex, Multiplexer):
            raise TypeError("multiplex must be a simpleio.Multiplexer")
        if self.multiplex._in_use():
            raise ValueError("multiplex is already in use: give each client a new Multiplexer")
        if not settings.overlap and not self.wire.has_acks:
            raise ValueError(f"overlap=False needs protocol='lpio': {self.wire.name} always overlaps")
