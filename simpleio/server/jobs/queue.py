"""One job queue inside one transaction. Every move of a job and of a claim is made here. Pure.

A job is an entry, from its submit until its outcome has been kept for a week. The entry's ``expires`` is the
time of its next move, so the store's index of expiry is also the queue's timer.

================ =============================================== ================= ==================
From             When                                            To                Function
================ =============================================== ================= ==================
(none)           it is submitted                                 WAITING, DELAYED  `accept`
DELAYED          it is due                                       WAITING           `abandon`
WAITING          a worker has a free slot                        RUNNING           `_claim`
WAITING          its ttl ends                                    ENDED (expired)   `abandon`
WAITING, DELAYED it is cancelled                                 ENDED (cancelled) `cancel`
RUNNING          its worker reports a result, or an error        ENDED, FAILED     `_finish`
RUNNING          its worker reports a retry, or never got it;    WAITING, DELAYED  `_put_back`
                 or its claim lapses
RUNNING          the same, after it was cancelled                ENDED (cancelled) `_put_back`
RUNNING          its claim lapses once too often                 FAILED            `_lapse`
FAILED           an operator retries it                          WAITING           `retry`
ENDED, FAILED    a week passes, or its room is needed            (gone)            `abandon`
any              an operator drops it                            (gone)            `abandon`
================ =============================================== ================= ==================

Invariant: a job is RUNNING exactly while one worker's ``claims`` has it, and only a report that names that
claim ends it. Another worker's request marks a silent one's claims, and a later one makes them lapse, so a
hub that was away does not hold its own silence against the workers. Time alone takes a claim away only after
a goodbye, or a week of silence.
"""

import heapq
import math
from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import quote

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from ...errors import TransportError
from ...protocol.ids import new_tokens
from ...protocol.jobs import MAX_PROGRESS, Assignment, Report, WorkRequest, WorkResponse
from ...protocol.limits import BATCH
from ...queues import KEEP_FAILED_S
from ..log.log import TOO_LATE, Log
from ..log.records import ALIAS_MARK, RESERVED, Entry, JobFacts, LogState, Sent
from ..log.transaction import CANCELS, RESULTS, WAKE, damaged

WAITING, DELAYED, RUNNING, ENDED, FAILED = range(5)

PREFIX = f"{RESERVED}queue "  # of a queue's key in the store
OUTCOMES_COMPARED = 16  # at a time, to find the one that makes room
READ_AHEAD = 32  # jobs that are read together, so that a remote store has the next few claims in its cache


class Worker(Struct, array_like=True):
    """One run of one user's client, on this queue."""

    id: str
    user: str | None
    number: int = 0  # of its latest request
    seen: float = 0.0
    claims: dict[str, int] = {}  # the number of each one's job, by token
    cancelled: list[str] = []  # those of its claims
    lapses_at: float = math.inf  # once it has been marked as silent, or has said goodbye
    has_left: bool = False
    holder: str = ""  # the process that is holding its request, until `held_until`
    held_until: float = 0.0
    is_idle: bool = False  # that request has free slots


class QueueState(LogState, tag="queue"):
    workers: dict[str, Worker] = field(default_factory=dict)  # by `_name_of`
    passed: int = 0  # no job with this number or a lower one is WAITING

    @property
    def empty(self) -> bool:
        return not (self.size or self.workers)


def key_of(name: str) -> str:
    return PREFIX + name


def cancels_for(run: str) -> str:
    """The news that is for one worker alone."""
    return f"{CANCELS}:{run}"


def id_of(entry: Entry) -> str:
    return entry.key or entry.id


def facts_of(entry: Entry) -> JobFacts:
    assert entry.job is not None
    return entry.job


def _alias_of(id: str) -> str:
    """For an id that the submitter chose."""
    return f"{ALIAS_MARK}={quote(id)}"


def _name_of(request: WorkRequest, user: str | None) -> str:
    """A run whose user has changed is another worker, so it holds none of the first one's claims."""
    return f"{request.run} {user or ''}"


class JobQueue(Log[QueueState]):
    __slots__ = ()

    # Submitters

    def accept(self, sent: Sent, promised: bool = False) -> int:
        """A ``sent`` with a key has one body, and the key is its id."""
        for kept in self.jobs([sent.key]) if sent.key else ():
            return kept.seq
        aliases = [_alias_of(sent.key)] if sent.key else sent.aliases() if sent.staged else ()
        status, facts = DELAYED if sent.delay else WAITING, JobFacts(float(sent.ttl))
        timed = replace(sent, ttl=sent.delay or sent.ttl)
        first = self.append(timed, aliases, status, True, facts)
        if not first and (self.make_room(len(sent.bodies), sent.size()) or promised):
            first = self.append(timed, aliases, status, False, facts)
        if first:
            self._wake_idle()
        return first

    def jobs(self, ids: list[str]) -> list[Entry]:
        """Those that are kept, in order."""
        wanted = set(ids)
        found = self.candidates([*ids, *map(_alias_of, ids)] if self.state.aliased else ids, 0)
        return [entry for entry in found if id_of(entry) in wanted]

    def cancel(self, entry: Entry) -> bool:
        """Returns whether the job has never started, and now never will."""
        facts = facts_of(entry)
        if entry.status in (WAITING, DELAYED):
            self._apply([(entry, self._ended(entry, "cancelled"))])
        elif entry.status == RUNNING:
            worker, claim = self._claim_on(entry)
            if claim not in worker.cancelled:
                worker.cancelled.append(claim)
                self._wake_worker(worker)
        return not facts.attempt and (entry.status in (WAITING, DELAYED) or facts.ending == "cancelled")

    def retry(self, entries: list[Entry]) -> None:
        fresh = [
            _changed(entry, WAITING, math.inf, error=None, data=b"", deaths=0, ending="") for entry in entries
        ]
        self._apply([(old, self._waiting(new, 0)) for old, new in zip(entries, fresh, strict=True)])

    # Workers

    def hear(self, request: WorkRequest, user: str | None, hold: float) -> WorkResponse | None:
        """Take in a request, and answer it if there is anything to say. Raises TransportError."""
        state, name = self.state, _name_of(request, user)
        if (worker := state.workers.get(name)) is None:
            self._make_a_place()
            worker = state.workers[name] = Worker(request.worker, user)
        elif request.number <= worker.number or worker.has_left:
            return self.nothing()
        if worker.holder != self.origin:
            self._wake_worker(worker)  # so that its older request, in another process, ends
        worker.number, worker.seen, worker.lapses_at = request.number, self.now, math.inf
        self.tidy_at(self._forgotten_at(worker))
        self._take_reports(worker, request)
        if request.bye:
            worker.has_left, worker.lapses_at = True, self.now + self.rules.offline_after / 2
            self.tidy_at(worker.lapses_at)
        response = self._answer(worker, request)
        if response is None and hold and not (request.finished or request.bye):
            worker.holder, worker.held_until, worker.is_idle = self.origin, self.now + hold, request.free > 0
            return None
        worker.held_until = 0.0
        return response or self.nothing()

    def look_again(
        self, request: WorkRequest, user: str | None, may_take: bool = True
    ) -> WorkResponse | None:
        """For a request that is being held. It renews nothing, since its worker may have died meanwhile.

        One that may not take jobs ends only if some are waiting. Its end wakes the next in line, so a line of
        workers that fail only this second check would otherwise go round for ever.
        """
        worker = self.state.workers.get(_name_of(request, user))
        if worker is None or worker.number != request.number or worker.held_until <= self.now:
            return self.nothing()
        response = self._answer(worker, request if may_take else replace(request, free=0))
        if not may_take and request.free and self.state.counts[WAITING]:
            response = response or self.nothing()
        if response is not None:
            worker.held_until = 0.0
        return response

    def nothing(self) -> WorkResponse:
        return WorkResponse(self.rules.offline_after, waiting=self.state.counts[WAITING])

    def next_move_at(self) -> float:
        """When time alone may next give an idle worker something to do."""
        claimants = [worker for worker in self.state.workers.values() if worker.claims]
        return min([self.state.expiry, *map(self._judged_at, claimants)])

    def is_live(self, worker: Worker) -> bool:
        return not worker.has_left and worker.seen + self.rules.offline_after > self.now

    def _make_a_place(self) -> None:
        """Of those that have gone and hold nothing, no more are remembered than the pool has places."""
        workers, most = self.state.workers, self.rules.max_clients
        if sum(map(self.is_live, workers.values())) >= most:
            raise TransportError(f"this queue already has max_clients={most} workers", 429)
        gone = [
            (each.seen, name) for name, each in workers.items() if not (each.claims or self.is_live(each))
        ]
        for _, name in sorted(gone)[:-most]:
            del workers[name]

    def _take_reports(self, worker: Worker, request: WorkRequest) -> None:
        reports = {
            worker.claims[each.claim]: each for each in request.finished if each.claim in worker.claims
        }
        progress = {
            worker.claims[claim]: bytes(json)
            for claim, json in request.progress.items()
            if claim in worker.claims and len(json) <= MAX_PROGRESS
        }
        changes = []
        for entry in self.transaction.get(sorted(reports.keys() | progress.keys())):
            new = entry
            if entry.seq in progress:
                new = _changed(entry, RUNNING, math.inf, progress=progress[entry.seq])
            if (report := reports.get(entry.seq)) is not None:
                new = self._finish(new, report, _release(worker, report.claim))
            changes.append((entry, new))
        self._apply(changes)

    def _finish(self, entry: Entry, report: Report, is_cancelled: bool) -> Entry:
        limit = self.rules.max_message_size
        if report.retry is not None:
            return self._put_back(entry, is_cancelled, report.retry)
        if report.error is not None:
            return self._failed(entry, report.error, bytes(report.data) if len(report.data) <= limit else b"")
        if len(report.result) > limit:
            return self._failed(entry, f"the result has {len(report.result)} bytes, and the limit is {limit}")
        return self._ended(entry, "done", bytes(report.result))

    def _answer(self, worker: Worker, request: WorkRequest) -> WorkResponse | None:
        self._judge_the_silent(worker)
        if self.state.expiry <= self.now:
            self.expire()
        holding, known = set(request.holding), set(request.cancelled)
        free = 0 if request.bye else request.free
        given = self._unheard_of(worker, holding, free)
        budget = min(BATCH, self.rules.response_budget) - sum([entry.size for _, entry in given])
        if self.state.expiry > self.now:  # or else more jobs have yet to fall due, or to expire
            given += self._claim(worker, free - len(given), budget)
        cancel = [claim for claim in worker.cancelled if claim not in known]
        gone = [claim for claim in request.holding if claim not in worker.claims]
        if not (given or cancel or gone):
            return None
        bodies = self.transaction.bodies([entry for _, entry in given])
        jobs = [
            Assignment(claim, id_of(entry), Raw(body), facts.attempt, facts.waited, entry.headers)
            for (claim, entry), body in zip(given, bodies, strict=True)
            for facts in [facts_of(entry)]
        ]
        return WorkResponse(self.rules.offline_after, jobs, cancel, gone, self.state.counts[WAITING])

    def _unheard_of(self, worker: Worker, holding: set[str], free: int) -> list[tuple[str, Entry]]:
        """Its claims whose answer was lost. Those that it can no longer take go back, as never started."""
        claims = {seq: claim for claim, seq in worker.claims.items() if claim not in holding}
        again, changes = list[tuple[str, Entry]](), []
        for entry in self.transaction.get(sorted(claims)):
            if len(again) < free and claims[entry.seq] not in worker.cancelled:
                again.append((claims[entry.seq], entry))
            else:
                unstarted = _changed(entry, RUNNING, math.inf, attempt=facts_of(entry).attempt - 1)
                changes.append((entry, self._put_back(unstarted, _release(worker, claims[entry.seq]))))
        self._apply(changes)
        return again

    def _claim(self, worker: Worker, count: int, budget: int) -> list[tuple[str, Entry]]:
        """The oldest waiting jobs, until one has used up the ``budget`` of bytes."""
        changes = []
        for entry in self._oldest_waiting(min(count, self.state.counts[WAITING])):
            if budget <= 0:
                break
            self.state.passed = entry.seq
            budget, facts = budget - entry.size, facts_of(entry)
            waited = max(0.0, self.now - (entry.expires - facts.ttl))
            running = _changed(
                entry,
                RUNNING,
                math.inf,
                attempt=facts.attempt + 1,
                worker=worker.id,
                waited=waited,
                progress=b"",
            )
            changes.append((entry, running))
        self.replace(changes)
        claims = new_tokens(len(changes)) if changes else []
        given = [(claim, running) for claim, (_, running) in zip(claims, changes, strict=True)]
        worker.claims.update((claim, entry.seq) for claim, entry in given)
        return given

    def _oldest_waiting(self, count: int) -> list[Entry]:
        """As a rule they are the next in number."""
        if count <= 0:
            return []
        first = self.state.passed + 1
        end = min(self.state.next, math.ceil((first + count) / READ_AHEAD) * READ_AHEAD)
        found = [entry for entry in self.transaction.get(list(range(first, end))) if entry.status == WAITING]
        return list(islice(found if len(found) >= count else self.walk([WAITING], 0, count), count))

    def _judged_at(self, worker: Worker) -> float:
        """When it is to be marked or, if it has been, when its claims lapse."""
        return worker.seen + self.rules.offline_after if worker.lapses_at == math.inf else worker.lapses_at

    def _judge_the_silent(self, asker: Worker) -> None:
        for worker in self.state.workers.values():
            if worker.claims and worker is not asker and self._judged_at(worker) <= self.now:
                if worker.lapses_at == math.inf:
                    worker.lapses_at = self.now + self.rules.offline_after / 2
                else:
                    self._lapse(worker)

    def _lapse(self, worker: Worker) -> None:
        claims, changes = {seq: claim for claim, seq in worker.claims.items()}, []
        for entry in self.transaction.get(sorted(claims)):
            deaths = facts_of(entry).deaths + (not worker.has_left)
            new = _changed(entry, RUNNING, math.inf, deaths=deaths)
            is_cancelled = _release(worker, claims[entry.seq])
            if deaths > self.rules.max_attempts and not is_cancelled:
                new = self._failed(new, f"the job has outlived {deaths} workers, and is not run again")
            else:
                new = self._put_back(new, is_cancelled)
            changes.append((entry, new))
        self._apply(changes)
        self.tidy_at(self._forgotten_at(worker))

    def _claim_on(self, entry: Entry) -> tuple[Worker, str]:
        for worker in self.state.workers.values():
            for claim, seq in worker.claims.items():
                if seq == entry.seq:
                    return worker, claim
        raise damaged("a running job has no claim")

    # What a job becomes. `_apply` stores that.

    def _put_back(self, entry: Entry, is_cancelled: bool, delay: float = 0) -> Entry:
        return self._ended(entry, "cancelled") if is_cancelled else self._waiting(entry, delay)

    def _waiting(self, entry: Entry, delay: float) -> Entry:
        status, seconds = (DELAYED, delay) if delay else (WAITING, facts_of(entry).ttl)
        return _changed(entry, status, self.now + seconds, worker="")

    def _ended(self, entry: Entry, ending: str, result: bytes = b"") -> Entry:
        return _changed(entry, ENDED, self.now + KEEP_FAILED_S, data=result, ending=ending)

    def _failed(self, entry: Entry, error: str, data: bytes = b"") -> Entry:
        return _changed(entry, FAILED, self.now + KEEP_FAILED_S, error=error, data=data, ending="failed")

    def _apply(self, changes: list[tuple[Entry, Entry]]) -> None:
        """Store these moves, and tell whoever waits for them. A result is stored even in a full queue."""
        growth = sum([new.size - old.size for old, new in changes if new.status in (ENDED, FAILED)])
        if growth > 0 and self.excess(0, growth)[1] > 0:
            self.make_room(0, growth)
        self.replace(changes)
        statuses = {new.status for _, new in changes}
        if WAITING in statuses or DELAYED in statuses:
            self.state.passed = min(self.state.passed, *[new.seq - 1 for _, new in changes])
            self._wake_idle()
        if ENDED in statuses or FAILED in statuses:
            self.tell_listeners(RESULTS)

    def _wake_idle(self) -> None:
        held = [
            each.holder for each in self.state.workers.values() if each.is_idle and each.held_until > self.now
        ]
        self.tell(held, WAKE)

    def _wake_worker(self, worker: Worker) -> None:
        """Have its held request look again, even if it has no free slot."""
        if worker.held_until > self.now:
            name = next(name for name, each in self.state.workers.items() if each is worker)
            self.tell([worker.holder], cancels_for(name.partition(" ")[0]))

    # Room and time

    def spare(self, count: int) -> Iterator[Entry]:
        """Those that ended first among the next few: a long job has a low number, but a new outcome."""
        if count > self.state.counts[ENDED] + self.state.counts[FAILED]:
            return
        ahead: list[tuple[float, int, Entry]] = []
        for entry in self.walk([ENDED, FAILED], 0, max(count, 0) + OUTCOMES_COMPARED):
            heapq.heappush(ahead, (entry.expires, entry.seq, entry))
            if len(ahead) == OUTCOMES_COMPARED:
                yield heapq.heappop(ahead)[2]
        yield from (entry for _, _, entry in sorted(ahead))

    def abandon(self, entries: list[Entry], why: str) -> None:
        """When an entry's time comes, only an outcome is removed. A job that has not run moves on."""
        moving = [entry for entry in entries if why == TOO_LATE and entry.status in (WAITING, DELAYED)]
        self._apply([(entry, self._when_its_time_comes(entry)) for entry in moving])
        leaving = [entry for entry in entries if why != TOO_LATE or entry.status in (ENDED, FAILED)]
        for entry in leaving:
            if entry.status == RUNNING:
                worker, claim = self._claim_on(entry)
                _release(worker, claim)
                self._wake_worker(worker)
                self.tidy_at(self._forgotten_at(worker))
        self.drop(leaving)
        if any(entry.status not in (ENDED, FAILED) for entry in leaving):
            self.tell_listeners(RESULTS)

    def _when_its_time_comes(self, entry: Entry) -> Entry:
        deadline = entry.expires + (facts_of(entry).ttl if entry.status == DELAYED else 0)
        if deadline > self.now:
            return _changed(entry, WAITING, deadline)
        self.effects.expired += 1
        return self._ended(entry, "expired")

    def _forgotten_at(self, worker: Worker) -> float:
        """Until then, late copies of its requests are known for what they are."""
        return worker.seen + 3 * self.rules.offline_after

    def tidy(self) -> None:
        for name, worker in list(self.state.workers.items()):
            given_up_at = worker.lapses_at if worker.has_left else worker.seen + KEEP_FAILED_S
            if worker.claims and given_up_at <= self.now:
                self._lapse(worker)
            if worker.claims:
                self.tidy_at(given_up_at)
            elif self._forgotten_at(worker) > self.now:
                self.tidy_at(self._forgotten_at(worker))
            else:
                del self.state.workers[name]
        super().tidy()


def _release(worker: Worker, claim: str) -> bool:
    """Returns whether its job had been cancelled."""
    del worker.claims[claim]
    if is_cancelled := claim in worker.cancelled:
        worker.cancelled.remove(claim)
    return is_cancelled


def _changed(
    entry: Entry, status: int, expires: float, error: str | None = None, data: bytes = b"", **facts: Any
) -> Entry:
    """Its result, error and progress count towards the queue's size."""
    old = facts_of(entry)
    new = replace(old, **facts) if facts else old
    growth = len(data) + len(error or "") + len(new.progress) - len(entry.data) - len(entry.error or "")
    size = entry.size + growth - len(old.progress)
    return replace(entry, status=status, expires=expires, error=error, data=data, size=size, job=new)
