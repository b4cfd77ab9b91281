"""The threads on which an event loop has blocking work done.

Nothing that can block runs on the loop. Nor does it run on the loop's default pool or the framework's, which
belong to the site: a locked store or a slow handler would use them up. Each kind of work has its own pool,
so that one kind cannot starve another.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from ..._system.loops import Bridge, bridge_to
from .auth import LOGINS_AT_ONCE

T = TypeVar("T")

STORE_THREADS = 16
HANDLER_THREADS = 64  # batches of plain handlers that run at once; others wait for a turn


class Unstoppable(asyncio.Future[T]):
    """A task that is cancelled while it awaits this hears of that only once this is settled."""

    def cancel(self, msg: object = None) -> bool:
        return False


def settle(future: "asyncio.Future[Any]", outcome: Any, has_failed: bool) -> None:
    if future.done():
        return
    if not has_failed:
        future.set_result(outcome)
    else:  # a future cannot carry StopIteration
        future.set_exception(RuntimeError(repr(outcome)) if type(outcome) is StopIteration else outcome)


def run_for(future: "asyncio.Future[Any]", bridge: Bridge, job: Callable[[], object]) -> None:
    """On a thread."""
    try:
        result = job()
    except BaseException as error:
        bridge.call(partial(settle, future, error, True))
    else:
        bridge.call(partial(settle, future, result, False))


class WorkPool:
    """Threads that start when they are needed."""

    def __init__(self, name: str, size: int) -> None:
        self._name = f"simpleio-{name}"
        self._executor = ThreadPoolExecutor(size, self._name)

    def __call__(
        self, job: Callable[[], T], future: "asyncio.Future[Any] | None" = None
    ) -> asyncio.Future[T]:
        """The job sees its caller's context variables. It does not start once its future is cancelled."""
        loop = asyncio.get_running_loop()
        outcome = loop.create_future() if future is None else future
        work = partial(run_for, outcome, bridge_to(loop), lambda: None if outcome.cancelled() else job())
        self.submit(partial(contextvars.copy_context().run, work))
        return outcome

    def submit(self, job: Callable[[], object]) -> None:
        """Either ``job`` runs once, or this raises RuntimeError: no thread can be started."""
        claim = threading.Lock()  # an executor that raises may have queued the job all the same

        def run_once() -> None:
            if claim.acquire(blocking=False):
                job()

        try:
            self._executor.submit(run_once)
        except RuntimeError:  # it may be closed, but a batch that crossed the close must still be recorded
            spare = ThreadPoolExecutor(1, self._name)
            try:
                spare.submit(run_once)
            except RuntimeError:
                if claim.acquire(blocking=False):
                    raise
            spare.shutdown(wait=False)

    def close(self) -> None:
        """Each thread ends as soon as it has no work."""
        self._executor.shutdown(wait=False)


class WorkPools:
    def __init__(self) -> None:
        self.store = WorkPool("store", STORE_THREADS)
        self.handlers = WorkPool("handler", HANDLER_THREADS)
        self.logins = WorkPool("login", LOGINS_AT_ONCE)

    def close(self) -> None:
        for pool in (self.store, self.handlers, self.logins):
            pool.close()
