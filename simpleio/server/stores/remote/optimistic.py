"""Transactions by compare-and-set, for a store on the other side of a network.

To lock, read and commit takes several trips. So an action runs on the state that this process saw last, and
the store commits it only if that state is still current. If not, the store answers with the current one and
the action runs again. Nothing that an action concludes counts before that check: not a fetch, not a result
without changes, and not an exception. A version is a random token, because a counter would come round again
after a restore. An action's ``now`` is a guess at the store's clock, and is checked in the same way.

Only an answer that says "not committed" leads to another run. A lost answer is an error for the caller.
"""

import contextlib
import math
import random
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from ....errors import StoreError
from ....protocol.ids import new_token
from ...log.records import RESERVED, Entry
from ...log.transaction import Damaged, Transaction
from ...rules import Timings
from ..buffered import INLINE, BufferedTransaction
from ..contract import Skipped, T
from . import PATIENCE_S
from .queries import Fetch, Postponed, Query, Reads, fetch_alone, or_raise

CACHE_BYTES = 8_000_000
CACHE_OVERHEAD = 300  # bytes that a cached state takes besides its own
CACHED_ENTRIES = 64  # for one record
FREE_RUNS = 3  # of an action, before it takes the record's lock
SLOW_S = 0.1  # a run that took longer is too dear to lose twice
LOCKED_TOLERANCE_S = 5.0  # `Timings.commit_tolerance` under the lock: time for the largest transaction
RECORDS_A_COMMIT = 1000
CROWD = 100  # records in one call, above which other processes take turns too
ENTRIES_A_COMMIT = 5000

B = TypeVar("B", bound=BufferedTransaction)


class Snapshot(NamedTuple):
    version: bytes
    saved: bytes | None  # the packed state
    entries: tuple[Entry, ...] = ()  # a few of this version's, which the next action need not fetch


ABSENT = Snapshot(b"", None)


class RemoteTransaction(BufferedTransaction):
    """Each of its reads names the version that it began on."""

    def __init__(self, key: str, seen: Snapshot, now: float, fetch: Fetch) -> None:
        super().__init__(key, now, seen.saved)
        self.stored.update((entry.seq, entry) for entry in seen.entries)
        self._version = seen.version
        self._answer = fetch

    def _fetch(self, what: str, *details: object) -> Any:
        return self._answer(Query(self.key, self._version, what, details, self.state.size))


class Conflict(Exception):
    """A fetch has found that the transaction's state is no longer current."""

    def __init__(self, current: Snapshot) -> None:
        self.current = current


@dataclass(slots=True)
class Change:
    """What to write for one record, besides its state and notes. Times are text: JSON has no infinity."""

    due: str
    online_until: str | None
    grows: bool  # it adds entries
    written: list[Entry]  # new or changed
    outdated: list[Entry]  # the changed ones, as they were
    deleted: list[Entry]


@dataclass(slots=True)
class Proposal(Generic[B]):
    """One run of an action. It has no ``transaction`` if it raised: then the commit only checks it."""

    key: str
    seen: Snapshot
    now: float
    lock: str  # the token with which it holds the record's lock, or empty
    tolerance: float = LOCKED_TOLERANCE_S  # by which `now` may be off at the commit
    transaction: B | None = None
    result: Any = None
    error: Exception | None = None

    def plan(self) -> tuple[Change | None, Snapshot]:
        """What committing it writes, if anything, and the record's snapshot afterwards."""
        if (transaction := self.transaction) is None:
            return None, self.seen
        state, packed = transaction.state, transaction.packed()
        if packed == self.seen.saved and transaction.changes_only_the_state():
            return None, self.seen
        added, rewritten, deleted = transaction.entry_changes()
        change = Change(
            repr(state.due),
            repr(state.online_until) if state.online else None,
            bool(added),
            added + [new for _, new in rewritten],
            [old for old, _ in rewritten],
            deleted,
        )
        return change, ABSENT if packed is None else Snapshot(new_token().encode(), packed)

    def conditions(self) -> dict[str, Any]:
        """What a commit checks besides the version, as both backends send it."""
        return {"now": self.now, "tolerance": self.tolerance, "lock": self.lock}


class Verdict(NamedTuple):
    committed: bool
    current: Snapshot
    error: StoreError | None = None  # its part of a commit has failed, and others have not


class Backend(Protocol[B]):
    """The trips to a store. Each one tells the `StoreClock` the store's time."""

    def group(self, key: str) -> int:
        """Records of one group are cheaper to commit together."""

    def read(self, keys: Sequence[str]) -> list[Snapshot]: ...

    def lock(self, key: str, token: str) -> Snapshot | None:
        """Keep others from changing this record for a short while. None if another has the lock."""

    def begin(self, key: str, seen: Snapshot, now: float, fetch: Fetch) -> B:
        """Makes no trip. The transaction reads through ``fetch``."""

    def fetch(self, queries: Sequence[Query]) -> list[Any]:
        """See `FetchAll`. The answer is a `Conflict` where the query's version is out of date."""

    def commit(self, proposals: Sequence[Proposal[B]]) -> list[Verdict]:
        """Commit each whose version and time are right, unless another has the lock. Release its own."""


class StoreClock:
    """The store's time, as an offset from this process's monotonic clock."""

    def __init__(self) -> None:
        self._offset = -math.inf

    @property
    def known(self) -> bool:
        return self._offset > -math.inf

    def now(self) -> float:
        return time.monotonic() + self._offset

    def learn(self, told: float, asked: float) -> None:
        """The store's clock said ``told`` at some moment since ``asked``, on the monotonic clock.

        The offset moves only as far as that requires, so a late answer does not set the time back.
        """
        self._offset = min(max(self._offset, told - time.monotonic()), told - asked)


class Cache:
    """The latest snapshots of the records that were used last. Any other record is taken to be absent."""

    def __init__(self, limit: int = CACHE_BYTES) -> None:
        self.size = 0
        self._limit = limit
        self._snapshots: OrderedDict[str, Snapshot] = OrderedDict()
        self._lock = threading.RLock()

    def get(self, key: str) -> Snapshot:
        return self._snapshots.get(key, ABSENT)

    def put(self, key: str, snapshot: Snapshot) -> None:
        with self._lock:
            if (old := self._snapshots.pop(key, None)) is not None:
                self.size -= _weight(key, old)
            if snapshot.saved is not None:
                self._snapshots[key] = snapshot
                self.size += _weight(key, snapshot)
            while self.size > self._limit and self._snapshots:
                self.size -= _weight(*self._snapshots.popitem(last=False))


def _weight(key: str, snapshot: Snapshot) -> int:
    return (
        CACHE_OVERHEAD + len(key) + len(snapshot.saved or b"") + sum([each.size for each in snapshot.entries])
    )


def _worth_caching(transaction: BufferedTransaction) -> tuple[Entry, ...]:
    """What it read or wrote. The next transaction hands that out or answers it, and so saves a trip.

    An entry's size also counts its overhead, so the limit is above `INLINE`.
    """
    if len(transaction.stored) + len(transaction.changed) > 2 * CACHED_ENTRIES:
        return ()
    known = {**transaction.stored, **transaction.changed}.values()
    return tuple([each for each in known if each and each.size <= 2 * INLINE][-CACHED_ENTRIES:])


class OptimisticStore(Generic[B]):
    """A store's `update` and `update_each`, on a backend. ``product`` starts its errors.

    ``clock_of`` gives a key's clock, since the records may be on several machines.
    """

    shared = True

    def __init__(
        self, product: str, backend: Backend[B], clock_of: Callable[[str], StoreClock], timings: Timings
    ) -> None:
        self._tolerance = timings.commit_tolerance
        self._product = product
        self._backend = backend
        self._clock_of = clock_of
        self._cache = Cache()
        self._fetch_now = partial(fetch_alone, backend.fetch)
        self._lock = threading.RLock()
        self._turns: weakref.WeakValueDictionary[str, threading.RLock] = weakref.WeakValueDictionary()

    def _turn_at(self, key: str) -> threading.RLock:
        """This process's threads take turns, and so do not conflict with each other."""
        with self._lock:
            return self._turns.setdefault(key, threading.RLock())

    def update(self, key: str, action: Callable[[Transaction], T]) -> T:
        turn = self._turn_at(key)
        if not turn.acquire(timeout=PATIENCE_S):
            raise StoreError(f"{self._product}: a record stayed locked", "locked")
        try:
            proposal = self._run_until_committed(key, action)
        finally:
            turn.release()
        if proposal.error is not None:
            raise proposal.error
        result: T = proposal.result
        return result

    def _run_until_committed(self, key: str, action: Callable[[Transaction], T]) -> Proposal[B]:
        seen = self._cache.get(key) if self._clock_of(key).known else self._backend.read([key])[0]
        started = time.monotonic()
        for _ in range(FREE_RUNS):
            proposal, (committed, seen, _) = self._run_and_commit(key, seen, "", action)
            if committed:
                return proposal
            if time.monotonic() - started > SLOW_S:
                break
        token, deadline = new_token(), time.monotonic() + PATIENCE_S
        for _ in range(FREE_RUNS):
            if (locked := self._await_lock(key, token, deadline)) is None:
                raise StoreError(f"{self._product}: a record stayed locked", "locked")
            proposal, verdict = self._run_and_commit(key, locked, token, action)
            if verdict.committed:
                return proposal
        raise StoreError(f"{self._product}: the transaction kept outlasting its lock", "locked")

    def _await_lock(self, key: str, token: str, deadline: float) -> Snapshot | None:
        started = time.monotonic()
        while (seen := self._backend.lock(key, token)) is None:
            if (now := time.monotonic()) > deadline:
                return None
            time.sleep(random.uniform(0, min(0.0005 + (now - started) / 10, 0.01)))
        return seen

    def _run_and_commit(
        self, key: str, seen: Snapshot, lock: str, action: Callable[[Transaction], T]
    ) -> tuple[Proposal[B], Verdict]:
        proposal = self._propose(key, seen, lock, action, self._fetch_now)
        if isinstance(proposal.error, Conflict):
            return proposal, Verdict(False, proposal.error.current)
        return proposal, self._commit([proposal])[0]

    def _propose(
        self, key: str, seen: Snapshot, lock: str, action: Callable[[Transaction], T], fetch: Fetch
    ) -> Proposal[B]:
        tolerance = LOCKED_TOLERANCE_S if lock else self._tolerance
        proposal: Proposal[B] = Proposal(key, seen, self._clock_of(key).now(), lock, tolerance)
        try:
            transaction = self._backend.begin(key, seen, proposal.now, fetch)
            proposal.result = action(transaction)
            proposal.transaction = transaction
        except (Postponed, Conflict) as error:
            proposal.error = error.with_traceback(None)  # which would make a cycle with the proposal
            if isinstance(error, Conflict):
                self._cache.put(key, error.current)
        except Exception as error:
            if isinstance(error, StoreError) and not isinstance(error, Damaged):
                raise
            proposal.error = error
        return proposal

    def _commit(self, proposals: list[Proposal[B]]) -> list[Verdict]:
        verdicts = self._backend.commit(proposals)
        for proposal, (committed, current, _) in zip(proposals, verdicts, strict=True):
            if committed and proposal.transaction is not None:
                current = Snapshot(current.version, current.saved, _worth_caching(proposal.transaction))
            self._cache.put(proposal.key, current)
        return verdicts

    def update_each(
        self, keys: Sequence[str], action: Callable[[Transaction], T], wait: bool = True
    ) -> list[T | StoreError]:
        results: dict[str, T | StoreError] = {}
        ordered = sorted(keys, key=self._backend.group)
        if wait:
            for start in range(0, len(ordered), RECORDS_A_COMMIT):
                self._update_all(ordered[start : start + RECORDS_A_COMMIT], action, results)
        else:
            with contextlib.suppress(StoreError):
                self._update_from_cache(ordered, action, results)
        skipped = Skipped("it was locked, changed or out of reach")
        return [results.get(key, skipped) for key in keys]

    def _update_from_cache(
        self, keys: list[str], action: Callable[[Transaction], T], results: dict[str, T | StoreError]
    ) -> None:
        """The first run puts the cache right where it was stale."""
        for _ in range(2):
            if left := [key for key in keys if key not in results]:
                is_known = all(self._clock_of(key).known for key in left)
                seen = list(map(self._cache.get, left)) if is_known else self._backend.read(left)
                self._update_together(left, seen, action, results)

    def _update_all(
        self, left: list[str], action: Callable[[Transaction], T], results: dict[str, T | StoreError]
    ) -> None:
        with self._alone_with(left):
            for _ in range(FREE_RUNS):
                if left:
                    self._update_together(left, self._backend.read(left), action, results)
                    left = [key for key in left if key not in results]
        for key in left:
            try:
                results[key] = self.update(key, action)
            except Damaged as error:
                results[key] = error

    @contextlib.contextmanager
    def _alone_with(self, keys: list[str]) -> Iterator[None]:
        """Two publishes to one channel would each make the other run again for every member.

        So they take turns, under a name that they derive from the members. Other processes join in for a
        crowd, where the two trips for the store's lock are worth it. Nothing but speed depends on this, so
        whoever has waited too long goes ahead.
        """
        name = f"{RESERVED}crowd {len(keys) > CROWD} {keys[0]}"
        turn, token = self._turn_at(name), new_token()
        with contextlib.ExitStack() as held:
            if turn.acquire(timeout=PATIENCE_S):
                held.callback(turn.release)
            if len(keys) > CROWD and (seen := self._await_lock(name, token, time.monotonic() + PATIENCE_S)):
                held.callback(self._unlock, name, seen, token)
            yield

    def _unlock(self, key: str, seen: Snapshot, token: str) -> None:
        with contextlib.suppress(StoreError):  # it lapses by itself
            self._backend.commit([Proposal(key, seen, self._clock_of(key).now(), token)])

    def _update_together(
        self,
        keys: list[str],
        seen: list[Snapshot],
        action: Callable[[Transaction], T],
        results: dict[str, T | StoreError],
    ) -> None:
        """Adds the results of those that commit. An action that raises is left to do so alone."""
        reads = Reads(self._backend.fetch)
        left = list(zip(keys, seen, strict=True))
        while left:
            left = self._run_together(left, action, reads.together, results)
            reads.gather()

    def _run_together(
        self,
        keys: list[tuple[str, Snapshot]],
        action: Callable[[Transaction], T],
        fetch: Fetch,
        results: dict[str, T | StoreError],
    ) -> list[tuple[str, Snapshot]]:
        """Returns those whose action was `Postponed`."""
        proposals: list[Proposal[B]] = []
        postponed, entries = [], 0
        for key, seen in keys:
            proposal = self._propose(key, seen, "", action, fetch)
            if isinstance(proposal.error, Postponed):
                postponed.append((key, seen))
            elif not isinstance(proposal.error, Conflict):
                proposals.append(proposal)
            if proposal.transaction is not None:
                entries += len(proposal.transaction.changed)
            age = self._clock_of(proposals[0].key).now() - proposals[0].now if proposals else 0
            if entries >= ENTRIES_A_COMMIT or age > self._tolerance / 4:
                self._commit_together(proposals, results)
                proposals, entries = [], 0
        if proposals:
            self._commit_together(proposals, results)
        return postponed

    def _commit_together(self, proposals: list[Proposal[B]], results: dict[str, T | StoreError]) -> None:
        try:
            verdicts = self._commit(proposals)
        except StoreError as error:
            results.update((proposal.key, error) for proposal in proposals)
            raise
        for proposal, verdict in zip(proposals, verdicts, strict=True):
            if verdict.error is not None:
                results[proposal.key] = verdict.error
            elif verdict.committed and proposal.error is None:
                results[proposal.key] = proposal.result
            elif verdict.committed and isinstance(proposal.error, Damaged):
                results[proposal.key] = proposal.error
        for verdict in verdicts:
            or_raise(verdict.error)
