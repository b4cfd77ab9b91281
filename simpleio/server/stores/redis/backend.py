"""Turns optimistic transactions into calls of the Redis scripts: one script for each tag, all in one trip."""

import math
import time
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import msgspec

from ....errors import StoreError
from ....protocol.ids import TOKEN_LENGTH
from ...log.records import RESERVED, Entry
from ...log.transaction import damaged, decode
from ..buffered import expiry_text, heartbeat_text, pack
from ..remote.optimistic import (
    ABSENT,
    Change,
    Conflict,
    Proposal,
    RemoteTransaction,
    Snapshot,
    StoreClock,
    Verdict,
)
from ..remote.queries import Fetch, Query, or_raise
from . import scripts
from .connections import Command, RedisRefusal, RunCommands, all_answered
from .scripts import on_tag

_json = msgspec.json.Encoder().encode
_entries = msgspec.msgpack.Decoder(list[Entry]).decode


def _field(seq: int) -> str:
    return "e" + str(seq).zfill(12)  # so that entries which expire together do so in order


def _snapshot(value: bytes) -> Snapshot:
    if not value:
        return ABSENT
    return Snapshot(value[:TOKEN_LENGTH], value[TOKEN_LENGTH:])


class RedisTransaction(RemoteTransaction):
    def __init__(self, key: str, seen: Snapshot, now: float, fetch: Fetch, run: RunCommands) -> None:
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
        base = status * scripts.STATUS_SPAN
        return self._fetch_entries("order", base + after + 1, base + scripts.STATUS_SPAN - 1, limit)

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
        self._plan: dict[str, Any] = {"channels": channels, "grows": False, "proposals": [], "bodies": {}}
        self._redis_keys = scripts.tag_keys(tag)
        self._values: list[bytes] = []
        self._bodies: list[bytes] = []

    def add(self, proposal: Proposal[RedisTransaction]) -> Snapshot:
        """Returns the record's snapshot as it will be if the proposal is committed."""
        change, after = proposal.plan()
        wanted = {"key": proposal.key, "version": proposal.seen.version.decode(), **proposal.conditions()}
        self._plan["proposals"].append(wanted)
        self._redis_keys += scripts.record_keys(self._tag, proposal.key)
        transaction = proposal.transaction
        wanted["announcements"] = transaction.announcements if transaction else ()
        if transaction is not None and change is not None:
            wanted["change"] = self._encoded(transaction, change, after)
            self._plan["grows"] |= change.grows and not self._even_if_full
        return after

    def _encoded(self, transaction: RedisTransaction, change: Change, after: Snapshot) -> dict[str, Any]:
        """Scores go as text, which Lua is slow to make."""
        state = after.version + (after.saved or b"")
        values, fields = [state], ["state", len(state)]  # each name, and the length of its value
        order, expiry, dropped_notes = list[str](), list[str](), []  # each score, and its field
        for entry in change.written:
            field, packed = _field(entry.seq), pack(entry)
            values.append(packed)
            fields += (field, len(packed))
            order += (str(entry.status * scripts.STATUS_SPAN + entry.seq), field)
            expiry += (expiry_text(entry.expires), field)
        for note, value in transaction.changed_notes.items():
            if value is None:
                dropped_notes.append(f"n{note}")
            else:
                values.append(value)
                fields += (f"n{note}", len(value))
        self._values += values
        return {
            "forget": after.saved is None,
            "due": change.due,
            "online": change.online_until or False,
            "is_reserved": transaction.key.startswith(RESERVED),
            "fields": fields,
            "length": sum(map(len, values)),
            "order": order,
            "expiry": expiry,
            "dropped": [_field(old.seq) for old in change.deleted],
            "dropped_notes": dropped_notes,
            "references": self._references(change, transaction.new_bodies),
        }

    def _references(self, change: Change, new_bodies: dict[str, bytes]) -> dict[str, int]:
        """How many entries each body gains. The plan says where each new one is in ARGV."""
        gains: dict[str, int] = {}
        for entries, step in (change.written, 1), (change.outdated + change.deleted, -1):
            for key in [entry.body_key for entry in entries if entry.body_key]:
                if total := gains.pop(key, 0) + step:
                    gains[key] = total
        for key, body in new_bodies.items():
            if gains.get(key, 0) > 0 and key not in self._plan["bodies"]:
                self._plan["bodies"][key] = 3 + len(self._bodies)
                self._bodies.append(body)
        return gains

    def command(self) -> Command:
        plan, values = _json(self._plan), b"".join(self._values)
        return on_tag(scripts.COMMIT, self._redis_keys, plan, values, *self._bodies)


def _fetch_command(query: Query) -> Command:
    tag = scripts.tag_of(query.key)
    redis_keys = [*scripts.record_keys(tag, query.key), scripts.tagged(tag, "bodies")]
    return on_tag(scripts.FETCH, redis_keys, query.version, query.what, *query.details)


def _fetched(answer: Any) -> Any:
    if isinstance(answer, RedisRefusal) and "WRONGTYPE" in str(answer):
        return damaged("a key has the wrong type")
    is_current, found = or_raise(answer)
    return found if is_current else Conflict(_snapshot(found))


class RedisBackend:
    """``clocks`` has one for each tag, and an origin's channel is ``channels`` followed by that origin.

    ``try_each`` may give a command's error as its answer. ``even_if_full`` adds entries to a full Redis too.
    """

    def __init__(
        self, try_each: RunCommands, clocks: Sequence[StoreClock], channels: str, even_if_full: bool = False
    ) -> None:
        self._even_if_full = even_if_full
        self._try_each = try_each
        self._clocks = clocks
        self._channels = channels

    def group(self, key: str) -> int:
        return scripts.tag_of(key)

    def _run(self, commands: Sequence[Command]) -> list[Any]:
        return all_answered(self._try_each(commands))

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
        return list(map(_fetched, self._try_each(list(map(_fetch_command, queries)))))

    def commit(self, proposals: Sequence[Proposal[RedisTransaction]]) -> list[Verdict]:
        commands, parts = [], []
        for tag, some in groupby(proposals, lambda proposal: scripts.tag_of(proposal.key)):
            commit = _Commit(tag, self._channels, self._even_if_full)
            parts.append((tag, [(proposal.seen, commit.add(proposal)) for proposal in some]))
            commands.append(commit.command())
        asked, verdicts = time.monotonic(), list[Verdict]()
        answers = self._run(commands) if len(commands) == 1 else self._try_each(commands)
        for (tag, snapshots), answer in zip(parts, answers, strict=True):
            if isinstance(answer, StoreError):
                verdicts += [Verdict(False, seen, answer) for seen, _ in snapshots]
                continue
            self._clocks[tag].learn(answer[0] / 1e6, asked)
            for (_, after), said in zip(snapshots, answer[1:], strict=True):
                verdicts.append(Verdict(True, after) if said == 1 else Verdict(False, _snapshot(said)))
        return verdicts
