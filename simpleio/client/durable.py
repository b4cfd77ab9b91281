"""The runtime of a client that has an outbox. The outbox calls back into the lock, so is never used in it."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from .._system.threads import Alarm, join
from ..delivery import Delivery
from ..errors import StoreError
from ..protocol.ids import sequence
from .config import Config
from .outbox import Outbox
from .runtime import JOIN, Runtime

log = logging.getLogger("simpleio")

ERASE_AFTER = 0.05  # seconds for which settled messages collect; the server knows them if they come again


class DurableRuntime(Runtime):
    def __init__(self, config: Config, outbox: Outbox, owner: Callable[[], object]) -> None:
        super().__init__(config, outbox.client_id, owner)
        self._outbox = outbox
        self.outbox_path = outbox.path
        self._settled: set[int] = set()  # and still in the file
        self._eraser = Alarm("outbox", self._erase_later)
        self._arriving = self._arriving_bytes = 0  # on their way to the disk
        self.sender.stream = outbox.stream
        offset = time.monotonic() - time.time()
        for seq, expires, event, body in outbox.stored():
            self.sender.next_seq = seq
            [delivery] = self._queue([body], event, expires + offset)
            self.sender.pending[delivery.id].sends = 1  # for all we know
        self.sender.next_seq = outbox.first
        self.alarm.set(self._expire())

    def _send(self, bodies: list[bytes], size: int, event: str | None, ttl: float | None) -> list[Delivery]:
        ttl = ttl or math.inf
        stored = partial(self._stored, bodies, event, time.monotonic() + ttl)
        expires = time.time() + ttl
        with self.lock:
            self._wait_for_room(len(bodies), size)
            self._arriving += len(bodies)
            self._arriving_bytes += size
        try:
            deliveries = self._outbox.add(bodies, event, expires, stored)
        finally:
            with self.lock:
                self._arriving -= len(bodies)
                self._arriving_bytes -= size
        self.alarm.set(self.sender.next_expiry)
        return deliveries

    def _fits(self, count: int, size: int) -> bool:
        return super()._fits(count + self._arriving, size + self._arriving_bytes)

    def _stored(self, bodies: list[bytes], event: str | None, deadline: float, first: int) -> list[Delivery]:
        with self.lock:
            self.sender.next_seq = first
            deliveries = self._queue(bodies, event, deadline)
            if self.closed:
                self.give_up()
            return deliveries

    def _forget(self, ids: Iterable[str]) -> None:
        if not self.closed:
            self._settled.update([sequence(id, self.sender.stream) for id in ids])
            self._eraser.set(time.monotonic() + ERASE_AFTER)

    def _cancel(self, ids: Iterable[str]) -> list[Any]:
        if cancelled := super()._cancel(ids):
            self._erase()  # now: the server has no record that would stop the next run from sending them
        return cancelled

    def _erase(self, last: bool = False) -> None:
        with self.lock:
            seqs = sorted(self._settled)
        self._outbox.remove(seqs, last=last)
        with self.lock:
            self._settled.difference_update(seqs)
            self.changed.notify_all()

    def _erase_later(self) -> float:
        with contextlib.suppress(StoreError):
            self._erase()
            return math.inf
        return time.monotonic() + 1

    def forgotten(self) -> bool:
        if self._settled:
            self._eraser.set(0)
        return not self._settled

    def release(self) -> None:
        super().release()
        self._eraser.stop()
        join([self._eraser.thread], JOIN)
        if not self._outbox.closed:
            try:
                self._erase(last=True)
            except StoreError as error:
                log.warning("Settled messages stay in the outbox, and are offered again next run: %s", error)
