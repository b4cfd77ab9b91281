"""What a client was made with. It outlives a fork, unlike the runtime."""

from dataclasses import dataclass

from .. import options
from ..handlers import Handlers
from ..protocol.bodies import Codec
from ..protocol.wire import Wire
from ..signals import PeerSignals, Signal
from .backoff import Backoff
from .endpoint import Endpoint
from .multiplexer import Multiplexer


class ClientSignals(PeerSignals):
    def __init__(self) -> None:
        super().__init__()
        self.missed = Signal("The server no longer has something that this client never got: (client)")


@dataclass(kw_only=True, repr=False)
class Config:
    endpoint: Endpoint
    wire: Wire
    client_id: str | int
    overlap: bool
    receive: bool
    disconnected_after: int
    multiplex: Multiplexer
    backoff: Backoff
    poll_timeout: float
    ack_timeout: float
    max_pending: int
    max_pending_bytes: int
    max_response_size: int
    queue_timeout: float
    flush_on_sigterm: bool
    codec: Codec

    def __post_init__(self) -> None:
        for name in ("disconnected_after", "max_pending", "max_pending_bytes", "max_response_size"):
            options.count(name, getattr(self, name))
        options.seconds("poll_timeout", self.poll_timeout)
        options.seconds("ack_timeout", self.ack_timeout)
        options.seconds("queue_timeout", self.queue_timeout, zero=True)
        if not isinstance(self.backoff, Backoff):
            raise TypeError("backoff must be a simpleio.Backoff")
        if not isinstance(self.multiplex, Multiplexer):
            raise TypeError("multiplex must be a simpleio.Multiplexer")
        if self.multiplex.on_reset is not None or self.multiplex.get():
            raise ValueError("multiplex is already in use: give each client a new Multiplexer")
        if not self.overlap and not self.wire.has_acks:
            raise ValueError(f"overlap=False needs protocol='lpio': {self.wire.name} always overlaps")
        self.signals = ClientSignals()
        self.handlers = Handlers(self.signals, self.codec)
        self.running = False  # whether a forked child should connect on first use
        self.closed = False
