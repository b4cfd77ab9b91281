"""Waits for jobs' outcomes, in any process. An outcome is always read from its job's entry.

A process that waits notes itself in the queue's record, and is told whenever some job there has ended. One
thread then reads all the jobs that the process waits for in that queue. The more there are, the longer it
rests between reads, or waiting for a whole backlog would keep the workers from it.
"""

import contextlib
import math
import threading
import time
from concurrent.futures import Future, InvalidStateError
from functools import partial

from ..._system.threads import Alarm, join
from ...errors import Closed, StoreError
from ..log.log import ENTRIES_A_STEP, LISTENING_S
from ..log.records import Entry
from ..log.transaction import Damaged
from ..stores.contract import ASK_AGAIN_S
from ..transactor import Transactor
from .queue import ENDED, FAILED, JobQueue, id_of

REST_S = 30e-6  # between reads, for each job that was read: several times what that costs

#: Gives the job's entry once it has ended, or None if it is not kept.
Outcome = Future[Entry | None]


def look_up(ids: list[str], queue: JobQueue) -> dict[str, Entry]:
    """An action. A job submitted in a caller's transaction is known as soon as that has committed."""
    if len(found := queue.jobs(ids)) < len(ids):
        queue.accept_staged()
        found = queue.jobs(ids)
    return {id_of(entry): entry for entry in found}


def _read(ids: list[str], queue: JobQueue) -> dict[str, Entry | None]:
    """An action. Gives those that are not worth waiting for any longer."""
    found = look_up(ids, queue)
    over = {id: found.get(id) for id in ids if id not in found or found[id].status in (ENDED, FAILED)}
    if len(over) < len(ids):
        queue.listen()
    return over


class Results:
    def __init__(self, transactor: Transactor, alarm: type[Alarm] = Alarm) -> None:
        self._transactor = transactor
        self._waiting: dict[str, dict[Outcome, str]] = {}  # by the queue's key; each with its job's id
        self._stale: set[str] = set()  # the keys of those that are to be read
        self._refresh_at = math.inf
        self._rest_until = 0.0
        self._lock = threading.RLock()
        self._alarm = alarm("results", self._collect)
        self._closed = False

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def watch(self, key: str, id: str, blocking: bool) -> Outcome:
        """Cancel it to stop waiting. If ``blocking``, the first look is made by the caller's own thread."""
        outcome = Outcome()
        with self._lock:
            if self._closed:
                raise Closed("the server is closed")
            self._waiting.setdefault(key, {})[outcome] = id
        outcome.add_done_callback(partial(self._forget, key))
        try:
            self._transactor.store.listen()
            has_looked = blocking and self._settle(key, {outcome: id})
        except BaseException:
            outcome.cancel()
            raise
        if not has_looked:
            self.note_news(key)
        elif not outcome.done():
            self._alarm.set(time.monotonic() + LISTENING_S / 10)
        return outcome

    def _forget(self, key: str, outcome: Outcome) -> None:
        with self._lock:
            del self._waiting[key][outcome]
            if not self._waiting[key]:
                del self._waiting[key]

    def note_news(self, key: str | None) -> None:
        """A job of this queue has ended, or perhaps of any."""
        with self._lock:
            self._stale.update(self._waiting if key is None else self._waiting.keys() & {key})
        if self._stale:
            self._alarm.set(self._rest_until)

    def _collect(self) -> float:
        with self._lock:
            if (now := time.monotonic()) >= self._refresh_at:
                self._stale.update(self._waiting)  # which also keeps this process noted there
                self._refresh_at = math.inf
            work = {key: list(self._waiting.get(key, {}).items()) for key in self._stale}
            self._stale, self._rest_until = set(), now + REST_S * sum(map(len, work.values()))
        for key, waiting in work.items():
            for start in range(0, len(waiting), ENTRIES_A_STEP):
                if not self._settle(key, dict(waiting[start : start + ENTRIES_A_STEP])):
                    with self._lock:
                        self._stale.update(work)
                    return time.monotonic() + ASK_AGAIN_S
        self._refresh_at = min(self._refresh_at, now + LISTENING_S / 10)
        return self._refresh_at if self._waiting else math.inf

    def _settle(self, key: str, waiting: dict[Outcome, str]) -> bool:
        """False if the store is away. The jobs are still there, so the wait goes on."""
        try:
            over = self._transactor.transact(key, partial(_read, list(set(waiting.values()))))
        except Damaged as error:
            _fail(list(waiting), error)
            return True
        except StoreError:
            return False
        for outcome, id in waiting.items():
            if id in over:
                with contextlib.suppress(InvalidStateError):  # its caller has given up
                    outcome.set_result(over[id])
        return True

    def close(self) -> None:
        with self._lock:
            self._closed = True
            waiting = [outcome for each in self._waiting.values() for outcome in each]
        self._alarm.stop()
        join([self._alarm.thread], 1)
        _fail(waiting, Closed("the server was closed before the job ended; it stays in the store"))


def _fail(outcomes: list[Outcome], error: Exception) -> None:
    for outcome in outcomes:
        with contextlib.suppress(InvalidStateError):
            outcome.set_exception(error)
