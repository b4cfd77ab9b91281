"""What an exchange asks of its driver. Each docstring says what the driver sends back."""

from collections.abc import Callable, Generator
from enum import Enum
from typing import Any, TypeVar

from msgspec import Struct

from ..protocol.messages import Ack, Envelope, Response

T = TypeVar("T")


class Transact(Struct):
    """Run ``action`` in a transaction on the user's mailbox. Send back its result.

    ``light`` says that it takes no messages and few acks, and so may succeed or fail with other users' ones.
    """

    action: Callable[[Any], Any]
    light: bool = False


class Handle(Struct):
    """Run the handlers of ``envelopes``, in order, and send back a `Handled`. A `Record` always follows.

    Start no more after ``timings.slice``, once the acks weigh more than ``room``, or at one that has expired.
    ``now`` is the store's time, and ``attempt`` is that of the first envelope.
    """

    envelopes: list[Envelope]
    attempt: int
    now: float
    room: float


class Handled(Struct):
    """``acks`` answer the first envelopes. The other fields say what happened in the next one's handler."""

    acks: list[Ack]
    retry_after: float | None = None
    stopped: bool = False  # the web server is stopping this worker
    killed: bool = False  # and that is for taking too long


class Isolate(Struct):
    """Send back whether this request can be, until it ends, the only one in its process to run a suspect."""


class Record(Struct):
    """Like `Transact`. If it fails, keep trying ``later`` in the background, or handlers would run again."""

    action: Callable[[Any], Any]
    later: Callable[[Any], Any]


class Wait(Struct):
    """Wait for news of the mailbox, until the request is ``until`` seconds old. Send back a `Woke`."""

    until: float


class Gather(Struct):
    """Let messages collect: sleep until the request is ``until`` seconds old, but no longer than ``most``."""

    until: float
    most: float

    def seconds(self, age: float) -> float:
        return min(self.until - age, self.most)


class Woke(Enum):
    NEWS = "the mailbox has changed"
    TIMEOUT = "the time is up"
    RELEASED = "the client has polled again, or the server is closing"
    HUNG_UP = "the client has closed the connection"
    NO_ROOM = "this process cannot hold another request"


class WaitFailed(Exception):
    """Thrown in after a `Wait`, if a step fails when it is too late to refuse. An empty `Write` follows."""


class Authenticate(Struct):
    """Send back whether the request's credentials still hold."""


class Write(Struct):
    """Give the client this response. With ``more``, it is an event in a stream, and so are any later ones."""

    response: Response
    more: bool = False


Step = Transact | Handle | Isolate | Record | Wait | Gather | Authenticate | Write
Steps = Generator[Step, Any, T]
