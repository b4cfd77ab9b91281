"""Passes calls from any thread to an event loop, many for the price of one.

``call_soon_threadsafe`` writes to a pipe each time, which would be most of the cost of waking thousands of
held requests or settling thousands of deliveries.
"""

import asyncio
import contextlib
import weakref
from collections import deque
from collections.abc import Callable


class Bridge:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = weakref.ref(loop)
        self._calls: deque[Callable[[], object]] = deque()
        self._scheduled = False

    def call(self, function: Callable[[], object]) -> None:
        """``function`` must not raise. If the loop has been closed, it is never called."""
        self._calls.append(function)
        if not self._scheduled and (loop := self._loop()) is not None:
            self._scheduled = True
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(self._drain)

    def resolve(self, future: "asyncio.Future[None]") -> None:
        self.call(lambda: None if future.done() else future.set_result(None))

    def _drain(self) -> None:
        self._scheduled = False  # first, so that a call which comes meanwhile is not left behind
        while self._calls:
            self._calls.popleft()()


_bridges: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Bridge]" = weakref.WeakKeyDictionary()


def bridge_to(loop: asyncio.AbstractEventLoop) -> Bridge:
    """Call this on the loop's own thread."""
    if (bridge := _bridges.get(loop)) is None:
        bridge = _bridges[loop] = Bridge(loop)
    return bridge
