"""What an exchange asks of its driver. Each docstring says what the driver sends back."""

from collections.abc import Callable, Generator
from enum import Enum
from typing import Any, TypeVar

from msgspec import Struct

from ...protocol.messages import Envelope, Response
from .mailbox import Mailbox

T = TypeVar("T")


class Transact(Struct):
    """Run ``action`` in a transaction on the user's mailbox. Send back its result."""

    action: Callable[[Mailbox], Any]


class Handle(Struct):
    """Run the handlers of ``envelopes``, in order, and send back their acks. A `Record` always follows.

    Until then, run ``renew`` every second. It returns False if the lease is lost: then start no more.
    Start no more, too, after ``seconds`` or once the acks weigh more than ``room``.
    """

    envelopes: list[Envelope]
    date: str
    renew: Callable[[Mailbox], bool]
    seconds: float
    room: float


class Record(Struct):
    """Like `Transact`. If it fails, keep trying in the background, or the handlers would run again."""

    action: Callable[[Mailbox], Any]


class Wait(Struct):
    """Wait for news of the mailbox, until the request is ``until`` seconds old. Send back a `Woke`."""

    until: float


class Woke(Enum):
    NEWS = "the mailbox has changed"
    TIMEOUT = "the time is up"
    RELEASED = "the client has polled again or hung up, or the server is closing"
    NO_ROOM = "this process cannot hold another request"


class Authenticate(Struct):
    """Send back whether the request's credentials still hold."""


class Write(Struct):
    """Give the client this response."""

    response: Response


Step = Transact | Handle | Record | Wait | Authenticate | Write
Steps = Generator[Step, Any, T]
