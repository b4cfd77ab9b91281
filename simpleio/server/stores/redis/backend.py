"""Turns optimistic transactions into calls of the Redis scripts: one script for each tag, all in one trip."""

import math
import time
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct

from ....protocol.ids import TOKEN_LENGTH
from ...kinds import RESERVED
from ...log.records import Entry
from ...log.transaction import damaged, decode
from ..buffered import expiry_text, heartbeat_text, pack
from ..remote.optimistic import ABSENT, Attempt, Clock, Conflict, RemoteTransaction, Snapshot, Verdict
from ..remote.queries import Fetch, Query
from . import scripts
from .connections import Command, Refused, Run
from .scripts import on_tag

_json = msgspec.json.Encoder().encode
_entries = msgspec.msgpack.Decoder(list[Entry]).decode


class Change(Struct):
    """What to write for one record. Times are text, since JSON has no infinity."""

    forget: bool
    due: str
    online: str | bool  # until when, or False
    is_reserved: bool
    fields: list[str | int] = []  # each name, and the length of its value
    length: int = 0  # of all those values
    order: list[str] = []  # each score, and its field: as text, which Lua is slow to make
    expiry: list[str] = []  # likewise
    dropped: list[str] = []
    dropped_notes: list[str] = []
    references: dict[str, int] = {}  # how many entries each body gains


class PlannedAttempt(Struct, omit_defaults=True):
    key: str
    version: str
    now: float
    tolerance: float
    lock: str
    announcements: list[tuple[str, str]]
    change: Change | None = None


class Plan(Struct):
    channels: str
    grows: bool = False
    attempts: list[PlannedAttempt] = []
    bodies: dict[str, int] = {}  # where each new one is in ARGV


def _field(seq: int) -> str:
    return "e" + str(seq).zfill(12)  # so that entries which expire together do so in order


def _snapshot(value: bytes) -> Snapshot:
    if not value:
        return ABSENT
    return Snapshot(value[:TOKEN_LENGTH], value[TOKEN_LENGTH:])


class RedisTransaction(RemoteTransaction):
    def __init__(self, key: str, seen: Snapshot, now: float, fetch: Fetch, run: Run) -> None:
        super().__init__(key, seen, now, fetch)
        self._run = run

    def since_heartbeat(self, token: str) -> float:
        request = token.rpartition(".")[0], heartbeat_text([token])
        [age] = self._run([on_tag(scripts.SINCE_HEARTBEAT, scripts.HEARTBEAT_KEYS, *request)])
        return math.inf if age is None else float(age) / 1e6

    def _fetch_entries(self, what: str, *details: object) -> list[Entry]:
        if self.saved is None:
            return []
        if (found := self._fetch(what, *details)) is None:
            raise damaged()
        return decode(_entries, found)

    def fetch(self, seqs: list[int]) -> list[Entry]:
        return self._fetch_entries("entries", _json(list(map(_field, seqs))))

    def fetch_status(self, status: int, after: int, limit: int) -> list[Entry]:
        base = status * scripts.STATUS_STEP
        return self._fetch_entries("order", base + after + 1, base + scripts.STATUS_STEP - 1, limit)

    def fetch_expiring(self, until: float, limit: int) -> list[Entry]:
        return self._fetch_entries("expiry", "-inf", repr(until), limit)

    def fetch_bodies(self, keys: list[str]) -> list[bytes | None]:
        return list(self._fetch("bodies", _json(keys)))

    def fetch_notes(self, keys: list[str]) -> list[bytes | None]:
        if self.saved is None:
            return [None] * len(keys)
        return list(self._fetch("notes", _json([f"n{key}" for key in keys])))


class _Commit:
    """Builds one call of the COMMIT script."""

    def __init__(self, tag: int, channels: str, even_if_full: bool) -> None:
        self._even_if_full = even_if_full
        self._tag = tag
        self._plan = Plan(channels)
        self._redis_keys = scripts.tag_keys(tag)
        self._values: list[bytes] = []
        self._bodies: list[bytes] = []

    def add(self, attempt: Attempt[RedisTransaction]) -> Snapshot:
        """Returns the record's snapshot as it will be if the attempt is committed."""
        transaction, after = attempt.transaction, attempt.seen
        version = after.version.decode()
        planned = PlannedAttempt(attempt.key, version, attempt.now, attempt.tolerance, attempt.lock, [])
        self._plan.attempts.append(planned)
        self._redis_keys += scripts.record_keys(self._tag, attempt.key)
        if transaction is None:
            return after
        planned.announcements = list(transaction.announcements)
        if (changed := attempt.new_snapshot()) is not None:
            after = changed
            planned.change = self._change(transaction, after)
        return after

    def _change(self, transaction: RedisTransaction, after: Snapshot) -> Change:
        state = transaction.state
        change = Change(after.saved is None, repr(state.due), False, transaction.key.startswith(RESERVED))
        if state.online:
            change.online = repr(state.online_until)
        self._set(change, "state", after.version + (after.saved or b""))
        added, rewritten, deleted = transaction.entry_changes()
        self._put(change, added + [entry for _, entry in rewritten])
        change.dropped = [_field(old.seq) for old in deleted]
        _refer(change, deleted + [old for old, _ in rewritten], -1)
        for key, value in transaction.changed_notes.items():
            if value is None:
                change.dropped_notes.append(f"n{key}")
            else:
                self._set(change, f"n{key}", value)
        for key, body in transaction.new_bodies.items():
            if change.references.get(key, 0) > 0 and key not in self._plan.bodies:
                self._plan.bodies[key] = 3 + len(self._bodies)
                self._bodies.append(body)
        if added and not self._even_if_full:
            self._plan.grows = True
        return change

    def _set(self, change: Change, field: str, value: bytes) -> None:
        change.fields += (field, len(value))
        change.length += len(value)
        self._values.append(value)

    def _put(self, change: Change, entries: list[Entry]) -> None:
        for entry in entries:
            field = _field(entry.seq)
            self._set(change, field, pack(entry))
            change.order += (str(entry.status * scripts.STATUS_STEP + entry.seq), field)
            change.expiry += (expiry_text(entry.expires), field)
        _refer(change, entries, 1)

    def command(self) -> Command:
        return on_tag(
            scripts.COMMIT, self._redis_keys, _json(self._plan), b"".join(self._values), *self._bodies
        )


def _refer(change: Change, entries: list[Entry], count: int) -> None:
    for key in [entry.body_key for entry in entries if entry.body_key]:
        if total := change.references.pop(key, 0) + count:
            change.references[key] = total


def _fetch_command(query: Query) -> Command:
    tag = scripts.tag_of(query.key)
    redis_keys = [*scripts.record_keys(tag, query.key), scripts.tagged(tag, "bodies")]
    return on_tag(scripts.FETCH, redis_keys, query.version, query.what, *query.details)


class RedisBackend:
    """``clocks`` has one for each tag, and an origin's channel is ``channels`` followed by that origin.

    ``even_if_full`` adds entries to a full Redis too.
    """

    def __init__(self, run: Run, clocks: Sequence[Clock], channels: str, even_if_full: bool = False) -> None:
        self._even_if_full = even_if_full
        self._run = run
        self._clocks = clocks
        self._channels = channels

    def group(self, key: str) -> int:
        return scripts.tag_of(key)

    def _timed(self, commands: list[tuple[int, Command]]) -> list[Any]:
        """Runs tags' scripts whose answers start with the time, and gives the rest of them end to end."""
        asked, values = time.monotonic(), []
        answers = self._run([command for _, command in commands])
        for (tag, _), answer in zip(commands, answers, strict=True):
            self._clocks[tag].learn(answer[0] / 1e6, asked)
            values += answer[1:]
        return values

    def read(self, keys: Sequence[str]) -> list[Snapshot]:
        commands = [
            (tag, on_tag(scripts.READ, [scripts.tagged(tag, f"record:{key}") for key in some]))
            for tag, some in groupby(keys, scripts.tag_of)
        ]
        return list(map(_snapshot, self._timed(commands)))

    def lock(self, key: str, token: str) -> Snapshot | None:
        tag = scripts.tag_of(key)
        found = self._timed([(tag, on_tag(scripts.LOCK, scripts.record_keys(tag, key), token))])
        return _snapshot(found[0]) if found else None

    def begin(self, key: str, seen: Snapshot, now: float, fetch: Fetch) -> RedisTransaction:
        return RedisTransaction(key, seen, now, fetch, self._run)

    def fetch(self, queries: Sequence[Query]) -> list[Any]:
        try:
            answers = self._run(list(map(_fetch_command, queries)))
        except Refused as error:
            if "WRONGTYPE" not in str(error):
                raise
            if len(queries) > 1:
                return [self.fetch([query])[0] for query in queries]
            return [damaged("a key has the wrong type")]
        return [found if is_current else Conflict(_snapshot(found)) for is_current, found in answers]

    def commit(self, attempts: Sequence[Attempt[RedisTransaction]]) -> list[Verdict]:
        commands, hoped = [], list[Snapshot]()
        for tag, some in groupby(attempts, lambda attempt: scripts.tag_of(attempt.key)):
            commit = _Commit(tag, self._channels, self._even_if_full)
            hoped += map(commit.add, some)
            commands.append((tag, commit.command()))
        return [
            Verdict(True, after) if answer == 1 else Verdict(False, _snapshot(answer))
            for after, answer in zip(hoped, self._timed(commands), strict=True)
        ]
