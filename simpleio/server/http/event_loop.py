"""What the ASGI driver needs around an event loop: waiters, detached tasks, and word of a shutdown."""

import asyncio
import contextvars
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from ..._foreign.web_servers import CHECK_EVERY_S, WebWorker
from ..._system.loops import bridge_to
from ..steps import Woke
from .auth import CHECKS_AT_ONCE, LOGINS_AT_ONCE
from .groups import Groups
from .outflows import Outflow, Outflows
from .waiters import Waiters

T = TypeVar("T")

_detached: set[asyncio.Task[Any]] = set()  # the loop holds a task only weakly


def detach(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Run ``work`` to its end, whatever becomes of the request."""
    task = asyncio.create_task(work)
    _detached.add(task)
    task.add_done_callback(_detached.discard)
    return task


class LoopWaiter:
    """A held request on an event loop. It has one timer for all its waits, as a stream waits often."""

    __slots__ = ("_bridge", "_deadline", "_future", "_loop", "_released", "_timer", "_woken", "outflow")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._bridge = bridge_to(self._loop)
        self._future: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = 0.0
        self._woken = False
        self._released = False
        self.outflow: Outflow | None = None  # its response, once that is large enough to get stuck

    def wake(self) -> None:
        if not self._woken:
            self._woken = True
            self._bridge.call(self._resume)

    def release(self) -> None:
        self._released = True
        self._bridge.call(self._resume)
        if (outflow := self.outflow) is not None:
            self._bridge.call(outflow.release)

    def _resume(self) -> None:
        if self._future is not None and not self._future.done():
            self._future.set_result(None)

    def _ring(self) -> None:
        self._timer = None
        self._resume()

    async def wait(self, deadline: float) -> Woke:
        while not self._released and (left := deadline - time.monotonic()) > 0:
            if self._woken:
                self._woken = False
                return Woke.NEWS
            if self._timer is None or deadline != self._deadline:
                self.close()
                self._deadline, self._timer = deadline, self._loop.call_later(left + 0.001, self._ring)
            self._future = self._loop.create_future()
            await self._future
        return Woke.RELEASED if self._released else Woke.TIMEOUT

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()


class LoopHost:
    """The ASGI server on one event loop. When its worker retires, the held requests are released."""

    def __init__(self, waiters: Waiters, groups: Groups, stall: float) -> None:
        self.checks = asyncio.Semaphore(CHECKS_AT_ONCE)
        self.logins = asyncio.Semaphore(LOGINS_AT_ONCE)
        self.groups = groups
        self._waiters = waiters
        self._worker = WebWorker([task.get_coro() for task in asyncio.all_tasks()])
        self._worker.before_loop_stops(self._finish)
        self.outflows = Outflows(self._worker, stall)
        self.finishing = False  # the loop is about to stop, so no more handlers may start
        self._watching = False

    @property
    def stopping(self) -> bool:
        return self.finishing or self._worker.is_retiring()

    async def _finish(self, patience: float) -> None:
        """Let running batches be recorded. One that is cancelled records the messages that it has done."""
        self.finishing, loop = True, asyncio.get_running_loop()
        if running := {task for task in _detached if task.get_loop() is loop}:
            _, late = await asyncio.wait(running, timeout=patience)
            for task in late:
                task.cancel()
            await asyncio.wait(running, timeout=patience)

    def watch(self) -> None:
        if not self._watching:
            self._watching = True
            asyncio.get_running_loop().call_later(CHECK_EVERY_S, self._check, context=contextvars.Context())

    def _check(self) -> None:
        self._watching = False
        if self.stopping:
            self._waiters.release_all()
        self.outflows.check(self.stopping)
        if self._waiters.count or self.outflows.open:
            self.watch()
