"""All that a driver knows of a request.

A request is one generator of these steps, made by `http.gateway.Gateway.steps`. Its driver carries each step
out, and sends back what the step's docstring says or throws in what the step raised. The generator returns
its whole reply, or None if it has written a stream. It may be closed at any step.

So a kind of request needs no thread, event loop or clock of its own, and a test can interleave requests.
"""

from collections.abc import Awaitable, Callable, Coroutine, Generator, Hashable
from enum import Enum
from typing import Any, Protocol, TypeVar

from msgspec import Struct

T = TypeVar("T")

UNHELD_PAUSE_S = 0.5  # between the requests of a client that cannot be held

#: A key that no record has. The requests that listen to it take at most half of the places together.
NO_LOGIN = "\0simpleio no login"

#: Starts a job on a thread, and gives a future. A task would be cancelled when its loop ends.
OnThread = Callable[[Callable[[], Any]], Awaitable[Any]]

#: Runs a coroutine on an event loop, and blocks for its result.
Await = Callable[[Coroutine[Any, Any, Any]], Any]


# The store


class Transact(Struct):
    """Run ``action`` in a transaction on the record ``key``. Send back its result.

    ``light`` says that it writes little, and so may succeed or fail with those of other records.
    """

    key: str
    action: Callable[[Any], Any]
    light: bool = False


class UseStore(Struct):
    """Run a job of ours that blocks on the store. Send back its result."""

    job: Callable[[], Any]


# The site's code


class Ask(Struct):
    """Send back the result of one of the site's hooks, which may block or, under ASGI, be async."""

    hook: Callable[..., Any]
    arguments: tuple[Any, ...]


class AskAgain(Struct):
    """Like `Ask`, later in a held request. ``hook`` gets the site's request with nothing cached."""

    hook: Callable[[Any], Any]


class Detach(Struct):
    """Handlers will run, so from here on nothing may cut a step short. Some may be ``on_loop``."""

    on_loop: bool


class Runnable(Protocol):
    def run(self, wait_for: Await | None) -> Any: ...

    async def run_async(self, on_thread: OnThread) -> Any: ...


class RunHandlers(Struct):
    """Send back the result of ``handlers``, run in the way that suits the driver. It follows a `Detach`."""

    handlers: Runnable


# Waiting


class Listen(Struct):
    """Take a place among the held requests, for up to ``seconds``. Send back whether there was one.

    It comes at most once, and before the records are first read, so that no news of ``keys`` is lost. It
    releases this process's older request of the same ``name``, even with no ``seconds``. If the client is
    found to have gone while it is held, the driver does ``at_hang_up``.

    ``line`` is a key whose news is of use to only one request, as a job is. Those that listen to it
    stand in line: see `http.waiters`. A driver also makes sure, where it can, that the client is still there.
    """

    name: Hashable
    keys: tuple[str, ...]
    seconds: float
    at_hang_up: Transact | None = None
    line: str | None = None


class WaitForNews(Struct):
    """Wait for news of a key, until the request is ``until`` seconds old. Send back a `Woke`."""

    until: float


class Woke(Enum):
    NEWS = "a record may have changed"
    TIMEOUT = "the time is up"
    RELEASED = "the client has asked again or gone, or the server is closing"
    NO_ROOM = "`Listen` found no place"


class Gather(Struct):
    """Let messages collect: sleep until the request is ``until`` seconds old, but no longer than ``most``."""

    until: float
    most: float

    def seconds(self, age: float) -> float:
        return min(self.until - age, self.most)


class TooLateToRefuse(Exception):
    """Thrown in for a step's refusal, if a `WaitForNews` or a `Write` has already sent the status 200.

    A stream lets it pass, and ends. Otherwise return a body that says nothing: the next request is told.
    """


# The connection


class ReadBody(Struct):
    """Send back the request's body, of at most ``limit`` bytes. ``length`` is what its head declares."""

    length: int | None
    limit: int


class Write(Struct):
    """Send ``data`` as it is, as the next part of an event stream.

    ``awaits_answer`` says that others wait for the client to answer this, so a hang-up should be looked for.
    """

    data: bytes
    awaits_answer: bool = False


def as_event(json: bytes) -> bytes:
    """A line break in JSON can only be white space, as in a reply that another peer has sent."""
    if b"\n" in json or b"\r" in json:
        json = json.translate(None, b"\r\n")
    return b"data: %b\n\n" % json


Step = (
    Transact
    | UseStore
    | Ask
    | AskAgain
    | Detach
    | RunHandlers
    | Listen
    | WaitForNews
    | Gather
    | ReadBody
    | Write
)
Steps = Generator[Step, Any, T]
