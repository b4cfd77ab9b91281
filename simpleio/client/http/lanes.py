"""The threads that carry a core's requests, of whatever kind. They only move bytes and wait.

A lane is a thread with a connection, and carries one request at a time.

Invariant: a lane sleeps until the moment that the core last gave it, and `kick` wakes it if that moment has
moved closer. Waking every lane at every change would cost a thread switch for each message.
Only a lane says whether it sleeps, so `start`, `kick` and `stop` can be repeated after an interrupt.
"""

import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Generic, Protocol, TypeVar

from ..._system.threads import Condition, spawn
from ...errors import Error, ProtocolError
from ...protocol.wire import Encoded
from .. import clock
from ..link.calls import NEVER, NOW, HttpCall
from .transport import Silence, Transport, Unreachable

L = TypeVar("L", bound=Enum)  # a lane; its value names its thread
C = TypeVar("C", bound=HttpCall)
A = TypeVar("A", contravariant=True)  # a decoded response or event
R = TypeVar("R", covariant=True)  # what the core has to report to the user


class Core(Protocol[L, C, A, R]):
    """What lanes need of a pure core. They call it under the lock, and ask for the times after each call."""

    @property
    def flying(self) -> Mapping[L, C]:
        """The calls that have begun and not ended. Reports may still come of others, and must be ignored."""

    def ready_at(self, lane: L) -> float:
        """When the lane should `begin` a call."""

    def abort_at(self) -> float:
        """When to `abort` the call of the first lane, which is the one that polls."""

    def begin(self, lane: L, now: float) -> C: ...

    def succeeded(self, call: C, response: A, now: float, /) -> R: ...

    def streamed(self, call: C, event: A, now: float, /) -> R:
        """An event has come. The lane reads on for as long as the call stays in `flying`."""

    def stream_ended(self, call: C, now: float, /) -> R:
        """Cleanly, and after at least one event."""

    def failed(self, call: C, error: Error, now: float, /, *, left: bool) -> R:
        """``left`` is false if it is certain that no byte reached the server."""

    def timed_out(self, call: C, error: Error, now: float, /) -> R:
        """The request went out, and was met with silence for its ``timeout``."""

    def abort(self, call: C, now: float, /) -> None:
        """It has been given up, which is no failure."""


@dataclass(frozen=True, kw_only=True)
class Hooks(Generic[C, A, R]):
    """What lanes need of their owner."""

    connect: Callable[[], Transport]
    # With the lock:
    prepare: Callable[[float], bool]  # before a call. True if it changed the core, which is then asked again
    began: Callable[[C], None]
    report: Callable[[R], None]
    # Without it:
    encode: Callable[[C], Encoded]
    decode: Callable[[C, bytes], A]  # raises ProtocolError
    after_report: Callable[[], None]
    recover: Callable[[Error], None]  # a lane has raised. This is the last act of its thread


class _LaneState:
    def __init__(self, lock: "threading.RLock", transport: Transport) -> None:
        self.transport = transport
        self.asleep_until = NOW  # which means awake
        self.thread: threading.Thread | None = None
        self._wake = Condition(lock)

    def sleep(self, until: float) -> None:
        self.asleep_until = until
        clock.sleep_until(self._wake, until)
        self.asleep_until = NOW

    def wake(self) -> None:
        self._wake.notify_all()


class Lanes(Generic[L, C, A, R]):
    """One core's lanes, from `connect` to `disconnect`. Its methods need the lock.

    The first of ``lanes`` polls. A thread cannot abort its own request, so the last keeps watch over the
    first. It should be the least busy, and opens no connection if it never has a call of its own.
    The ``spare`` lanes start in turn, when they are first due, and may never.
    """

    def __init__(
        self,
        core: Core[L, C, A, R],
        lock: "threading.RLock",
        hooks: Hooks[C, A, R],
        lanes: Sequence[L],
        spare: Sequence[L] = (),
    ) -> None:
        self._core = core
        self._lock = lock
        self._hooks = hooks
        self._lanes = lanes
        self._watcher = lanes[-1]
        self._stopped = False
        self._states: dict[L, _LaneState] = {}
        self._unstarted = list(spare)

    @property
    def threads(self) -> list[threading.Thread]:
        return [state.thread for state in self._states.values() if state.thread is not None]

    def start(self) -> None:
        """Start those of the usual lanes that have no thread."""
        for lane in self._lanes:
            if lane not in self._states or self._states[lane].thread is None:
                self._start(lane)

    def _start(self, lane: L) -> None:
        state = _LaneState(self._lock, self._hooks.connect())
        self._states[lane] = state  # first, so that `stop` finds it
        state.thread = spawn(lane.value, partial(self._run, lane, state), self._recover)

    def _recover(self, fault: BaseException) -> None:
        error = Error(f"a network thread failed unexpectedly: {type(fault).__name__}")
        error.__cause__ = fault
        self._hooks.recover(error)

    def kick(self) -> None:
        """The core's state has changed: wake the lanes that now have something to do sooner."""
        for lane, state in self._states.items():
            if state.asleep_until != NOW and self._due(lane) < state.asleep_until:
                state.wake()
        if self._unstarted and not self._stopped and self._due(self._unstarted[0]) != NEVER:
            with suppress(RuntimeError):  # no thread can be started, as at exit
                self._start(self._unstarted.pop(0))

    def abort(self, lane: L) -> None:
        if (call := self._core.flying.get(lane)) is not None:
            self._states[lane].transport.abort()  # first: a request that only we have cut just fails
            self._core.abort(call, clock.now())

    def stop(self) -> None:
        self._stopped = True
        for lane, state in self._states.items():
            self.abort(lane)
            state.wake()

    def _due(self, lane: L) -> float:
        at = self._core.ready_at(lane)
        return min(at, self._core.abort_at()) if lane is self._watcher else at

    def _run(self, lane: L, state: _LaneState) -> None:
        with self._lock:
            if state.thread is None:  # see `spawn`
                return
        try:
            while (call := self._next(lane, state)) is not None:
                end = self._perform(lane, call, state.transport)
                self._report(end)
                del call, end  # an idle lane keeps no batch alive
        finally:
            state.transport.close()

    def _report(self, tell_core: Callable[[float], R]) -> None:
        with self._lock:
            self._hooks.report(tell_core(clock.now()))
        self._hooks.after_report()

    def _next(self, lane: L, state: _LaneState) -> C | None:
        with self._lock:
            while not self._stopped:
                now = clock.now()
                if (due := self._due(lane)) > now:
                    state.sleep(due)
                elif self._hooks.prepare(now):
                    continue
                elif self._core.ready_at(lane) > now:
                    self.abort(self._lanes[0])
                    self.kick()
                else:
                    state.transport.arm()
                    call = self._core.begin(lane, now)
                    self._hooks.began(call)
                    self.kick()
                    return call
            return None

    def _perform(self, lane: L, call: C, transport: Transport) -> Callable[[float], R]:
        """Make the request, outside the lock. Returns what to tell the core."""
        try:
            answer = transport.exchange(
                self._hooks.encode(call), call.wait, call.timeout, call.accepts_stream
            )
            if isinstance(answer, bytes):
                return partial(self._core.succeeded, call, self._hooks.decode(call, answer))
            self._follow(lane, call, answer)
            return partial(self._core.stream_ended, call)
        except Silence as error:
            return partial(self._core.timed_out, call, error)
        except Error as error:
            return partial(self._core.failed, call, error, left=not isinstance(error, Unreachable))

    def _follow(self, lane: L, call: C, events: Generator[bytes, None, None]) -> None:
        """Report each event as it comes, until the stream ends or the core has ended the call."""
        data = None
        with closing(events):
            for data in events:
                self._report(partial(self._core.streamed, call, self._hooks.decode(call, data)))
                if self._core.flying.get(lane) is not call:
                    return
        if data is None:
            raise ProtocolError("the response ended before its first event")
