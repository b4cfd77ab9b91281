"""The threads on which an event loop has blocking work done.

Nothing that can block runs on the loop. Nor does it run on the loop's default pool or the framework's, which
belong to the site: a locked store or a slow handler would use them up. Each kind of work has its own pool,
so that one kind cannot starve another.
"""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from ..._system.loops import Bridge, bridge_to
from .auth import LOGINS_AT_ONCE

T = TypeVar("T")

#: Is called on the loop with a job's result, or else with what it raised. It must not raise.
Done = Callable[[Any, BaseException | None], object]

STORE_THREADS = 16
HANDLER_THREADS = 64  # batches of plain handlers that run at once; others wait for a turn


class Unstoppable(asyncio.Future[T]):
    """A task that is cancelled while it awaits this hears of that only once this is settled."""

    def cancel(self, msg: object = None) -> bool:
        return False


def settle(future: "asyncio.Future[Any]", result: object, failure: BaseException | None) -> None:
    if future.done():
        return
    if failure is None:
        future.set_result(result)
    else:  # a future cannot carry StopIteration
        future.set_exception(RuntimeError(repr(failure)) if type(failure) is StopIteration else failure)


class WorkPool:
    """Threads that start when they are needed. A job sees its caller's context variables.

    ``asyncio.wrap_future`` gives no way to settle many futures from one job, as a group does.
    """

    def __init__(self, name: str, size: int) -> None:
        self._name = f"simpleio-{name}"
        self._executor = ThreadPoolExecutor(size, self._name)

    def __call__(
        self, job: Callable[[], T], future: "asyncio.Future[Any] | None" = None
    ) -> asyncio.Future[T]:
        """A job whose future is cancelled before it starts does not run."""
        outcome = asyncio.get_running_loop().create_future() if future is None else future
        self.start(lambda: None if outcome.cancelled() else job(), partial(settle, outcome))
        return outcome

    def start(self, job: Callable[[], object], done: Done) -> None:
        bridge = bridge_to(asyncio.get_running_loop())
        work = partial(contextvars.copy_context().run, _run, job, done, bridge)
        try:
            self._executor.submit(work)
        except RuntimeError:  # closed, but a batch that crossed the close must still be recorded
            spare = ThreadPoolExecutor(1, self._name)
            try:
                spare.submit(work)
            except RuntimeError as error:  # no thread can be started
                bridge.call(partial(done, None, error))
            spare.shutdown(wait=False)

    def close(self) -> None:
        """Each thread ends as soon as it has no work."""
        self._executor.shutdown(wait=False)


def _run(job: Callable[[], object], done: Done, bridge: Bridge) -> None:
    try:
        result = job()
    except BaseException as error:
        bridge.call(partial(done, None, error))
    else:
        bridge.call(partial(done, result, None))


class WorkPools:
    def __init__(self) -> None:
        self.store = WorkPool("store", STORE_THREADS)
        self.handlers = WorkPool("handler", HANDLER_THREADS)
        self.logins = WorkPool("login", LOGINS_AT_ONCE)

    def close(self) -> None:
        for pool in (self.store, self.handlers, self.logins):
            pool.close()
