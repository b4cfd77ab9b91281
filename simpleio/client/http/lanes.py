"""The threads that carry the core's requests. They only move bytes and wait.

Invariant: a lane sleeps until the moment that the core last gave it, and `kick` wakes it if that moment has
moved closer. Waking every lane at every change would cost a thread switch for each message.
Only a lane says whether it sleeps, so `start`, `kick` and `stop` can be repeated after an interrupt.
"""

import threading
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import partial

from ..._system.threads import Condition, spawn
from ...errors import Error, ProtocolError
from ...protocol.messages import Response
from ...protocol.wire import Wire
from .. import clock
from ..mailbox.attempts import COPY_LANES, Attempt, Lane, Outcome
from ..mailbox.protocol import ClientProtocol
from ..mailbox.timetable import NEVER, NOW
from .transport import Silence, Transport, Unreachable


class _Worker:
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


class Poller:
    """One run of a client, from `connect` to `disconnect`: a thread and a connection for each lane.

    Few clients ever send a copy, so those lanes start only when they are first needed.

    Its methods are called with ``lock`` held, and so are ``expire``, ``began`` and ``ended``. ``after``
    follows ``ended``, without it. ``recover`` gets what a thread has raised, on that thread.
    """

    def __init__(
        self,
        core: ClientProtocol,
        lock: "threading.RLock",
        wire: Wire,
        connect: Callable[[], Transport],
        expire: Callable[[float], None],
        began: Callable[[Attempt], None],
        ended: Callable[[Outcome], None],
        after: Callable[[], None],
        recover: Callable[[BaseException], None],
    ) -> None:
        self._core = core
        self._lock = lock
        self._wire = wire
        self._expire = expire
        self._began = began
        self._ended = ended
        self._after = after
        self._connect = connect
        self._recover = recover
        self._stopped = False
        self._workers: dict[Lane, _Worker] = {}
        self._unstarted = list(COPY_LANES)

    @property
    def threads(self) -> list[threading.Thread]:
        return [worker.thread for worker in self._workers.values() if worker.thread is not None]

    def start(self) -> None:
        """Start those of the usual lanes that have no thread."""
        for lane in (Lane.POLL, Lane.SEND, Lane.ACK):
            if lane not in self._workers or self._workers[lane].thread is None:
                self._start(lane)

    def _start(self, lane: Lane) -> None:
        worker = self._workers[lane] = _Worker(self._lock, self._connect())  # first, so that `stop` finds it
        worker.thread = spawn(lane.value, partial(self._run, lane, worker), self._recover)

    def kick(self) -> None:
        """The core's state has changed: wake the lanes that now have something to do sooner."""
        for lane, worker in self._workers.items():
            if worker.asleep_until != NOW and self._due(lane) < worker.asleep_until:
                worker.wake()
        if self._unstarted and not self._stopped and self._due(self._unstarted[0]) != NEVER:
            with suppress(RuntimeError):  # no thread can be started, as at exit; a copy is never needed
                self._start(self._unstarted.pop(0))

    def abort(self, lane: Lane) -> None:
        if (attempt := self._core.flying.get(lane)) is not None:
            self._workers[lane].transport.abort()  # first: a request that only we have cut just fails
            self._core.abort(attempt, clock.now())

    def stop(self) -> None:
        self._stopped = True
        for lane, worker in self._workers.items():
            self.abort(lane)
            worker.wake()

    def _due(self, lane: Lane) -> float:
        at = self._core.ready_at(lane)
        return min(at, self._core.abort_at()) if lane is Lane.ACK else at  # the least busy lane keeps watch

    def _run(self, lane: Lane, worker: _Worker) -> None:
        with self._lock:
            if worker.thread is None:  # see `spawn`
                return
        try:
            while (attempt := self._next(lane, worker)) is not None:
                report = self._perform(attempt, worker.transport)
                self._report(report)
                del attempt, report  # an idle lane keeps no batch alive
        finally:
            worker.transport.close()

    def _report(self, report: Callable[[float], Outcome]) -> None:
        with self._lock:
            self._ended(report(clock.now()))
        self._after()

    def _next(self, lane: Lane, worker: _Worker) -> Attempt | None:
        with self._lock:
            while not self._stopped:
                now = clock.now()
                if (due := self._due(lane)) > now:
                    worker.sleep(due)
                elif self._core.sender.next_expiry <= now or self._core.has_unsendable:
                    self._expire(now)  # gives up both kinds; the ttl's alarm is late after a suspension
                elif self._core.ready_at(lane) > now:
                    self.abort(Lane.POLL)
                    self.kick()
                else:
                    worker.transport.arm()
                    attempt = self._core.begin(lane, now)
                    self._began(attempt)
                    self.kick()
                    return attempt
            return None

    def _perform(self, attempt: Attempt, transport: Transport) -> Callable[[float], Outcome]:
        """Make the request, outside the lock. Returns what to tell the core."""
        request = attempt.request
        try:
            encoded = self._wire.encode_request(request)
            answer = transport.exchange(encoded, request.wait, attempt.timeout, request.accepts_stream)
            if isinstance(answer, bytes):
                return partial(self._core.succeeded, attempt, self._decode(answer, attempt))
            self._follow(attempt, answer)
            return partial(self._core.stream_ended, attempt)
        except Silence as error:
            return partial(self._core.timed_out, attempt, error)
        except Error as error:
            return partial(self._core.failed, attempt, error, left=not isinstance(error, Unreachable))

    def _follow(self, attempt: Attempt, events: Generator[bytes, None, None]) -> None:
        """Report each event as it comes, until the stream ends or the core has ended the attempt."""
        with closing(events):
            for data in events:
                self._report(partial(self._core.streamed, attempt, self._decode(data, attempt)))
                if self._core.flying.get(attempt.lane) is not attempt:
                    return

    def _decode(self, data: bytes, attempt: Attempt) -> Response:
        try:
            return self._wire.decode_response(data, attempt.request)
        except ProtocolError as error:
            raise ProtocolError(f"the answer is not the {self._wire.name} protocol: {error}") from None
