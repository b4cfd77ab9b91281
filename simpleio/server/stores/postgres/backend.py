"""Turns optimistic transactions into calls of the schema's functions, one statement for each trip.

A commit travels as JSON, in which bytes are base64, and times are text because JSON has no infinity.
Its entries travel beside that, as they are. They are written, read and dropped by ranges of numbers.
"""

import math
import time
from collections.abc import Sequence
from itertools import accumulate, groupby
from operator import attrgetter
from typing import Any

import msgspec

from ...log.records import Entry
from ...log.transaction import damaged
from ..buffered import pack, ranges_of, unpack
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
from ..remote.queries import Fetch, Query
from .connections import Call, Json, Rows
from .news import payload_of
from .schema import indexable

_encode = msgspec.json.Encoder().encode
_columns = attrgetter("status", "expires", "body_key")


def json_of(value: object) -> Json:
    return Json(_encode(value))


def snapshot_of(version: bytes | None, state: bytes | None) -> Snapshot:
    return Snapshot(version, state) if version else ABSENT


class PostgresTransaction(RemoteTransaction):
    def __init__(self, key: str, seen: Snapshot, now: float, fetch: Fetch, call: Call) -> None:
        super().__init__(key, seen, now, fetch)
        self._call = call
        self._counts = self.state.counts.copy()  # of the entries in the table
        self.taken: list[int] | None = None  # the numbers of the staged rows, once it has looked

    def take_staged(self) -> list[tuple[float, bytes]]:
        if self.taken is not None:
            return []
        rows = self._call("staged_of", indexable(self.key))
        self.taken = [number for number, _, _ in rows]
        return [(made, sent) for _, made, sent in rows]

    def changes_only_the_state(self) -> bool:
        return super().changes_only_the_state() and not self.taken

    def since_heartbeat(self, token: str) -> float:
        rows = self._call("since_heartbeat", token.rpartition(".")[0], token)
        return float(rows[0][0]) if rows else math.inf

    def _fetch_entries(self, what: str, details: Sequence[object], at_least: int = 0) -> list[Entry]:
        found = self._fetch(what, *details) if any(self._counts) else []
        if len(found) < at_least:
            raise damaged()
        return unpack(found)

    def fetch(self, seqs: list[int]) -> list[Entry]:
        return self._fetch_entries("entries", ranges_of(seqs))

    def fetch_status(self, status: int, after: int, limit: int) -> list[Entry]:
        if not (self._counts[status] and limit):
            return []
        found = self._fetch_entries("status", (status, after, limit))
        if not found:
            self._fetch_entries("status", (status, 0, 1), at_least=1)
        return found

    def fetch_expiring(self, until: float, limit: int) -> list[Entry]:
        expected = min(limit, sum(self._counts)) if until == math.inf else 0
        return self._fetch_entries("expiring", (repr(until), limit), expected)

    def fetch_bodies(self, keys: list[str]) -> list[bytes | None]:
        return list(self._fetch("bodies", *keys))

    def fetch_notes(self, keys: list[str]) -> list[bytes | None]:
        if self.saved is None:
            return [None] * len(keys)
        return list(self._fetch("notes", *map(indexable, keys)))


def _written(entries: list[Entry], packed: bytearray) -> list[tuple[object, ...]]:
    """Add them to ``packed``. Gives each range whose columns are alike, and its entries' bounds in there."""
    rows: list[tuple[object, ...]] = []
    for (status, expires, body_key), group in groupby(entries, _columns):
        alike = {entry.seq: entry for entry in group}
        for first, last in ranges_of(alike):
            values = [pack(alike[seq]) for seq in range(first, last + 1)]
            bounds = ",".join(map(str, accumulate(map(len, values), initial=len(packed))))
            packed += b"".join(values)
            rows.append((first, status, repr(expires), body_key or None, f"{{{bounds}}}"))
    return rows


def _encoded(
    transaction: PostgresTransaction, change: Change, after: Snapshot, packed: bytearray
) -> dict[str, Any]:
    """Whatever is empty is left out. Without a state, the record is forgotten."""
    parts = {
        "state": after.saved,
        "online_until": change.online_until,
        "dropped": ranges_of([old.seq for old in change.deleted + change.outdated]),
        "entries": _written(change.written, packed),
        "body_keys": [new.body_key for new in change.written if new.body_key],
        "notes": [(indexable(key), value) for key, value in transaction.changed_notes.items()],
        "taken": transaction.taken,
        # It appends without having looked for staged rows, so there must be none.
        "may_overtake": change.grows and transaction.taken is None,
    }
    always = {"name": transaction.key.encode(), "version": after.version, "due": change.due}
    return always | {name: part for name, part in parts.items() if part}


def _plan(proposal: Proposal[PostgresTransaction], packed: bytearray) -> tuple[dict[str, Any], Snapshot]:
    """Also gives the record's snapshot as it will be if the proposal is committed."""
    change, after = proposal.plan()
    wanted = {"owner": indexable(proposal.key), "version": proposal.seen.version, **proposal.conditions()}
    if (transaction := proposal.transaction) is not None:
        if transaction.announcements:
            wanted["news"] = [payload_of(proposal.key, *each) for each in transaction.announcements]
        if change is not None:
            wanted["change"] = _encoded(transaction, change, after, packed)
    return wanted, after


class PostgresBackend:
    def __init__(self, call: Call, clock: StoreClock) -> None:
        self._call = call
        self._clock = clock
        self._behind: set[str] = set()  # records whose next append has to look for staged rows

    def group(self, key: str) -> int:
        return 0

    def _timed(self, function: str, *values: object) -> Rows:
        """Calls a function whose rows start with the time, and gives the rest of them."""
        asked = time.monotonic()
        rows = self._call(function, *values)
        if rows:
            self._clock.learn(rows[-1][0], asked)
        return [row[1:] for row in rows]

    def read(self, keys: Sequence[str]) -> list[Snapshot]:
        return [snapshot_of(*row) for row in self._timed("read", json_of(list(map(indexable, keys))))]

    def lock(self, key: str, token: str) -> Snapshot | None:
        found = self._timed("lock", indexable(key), key.encode(), token)
        return snapshot_of(*found[0]) if found else None

    def begin(self, key: str, seen: Snapshot, now: float, fetch: Fetch) -> PostgresTransaction:
        transaction = PostgresTransaction(key, seen, now, fetch, self._call)
        transaction.behind = key in self._behind
        return transaction

    def fetch(self, queries: Sequence[Query]) -> list[Any]:
        wanted = json_of([(indexable(each.key), each.version, each.what, each.details) for each in queries])
        answers: list[Any] = []
        found = []
        for value, version in self._call("fetch", wanted):
            if version is None:
                found.append(value)
            else:
                is_current = version == queries[len(answers)].version
                answers.append(found if is_current else Conflict(snapshot_of(version, value)))
                found = []
        return answers

    def commit(self, proposals: Sequence[Proposal[PostgresTransaction]]) -> list[Verdict]:
        packed = bytearray()
        plans = [_plan(proposal, packed) for proposal in proposals]
        bodies: dict[str, bytes] = {}
        for proposal in proposals:
            if proposal.transaction is not None:
                bodies.update(proposal.transaction.new_bodies)
        ordered = sorted([wanted for wanted, _ in plans], key=lambda wanted: wanted["owner"])  # of locking
        rows = self._timed("commit", json_of(ordered), json_of(bodies), bytes(packed))
        answers = {wanted["owner"]: row for wanted, row in zip(ordered, rows, strict=True)}
        verdicts = []
        for proposal, (wanted, after) in zip(proposals, plans, strict=True):
            accepted, version, state = answers[wanted["owner"]]
            if accepted:
                if proposal.transaction is not None and proposal.transaction.taken is not None:
                    self._behind.discard(proposal.key)
            elif "may_overtake" in wanted.get("change", ()) and (version or b"") == proposal.seen.version:
                self._behind.add(proposal.key)  # it was not refused for being out of date
            verdicts.append(Verdict(accepted, after if accepted else snapshot_of(version, state)))
        return verdicts
