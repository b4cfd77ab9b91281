"""Drives one queue's core: its requests on lanes, and its jobs on threads of their own.

A thread that takes a job wakes the next one, if jobs are left. So slow jobs all start at once, and a batch of
quick ones costs one or two thread switches.

Invariant: there are at most ``concurrency`` threads, and the core is told once of each job's end.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from ... import observer
from ..._foreign import django_orm
from ..._system import forks
from ..._system.threads import Condition, recycle_orm_connections, report, spawn
from ...errors import Error, ProtocolError, Retry
from ...protocol.bodies.codec import parse
from ...protocol.ids import new_token
from ...protocol.jobs import QUERY, Report, WorkResponse
from ...protocol.messages import Ack
from ...protocol.wire import Encoded
from .. import clock
from ..drivers import Driver, Host
from ..link.retry import RetryState
from .job import Runner, RunningJob, report_of
from .protocol import NO_QUEUES, Claim, WorkCall, WorkerProtocol, WorkLane

_encode = msgspec.json.Encoder().encode
_responses = msgspec.json.Decoder(WorkResponse)


class QueueWorker(Driver):
    def __init__(
        self,
        queue: str,
        concurrency: int,
        handler: Callable[[RunningJob], object],
        decode: Callable[[Raw], Any],
        host: Host,
    ) -> None:
        settings = host.config.settings
        retry = RetryState(settings.backoff, settings.disconnected_after)
        times = settings.poll_timeout, settings.ack_timeout, settings.timings
        self._core = WorkerProtocol(queue, host.id, new_token(), concurrency, retry, *times)
        super().__init__(host, self._core, list(WorkLane))
        self.queue = queue
        self._concurrency = concurrency
        self._runner = Runner(
            queue=queue,
            handler=handler,
            decode=decode,
            codec=host.config.codec,
            progress=self._progress,
            sleep=self._sleep,
            failed=host.status.signal_error,
        )
        self._lock = host.monitor.lock
        self._threads: set[threading.Thread] = set()
        self._idle = 0  # those of them that are running no job
        self._has_job = Condition(self._lock)
        self._has_cancel = Condition(self._lock)
        self._cancels = 0  # of the core's count, those that sleepers have been woken for
        observer.register(self)

    # For the runtime

    @property
    def busy(self) -> bool:
        return self._core.delays_close(clock.now())

    @property
    def delays_exit(self) -> bool:
        return self.busy

    @property
    def owns_this_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def levels(self) -> dict[str, int]:
        if self._core.waiting is None or self._lanes is None or not self._runner.birthplace.here:
            return {}
        return {observer.WAITING + self.queue: self._core.waiting}

    def stop(self) -> list[threading.Thread]:
        self._has_job.notify_all()
        return super().stop()

    def hurry(self) -> None:
        self._core.hurry()
        self._progressed()

    def wind_up(self, deadline: float) -> None:
        now = clock.now()
        self._core.close(deadline, now)
        if self._lanes is None and not self._core.claims:
            self._core.close(now, now)
        elif self.busy:
            with suppress(RuntimeError):  # no thread can be started, as at exit
                self.start()  # even if the client is disconnected: a job that is done must not run again
        self._progressed()

    # For the lanes

    def _prepare(self, now: float) -> bool:
        if has_changed := self._core.advance(now):
            self._progressed()
        return has_changed

    def _encode(self, call: WorkCall) -> Encoded:
        return Encoded(_encode(call.request), QUERY)

    def _decode(self, call: WorkCall, data: bytes) -> WorkResponse:
        try:
            response = parse(_responses, data)
        except ProtocolError as error:
            raise ProtocolError(f"the answer is not one to a worker: {error} ({NO_QUEUES})") from None
        if response.offline_after <= 0:
            raise ProtocolError("the answer's `offline_after` is not above 0")
        return response

    def _report(self, error: Error | None) -> None:
        retry, text = self._core.retry, "Cannot work on queue %r, and retrying until it works: %s"
        self._warn_once(self._core.refusal or retry.is_down, text, self.queue, retry.last_error)
        super()._report(error)
        self._staff()

    def _progressed(self) -> None:
        super()._progressed()
        if self._cancels != self._core.cancels:
            self._has_cancel.notify_all()
            self._cancels = self._core.cancels
        if self._core.is_closing:
            self._host.monitor.changed.notify_all()

    def _staff(self) -> None:
        """Have a thread come for the next job. If none can be started, the next answer tries again."""
        if not self._core.ready:
            return
        if self._idle:
            self._has_job.notify()
        elif len(self._threads) < self._concurrency:
            with suppress(RuntimeError):
                self._threads.add(spawn("job", self._serve))
                self._idle += 1

    # On the jobs' threads

    def _serve(self) -> None:
        generation = forks.generation
        with self._lock:
            claim = self._next() if self.owns_this_thread else None  # see `spawn`
        while claim is not None:
            recycle_orm_connections()
            try:
                outcome = report_of(claim, self._run(claim))
            except Exception as error:  # of logging or telemetry, say. The slot must not be lost
                if forks.generation != generation:
                    raise
                report("A job failed outside its handler", error)
                outcome = Report(claim.job.claim, error=f"the worker failed: {type(error).__name__}")
            if forks.generation != generation:  # the handler forked, and this is the child
                return
            recycle_orm_connections()
            with self._lock:
                self._core.finish(claim, outcome, clock.now())
                self._idle += 1
                del claim, outcome  # an idle thread keeps no body or result alive
                self._progressed()
                claim = self._next()
        django_orm.release_connections()

    def _next(self) -> Claim | None:
        """Wait for a job. None if this thread is to end."""
        while not self._core.ready and self._lanes is not None:
            self._has_job.wait()
        self._idle -= 1
        if not self._core.ready:
            self._threads.remove(threading.current_thread())
            return None
        claim = self._core.ready.popleft()
        self._staff()
        return claim

    def _run(self, claim: Claim) -> Ack | Retry:
        if not self._core.holds(claim):  # it was lost before a thread came for it, so this is discarded
            return Retry()
        if (watcher := observer.current) is None:
            return self._runner.run(claim)
        run = watcher.work(self.queue, claim.job.headers, claim.job.waited)
        with run.active():
            outcome = self._runner.run(claim)
        run.end(outcome if self._core.holds(claim) else None)
        return outcome

    def _progress(self, claim: Claim, json: Raw) -> None:
        with self._lock:
            self._core.progress(claim, json)
            self._progressed()

    def _sleep(self, claim: Claim, seconds: float) -> None:
        until = clock.now() + seconds
        with self._lock:
            while not claim.cancelled and clock.now() < until:
                clock.sleep_until(self._has_cancel, until)
