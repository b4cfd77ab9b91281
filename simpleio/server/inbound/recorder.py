"""Sees that the acks of this process's batches get on record, and keeps their leases until then.

If a lease ended first, another worker would run the batch again. So a record that fails, through an outage
or an interruption, is tried again here, and its request stays in the heartbeat meanwhile.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from ..._system.threads import RETRY_S, Alarm, join
from ...errors import StoreError
from ..transactor import Action
from .heartbeat import Heartbeat


class Recorder:
    """``transact(user, action)`` runs a transaction."""

    def __init__(self, transact: Callable[[str, Action[Any]], Any], heartbeat: Heartbeat) -> None:
        self._transact = transact
        self._heartbeat = heartbeat
        self._unrecorded: dict[str, tuple[str, Action[Any]]] = {}  # by token, with the user
        self._finished = threading.Condition()
        self._alarm = Alarm("record", self._try_again)
        self._closed = False

    def keep_trying(self, token: str, user: str, record: Action[Any]) -> None:
        if not self._closed:
            self._unrecorded[token] = user, record
            self._alarm.set(time.monotonic() + RETRY_S)

    def finish(self, token: str) -> None:
        """This request runs no more handlers."""
        if token not in self._unrecorded:
            self._heartbeat.running.discard(token)
        if self._closed:
            with self._finished:
                self._finished.notify_all()

    def _try_again(self) -> float:
        for token, (user, action) in self._unrecorded.copy().items():
            with contextlib.suppress(StoreError):
                self._transact(user, action)
                self._unrecorded.pop(token, None)
                self.finish(token)
        return time.monotonic() + RETRY_S if self._unrecorded else math.inf

    def close(self, timeout: float) -> None:
        """Give running batches ``timeout`` seconds to be recorded."""
        self._closed = True
        with self._finished:
            self._finished.wait_for(lambda: not self._heartbeat.running, timeout)
        self._alarm.stop()
        join([self._alarm.thread], 1)
        given_up, self._unrecorded = self._unrecorded, {}
        self._heartbeat.running.difference_update(given_up.copy())
        self._heartbeat.close()
