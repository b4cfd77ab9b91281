"""Runs a request's handlers, for either driver, and stops where the exchange has said to.

Invariant: what has run is recorded before anything ends the request, even a signal that stops the worker.
Otherwise the client would send those messages again, and they would run twice.
"""

import signal
import time
from collections.abc import Awaitable, Iterator
from itertools import islice
from typing import TypeVar, cast

from ..._system.threads import running_handlers
from ...errors import Retry, StoreError
from ...handlers import Unfinished
from ...protocol.messages import Ack, Envelope, Failure, Request, ack_weight, date
from ...signals import exit_signals
from ..runtime import ServerRuntime
from ..steps import Await, Detach, OnThread, RunHandlers, Steps, Transact
from .batches import BatchSteps, Handle, Handled, Isolate, RecordAcks

T = TypeVar("T")


def with_handlers(
    steps: BatchSteps[T], runtime: ServerRuntime, user: str, request: Request, token: str, replies: bool
) -> Steps[T]:
    """The steps of a request that brings messages, with those of `batches` carried out."""
    yield Detach(any(map(runtime.handlers.never_blocks, {each.event for each in request.envelopes})))
    asked = time.monotonic()  # when the latest transaction that can take a lease was asked for
    isolated, run = False, None
    result: object = None

    try:
        runtime.heartbeat.add(token)
        step = next(steps)
        while True:
            if isinstance(step, Handle):
                run = HandlerRun(runtime, user, request.client, step, replies, asked)
                result = yield RunHandlers(run)
            elif isinstance(step, Isolate):
                result = isolated = runtime.isolation.acquire(blocking=False)
            elif isinstance(step, RecordAcks):
                asked = time.monotonic()
                try:
                    result = yield Transact(user, step.action, step.light)
                except BaseException:
                    runtime.recorder.keep_trying(token, user, step.later)
                    raise
                finally:
                    if run is not None and run.stop is not None:
                        raise run.stop
            else:
                try:
                    result = yield step
                except Exception as error:
                    step = steps.throw(error)
                    continue
            step = steps.send(result)
    except StopIteration as end:
        return cast(T, end.value)
    finally:
        runtime.recorder.finish(token)
        if isolated:
            runtime.isolation.release()


class HandlerRun:
    """One batch. ``stop`` is what ended the worker meanwhile."""

    def __init__(
        self, runtime: ServerRuntime, user: str, client: str, step: Handle, replies: bool, asked: float
    ) -> None:
        self._runtime = runtime
        self._step = step
        self._about = replies, date(int(step.now * 1000)), user, client
        self._until = time.monotonic() + runtime.rules.timings.slice
        # ``asked`` is when the lease was asked for, which is before ``step.now`` was read.
        waited = time.monotonic() - asked
        self._skew = step.now + waited - time.time()  # the wall clock, so that time spent suspended counts
        self._room = step.room
        self._over = not runtime.heartbeat.has_upheld(asked)
        self._handled = Handled([])
        self.stop: BaseException | None = None

    def run(self, wait_for: Await | None) -> Handled:
        """In this thread. Without ``wait_for``, a message for an async handler is refused."""
        handlers, owner = self._runtime.handlers, self._runtime.owner
        while (unfinished := self._run_plain()) is not None:
            if wait_for is None:
                self._note(handlers.refuse_async(owner, unfinished))
            else:
                with running_handlers():
                    self._note(wait_for(handlers.finish(owner, unfinished)))
        return self._finish()

    async def run_async(self, on_thread: OnThread) -> Handled:
        """Async handlers run in this task. Each run of plain ones takes one hop to a thread."""
        handlers, owner = self._runtime.handlers, self._runtime.owner
        try:
            with running_handlers():
                for envelope, _ in self._next():
                    if handlers.never_blocks(envelope.event):
                        unfinished = self._run_plain(most=1)
                    else:
                        unfinished = await self._run_on(on_thread)
                    if unfinished is not None:
                        self._note(await handlers.finish(owner, unfinished))
        except BaseException as error:
            self._stopped(error)
        return self._finish()

    async def _run_on(self, on_thread: OnThread) -> Unfinished | None:
        """A thread cannot be cancelled. If the loop is ending, the record still waits for its handler."""
        import asyncio  # only now: a WSGI site has no need of it

        job: Awaitable[Unfinished | None] = on_thread(self._run_plain)
        try:
            return await asyncio.shield(job)
        except asyncio.CancelledError:
            self._over = True
            if (unfinished := await job) is not None:
                unfinished.coroutine.close()
            raise

    def _run_plain(self, most: int | None = None) -> Unfinished | None:
        """Run handlers until one turns out to be async."""
        run, owner, note = self._runtime.handlers.run, self._runtime.owner, self._note
        replies, when, user, client = self._about
        try:
            with running_handlers():
                for envelope, attempt in islice(self._next(), most):
                    note(run(owner, envelope, replies, when, user, client, attempt))
        except Unfinished as unfinished:
            return unfinished.with_traceback(None)  # a cycle for each message would keep the collector busy
        except BaseException as error:
            self._stopped(error)
        return None

    def _next(self) -> Iterator[tuple[Envelope, int]]:
        """The first unanswered envelope and its attempt, again and again, while one may start."""
        envelopes, acks = self._step.envelopes, self._handled.acks
        while not self._over and (at := len(acks)) < len(envelopes):
            envelope = envelopes[at]
            if envelope.expires is not None and envelope.expires <= time.time() + self._skew:
                return
            yield envelope, 1 if at else self._step.attempt

    def _note(self, result: Ack | Retry) -> None:
        if isinstance(result, Retry):
            self._handled.retry_after, self._over = result.after, True
            return
        self._handled.acks.append(result)
        if result.body or result.error is not None:
            self._room -= ack_weight(result)
            if isinstance(result, Failure) and issubclass(result.cause, StoreError):
                self._over = True  # the rest would fail too
        if self._room < 0 or time.monotonic() > self._until:
            self._over = True

    def _stopped(self, error: BaseException) -> None:
        self.stop, self._over = error, True
        self._handled.stopped, self._handled.killed = True, signal.SIGABRT in exit_signals(error)

    def _finish(self) -> Handled:
        self._runtime.counts["handled"] += len(self._handled.acks)
        return self._handled
