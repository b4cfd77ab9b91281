"""The one point at which telemetry attaches to clients and servers. `simpleio.otel` implements it.

While `current` is None, a message costs a test of that name where it is sent and where it is handled, and
nothing else. Invariant: an observer changes no outcome, and holds no client, server or delivery alive.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Literal, Protocol, TypeVar

from .errors import Retry
from .protocol.messages import Ack

T = TypeVar("T")

Side = Literal["client", "server"]
Headers = dict[str, str] | None

#: Is told once how a message ended, such as "succeeded". Locks are held, so it may only take a note.
Follower = Callable[[str], None]


class ObservedRun(Protocol):
    """One attempt to handle one message. An async handler's starts on one thread and ends on another."""

    def active(self) -> AbstractContextManager[object]:
        """Entered around users' code."""

    def end(self, result: Ack | Retry | None) -> None:
        """None means that the worker was stopped before there was a result."""


class Observer(Protocol):
    def send(self, side: Side, event: str | None, headers: Headers, send: Callable[[Headers], T]) -> T:
        """Call ``send`` with the headers to use, and return its delivery or its list of them."""

    def publish(self, event: str | None, headers: Headers, publish: Callable[[Headers], T], count: int) -> T:
        """Likewise for a publish, of ``count`` messages that have no delivery."""

    def restored(self, event: str | None, headers: Headers) -> Follower:
        """An outbox holds this message from an earlier run. Locks may be held."""

    def handle(self, side: Side, event: str | None, has_handler: bool, headers: Headers) -> ObservedRun:
        """Without ``has_handler``, the event's name is whatever the peer chose."""

    def work(self, queue: str, headers: Headers, waited: float) -> ObservedRun:
        """A job is about to run, which ``waited`` this many seconds for a worker."""

    def passed(self, count: int) -> None:
        """A client has left these messages on the server, for want of a handler."""

    def received(self, event: str | None, headers: Headers) -> None:
        """A client's ``receive`` is about to return this message."""

    def store_failed(self, damaged: bool) -> None: ...


class Gauged(Protocol):
    def levels(self) -> dict[str, int]:
        """Depths by name, read without a lock or I/O. Empty once closed, and in a forked child."""


WAITING = "waiting in "  # with a queue's name, the level of its due jobs as its worker last heard

current: Observer | None = None

_gauged: set[weakref.ref[Gauged]] = set()  # it has no lock, so a fork cannot leave one held


def register(runtime: Gauged) -> None:
    """Every runtime does this, because an observer may come later."""
    _gauged.add(weakref.ref(runtime, _gauged.discard))


def total(level: str) -> int | None:
    """The sum over this process's open clients and servers, or None if none has that level."""
    found = [levels[level] for levels in _all_levels() if level in levels]
    return sum(found) if found else None


def waiting() -> dict[str, int]:
    """The depth of each queue that this process works on."""
    found = [each for levels in _all_levels() for each in levels.items()]
    return {level.removeprefix(WAITING): depth for level, depth in found if level.startswith(WAITING)}


def _all_levels() -> list[dict[str, int]]:
    return [runtime.levels() for each in _gauged.copy() if (runtime := each()) is not None]
