"""blinker signals that hold receivers strongly, keep their order and survive their failures.

A signal can have receivers and still call none: it is muted, or they are for another sender. Code that
confirms or discards something because a receiver has seen it must ask `Signal.offer` or
`Signal.has_receiver_for`, and never look at ``receivers``. Otherwise a sender is told of a success that
nobody saw.
"""

import inspect
import signal
import traceback
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, TypeVar

import blinker

from ._system.log_limits import LogLimiter
from ._system.threads import forked_in_handler, report

F = TypeVar("F", bound=Callable[..., Any])


def require_plain(function: object) -> None:
    # Every `send` with a callback comes here, and `inspect` is slow to say the same.
    inner = function.__func__ if type(function) is MethodType else function
    if type(inner) is FunctionType:
        if not (inner.__code__.co_flags & inspect.CO_COROUTINE or inner.__dict__):  # it may be marked async
            return
    elif type(inner) is BuiltinFunctionType:
        return
    if not callable(function):
        raise TypeError(f"expected a function, not {type(function).__name__}")
    if inspect.iscoroutinefunction(function):
        raise TypeError("simpleio calls plain functions: an `async def` would never be awaited")


def stops_the_worker(error: BaseException) -> bool:
    """Anything else is the failure of users' code: CancelledError, gevent's Timeout, its own ``sys.exit``."""
    if isinstance(error, KeyboardInterrupt) or type(error).__name__ == "GreenletExit":
        return True
    return forked_in_handler() or bool(exit_signals(error))


def exit_signals(error: BaseException) -> set[int]:
    """The signals whose handler raised this ``SystemExit``, which is how web servers stop a worker."""
    if not isinstance(error, SystemExit):
        return set()
    raisers = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    return {each for each in signal.Signals if getattr(signal.getsignal(each), "__code__", None) in raisers}


class _OrderedSet(dict[Any, None]):
    def add(self, item: Any) -> None:
        self[item] = None

    def discard(self, item: Any) -> None:
        self.pop(item, None)


class Signal(blinker.Signal):
    """A ``blinker.Signal`` whose receivers are called in the order they connected."""

    set_class = _OrderedSet  # type: ignore[assignment]

    def __init__(self, doc: str | None = None) -> None:
        self._muted = False
        self._unmuted: blinker.Signal | None = None
        self._log_limiter = LogLimiter()
        super().__init__(doc)

    @property
    def is_muted(self) -> bool:
        return self._muted

    @is_muted.setter
    def is_muted(self, muted: bool) -> None:
        self._muted = muted
        if not muted and self._unmuted is not None:
            self._unmuted.send(self)

    def on_new_receiver(self, wake: Callable[..., object]) -> None:
        """Call ``wake``, which is held weakly, whenever `has_receiver_for` may have become true."""
        if self._unmuted is None:
            self._unmuted = blinker.Signal()
        self._unmuted.connect(wake)
        self.receiver_connected.connect(wake)

    def has_receiver_for(self, sender: object) -> bool:
        """Whether emitting for ``sender`` now would call any receiver."""
        return not self._muted and next(self.receivers_for(sender), None) is not None

    def connect(self, receiver: F, sender: Any = blinker.ANY, weak: bool = False) -> F:
        """Add a receiver, and keep it alive unless ``weak`` is true."""
        require_plain(receiver)
        return super().connect(receiver, sender, weak)

    def emit(self, sender: object, **arguments: Any) -> list[BaseException]:
        """Call every receiver in this thread. Log what they raise, and return it."""
        return self.offer(sender, **arguments) or []

    def offer(self, sender: object, **arguments: Any) -> list[BaseException] | None:
        """Like `emit`, but return None if no receiver was called."""
        called = False
        errors: list[BaseException] = []
        for receiver in () if self._muted else self.receivers_for(sender):
            called = True
            try:
                receiver(sender, **arguments)
            except BaseException as error:
                if stops_the_worker(error):
                    raise
                report("A signal receiver failed", error, self._log_limiter)
                errors.append(error)
        return errors if called else None


class PeerSignals:
    """The signals of a server, and most of a client's."""

    def __init__(self) -> None:
        self.message = Signal("Every message, before its handler: (sender, message=...)")
        self.error = Signal("Every failed attempt and handler failure: (sender, error=...)")
        self.connected = Signal()
        self.disconnected = Signal()
