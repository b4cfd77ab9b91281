"""An operator's handle on an outbox.

It looks through a read-only connection of its own, which works in any process while the client runs. Changes
go through the file's one owner, because a running client also has the waiting messages in memory.
"""

import contextlib
import json
import math
import sys
import time
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

from ..._system.access import Access
from ..._system.database import Database
from ..._system.threads import new_lock
from ...protocol.formats import WIRES
from ...queues import KEEP_FAILED_S, Queue, QueuedMessage, QueueStatus, readable
from .file import FailedMessage, InUse, Outbox, kept_since
from .format import FORMAT

RETRIES_A_COMMIT = 200  # failures that one commit retries, at most
BYTES_A_COMMIT = 1_000_000

_STATUS = """SELECT
    (SELECT count(*) FROM messages),
    (SELECT total(length(body)) FROM messages) + total(length(body)),
    (SELECT queued FROM messages ORDER BY position LIMIT 1),
    count(*)
FROM failures WHERE time > ?"""
_WAITING = """SELECT stream || '.' || seq, event, body, headers, queued, expires, NULL
FROM messages ORDER BY position LIMIT ?"""
_FAILED = """SELECT id, event, body, headers, time, time + ?, error
FROM failures WHERE time > ? ORDER BY number LIMIT ?"""
_FAILED_IDS = """SELECT number, id, length(body) FROM failures
WHERE time > ? AND id = coalesce(?, id) ORDER BY number"""
_FAILURES = """SELECT number, id, event, headers, body FROM failures
WHERE number BETWEEN ? AND ? ORDER BY number"""


class Owner(Protocol):
    """Whoever has the file's lock."""

    def write_outbox(self) -> None:
        """Bring the file up to date."""

    def send_again(self, failures: list[FailedMessage]) -> None:
        """Queue new messages in the commit that erases these, which have the same event and headers."""

    def drop(self, id: str | None) -> int: ...


class OutboxHandle(Queue):
    """Without an ``owner`` it can only look."""

    def __init__(self, path: Path, owner: Owner | None = None) -> None:
        self._path = path
        self._owner = owner
        self._changing = new_lock()  # or two threads would both retry one failure

    def __repr__(self) -> str:
        return f"<Outbox {self._path}>"

    def _read(self, query: str, *values: object) -> list[Any]:
        if self._owner is not None:
            self._owner.write_outbox()
        return _look(self._path, query, *values)

    def status(self) -> QueueStatus:
        [(waiting, size, queued, failed)] = self._read(_STATUS, kept_since())
        oldest = None if queued is None else max(0.0, time.time() - queued)
        return QueueStatus(waiting, int(size), oldest, failed)

    def _list(self, limit: int, *, failed: bool) -> list[QueuedMessage]:
        limit = min(limit, sys.maxsize)
        if failed:
            rows = self._read(_FAILED, KEEP_FAILED_S, kept_since(), limit)
        else:
            rows = self._read(_WAITING, limit)
        found = []
        for id, event, body, headers, at, expires, error in rows:
            until = None if expires == math.inf else expires
            found.append(QueuedMessage(id, event, readable(body), _headers(headers), at, until, error))
        return found

    def _retry(self, id: str | None) -> int:
        assert self._owner is not None
        count = 0
        with self._changing:
            for chosen in _steps(self._read(_FAILED_IDS, kept_since(), id)):
                rows = self._read(_FAILURES, min(chosen), max(chosen))
                failures = [
                    FailedMessage(number, its_id, event, _headers(headers) or None, body)
                    for number, its_id, event, headers, body in rows
                    if chosen.get(number) == its_id
                ]
                for _, alike in groupby(failures, lambda failure: (failure.event, failure.headers)):
                    self._owner.send_again(list(alike))
                count += len(failures)
        return count

    def _drop(self, id: str | None) -> int:
        assert self._owner is not None
        with self._changing:
            return self._owner.drop(id)


class Caretaker:
    """Owns an outbox while no client does. Raises ``StoreError`` if one has it, or if there is none."""

    def __init__(self, path: Path) -> None:
        # This read refuses a file that is missing or old, which `Outbox` would create or migrate.
        [(protocol,)] = _look(path, "SELECT protocol FROM identity") or [("lpio",)]
        try:
            self._outbox = Outbox(path, WIRES[protocol], None, sys.maxsize, sys.maxsize)
        except InUse:
            raise InUse(f"the outbox {path} is in use: stop its client first, or use client.outbox") from None

    def write_outbox(self) -> None:
        """Each change is written as it is made."""

    def send_again(self, failures: list[FailedMessage]) -> None:
        self._outbox.add_again(failures, lambda first: None)

    def drop(self, id: str | None) -> int:
        waiting = [each.id for each in self._outbox.leftovers(0) if id in (None, each.id)]
        self._outbox.update(dict.fromkeys(waiting), {}, last=False)
        return len(waiting) + self._outbox.erase_failures(id)

    def close(self) -> None:
        self._outbox.update({}, {}, last=True)


def _look(path: Path, query: str, *values: object) -> list[Any]:
    with contextlib.closing(Database(path, FORMAT, access=Access.LOOK)) as database:
        return database.read(query, *values)


def _headers(stored: str | bytes | None) -> dict[str, str]:
    return dict(json.loads(stored)) if stored else {}


def _steps(failures: list[tuple[int, str, int]]) -> Iterator[dict[int, str]]:
    """Ids by number, a commit's worth at a time."""
    step: dict[int, str] = {}
    total = 0
    for number, id, size in failures:
        if step and (len(step) == RETRIES_A_COMMIT or total + size > BYTES_A_COMMIT):
            yield step
            step, total = {}, 0
        step[number] = id
        total += size
    if step:
        yield step
