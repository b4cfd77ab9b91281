"""Ends the responses, under ASGI, that a client has stopped reading.

Such a response would keep its place among the held requests, its buffer and its connection for ever, and
uvicorn would wait for it at a shutdown. ASGI has no way to drop a connection, so we look for uvicorn's own.
Under another server we can only cancel the task that is writing.

A slow client must still get a large message. So a response is cut only when its hold is over and nothing has
left its buffer for a while, or when it is no longer wanted. Cutting loses nothing, as no ack has come.
"""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..._foreign.web_servers import WebWorker

WATCH_FROM = 16_384  # bytes; a socket takes a smaller response whether or not it is read
RELEASE_GRACE_S = 0.3  # seconds for a released response to be read


@dataclass(eq=False, slots=True)
class Outflow:
    """One large response. It outlives its request, since the last write only fills a buffer."""

    state: object  # the scope's, which names the request even where middleware has copied the scope
    due: float  # when to look at it next
    writer: "asyncio.Task[Any] | None" = None  # while it is writing an event
    buffered: int | None = None  # at the last look
    unwanted: bool = False

    def release(self) -> None:
        if not self.unwanted:
            self.unwanted, self.due = True, time.monotonic() + RELEASE_GRACE_S


class Outflows:
    """``stall`` is `Timings.stall`."""

    def __init__(self, worker: WebWorker, stall: float) -> None:
        self._stall = stall
        self.open: set[Outflow] = set()
        self._worker = worker

    def add(self, scope: Mapping[str, Any], hold_ends: float) -> Outflow:
        """Looks fall on whole seconds, because each round of them goes through all the connections."""
        outflow = Outflow(scope.get("state"), int(hold_ends) + 1)
        self.open.add(outflow)
        return outflow

    def check(self, stopping: bool) -> None:
        if stopping:
            for outflow in self.open:
                outflow.release()
        now = time.monotonic()
        due = [outflow for outflow in self.open if outflow.due <= now]
        transports = self._worker.unsent() if due else {}
        for outflow in due:
            transport = transports.get(id(outflow.state))
            buffered = 0 if transport is None else transport.get_write_buffer_size()
            is_waiting = transport is not None or outflow.writer is not None
            if is_waiting and buffered != outflow.buffered and not outflow.unwanted:
                outflow.buffered, outflow.due = buffered, now + self._stall
                continue
            self.open.remove(outflow)
            if transport is not None:
                transport.abort()
            elif outflow.writer is not None:
                outflow.writer.cancel()
