"""The threads that carry the engine's requests. They only move bytes and wait."""

import threading
import time
from collections.abc import Callable
from functools import partial

from .._system.threads import sleep_until, spawn
from ..errors import Error, ProtocolError
from ..protocol.wire import Wire
from .engine import NOW, Attempt, Engine, Lane, Outcome
from .transport import Silence, Transport, Unreachable


class _Worker:
    def __init__(self, lock: "threading.RLock", transport: Transport) -> None:
        self.transport = transport
        self.wake = threading.Condition(lock)
        self.asleep_until = NOW


class Poller:
    """One run of a client, from `connect` to `disconnect`: a thread and a connection for each lane.

    Its methods are called with ``lock`` held, and so are ``began`` and ``ended``. ``after`` follows
    ``ended``, without it. ``recover`` gets what a thread has raised, on that thread.
    """

    def __init__(
        self,
        engine: Engine,
        lock: "threading.RLock",
        wire: Wire,
        connect: Callable[[], Transport],
        began: Callable[[Attempt], None],
        ended: Callable[[Outcome], None],
        after: Callable[[], None],
        recover: Callable[[BaseException], None],
    ) -> None:
        self._engine = engine
        self._lock = lock
        self._wire = wire
        self._began = began
        self._ended = ended
        self._after = after
        self._stopped = False
        self._workers = {lane: _Worker(lock, connect()) for lane in Lane}
        self.threads = [spawn(lane.value, partial(self._run, lane), recover) for lane in Lane]

    def kick(self) -> None:
        """The engine's state has changed: wake the lanes that now have something to do sooner."""
        for lane, worker in self._workers.items():
            if worker.asleep_until != NOW and self._due(lane) < worker.asleep_until:
                worker.asleep_until = NOW
                worker.wake.notify()

    def abort(self, lane: Lane) -> None:
        if (attempt := self._engine.flying.get(lane)) is not None:
            self._engine.abort(attempt, time.monotonic())
            self._workers[lane].transport.abort()

    def stop(self) -> None:
        self._stopped = True
        for lane, worker in self._workers.items():
            self.abort(lane)
            worker.wake.notify()

    def _due(self, lane: Lane) -> float:
        at = self._engine.ready_at(lane)
        return min(at, self._engine.abort_at()) if lane is Lane.ACK else at  # the least busy lane keeps watch

    def _run(self, lane: Lane) -> None:
        worker = self._workers[lane]
        try:
            while (attempt := self._next(lane, worker)) is not None:
                report = self._perform(attempt, worker.transport)
                with self._lock:
                    self._ended(report(time.monotonic()))
                self._after()
                del attempt, report  # an idle lane keeps no batch alive
        finally:
            worker.transport.close()

    def _next(self, lane: Lane, worker: _Worker) -> Attempt | None:
        with self._lock:
            while not self._stopped:
                now = time.monotonic()
                if (due := self._due(lane)) > now:
                    worker.asleep_until = due
                    sleep_until(worker.wake, due)
                    worker.asleep_until = NOW
                elif self._engine.ready_at(lane) > now:
                    self.abort(Lane.POLL)
                    self.kick()
                else:
                    worker.transport.arm()
                    attempt = self._engine.begin(lane, now)
                    self._began(attempt)
                    self.kick()
                    return attempt
            return None

    def _perform(self, attempt: Attempt, transport: Transport) -> Callable[[float], Outcome]:
        """Make the request, outside the lock. Returns what to tell the engine."""
        request = attempt.request
        try:
            data = transport.exchange(self._wire.encode_request(request), request.wait, attempt.timeout)
        except Silence as error:
            return partial(self._engine.timed_out, attempt, error)
        except Error as error:
            return partial(self._engine.failed, attempt, error, left=not isinstance(error, Unreachable))
        try:
            return partial(self._engine.succeeded, attempt, self._wire.decode_response(data, request))
        except ProtocolError as error:
            failure = ProtocolError(f"the answer is not the {self._wire.name} protocol: {error}")
            return partial(self._engine.failed, attempt, failure)
