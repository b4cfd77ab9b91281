"""blinker signals that hold receivers strongly, keep their order and survive their failures."""

import inspect
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import blinker

from .threads import forked_in_handler

log = logging.getLogger("simpleio")

F = TypeVar("F", bound=Callable[..., Any])


def require_plain(function: object) -> None:
    if not callable(function):
        raise TypeError(f"expected a function, not {type(function).__name__}")
    if inspect.iscoroutinefunction(function):
        raise TypeError("simpleio calls plain functions: an `async def` would never be awaited")


def stops_the_worker(error: BaseException) -> bool:
    """Anything else is the failure of users' code, CancelledError and gevent's Timeout included."""
    return (
        isinstance(error, KeyboardInterrupt) or type(error).__name__ == "GreenletExit" or forked_in_handler()
    )


class _OrderedSet(dict[Any, None]):
    def add(self, item: Any) -> None:
        self[item] = None

    def discard(self, item: Any) -> None:
        self.pop(item, None)


class Signal(blinker.Signal):
    """A ``blinker.Signal`` whose receivers are called in the order they connected."""

    set_class = _OrderedSet  # type: ignore[assignment]

    def connect(self, receiver: F, sender: Any = blinker.ANY, weak: bool = False) -> F:
        """Add a receiver, and keep it alive unless ``weak`` is true."""
        require_plain(receiver)
        return super().connect(receiver, sender, weak)

    def emit(self, sender: object, **arguments: Any) -> list[BaseException]:
        """Call every receiver in this thread. Log what they raise, and return it."""
        errors: list[BaseException] = []
        for receiver in () if self.is_muted else self.receivers_for(sender):
            try:
                receiver(sender, **arguments)
            except BaseException as error:
                if stops_the_worker(error):
                    raise
                log.exception("A signal receiver failed")
                errors.append(error)
        return errors


class PeerSignals:
    """The signals of a server, and most of a client's."""

    def __init__(self) -> None:
        self.message = Signal("Every message, before its handler: (sender, message=...)")
        self.error = Signal("Every failed attempt and handler failure: (sender, error=...)")
        self.connected = Signal()
        self.disconnected = Signal()
