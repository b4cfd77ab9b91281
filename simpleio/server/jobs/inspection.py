"""An operator's view of a job queue, which needs only the store. Looking changes nothing."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from ... import options
from ...queues import QueuedMessage, QueueStatus, readable
from ..log.inspection import LogHandle, Transacts
from ..log.records import STATUSES, Entry
from ..stores.contract import Store
from .queue import DELAYED, ENDED, FAILED, PREFIX, RUNNING, WAITING, JobQueue, facts_of, id_of, key_of
from .results import look_up


class JobStatus(Struct, frozen=True):
    """``state`` is waiting, running, done, failed, cancelled or expired. ``attempt`` counts its starts.

    ``worker`` is the client id of the worker that is running it or that ended it, and ``progress`` is the
    latest that this attempt has reported. Either may be None.
    """

    state: str
    attempt: int
    worker: str | None
    progress: Any


class QueuedJob(QueuedMessage, frozen=True):
    """A copy of a stored job, with the fields of its `JobStatus`.

    ``due`` is when a delayed job may start, or None. ``result`` is what its handler returned, or the data of
    its ``Reject``. A running job has no ``expires``.
    """

    state: str = "waiting"
    attempt: int = 0
    worker: str | None = None
    progress: Any = None
    due: float | None = None
    result: Any = None


class WorkerStatus(Struct, frozen=True):
    """``id`` is its client's, ``user`` is None on an anonymous server, and ``jobs`` has its jobs' ids."""

    id: str
    user: str | None
    live: bool
    last_seen: float
    jobs: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<WorkerStatus user={self.user!r} live={self.live} jobs={len(self.jobs)}>"


class JobQueueStatus(QueueStatus, frozen=True):
    """``waiting`` includes the ``delayed`` jobs. ``ended`` counts the done, cancelled and expired ones."""

    delayed: int = 0
    running: int = 0
    ended: int = 0
    workers: tuple[WorkerStatus, ...] = ()


def queue_names(store: Store) -> list[str]:
    return sorted(key.removeprefix(PREFIX) for key in store.keys(PREFIX))


def job_status(entry: Entry) -> JobStatus:
    facts = facts_of(entry)
    state = facts.ending or ("running" if entry.status == RUNNING else "waiting")
    return JobStatus(state, facts.attempt, facts.worker or None, readable(facts.progress or b"null"))


def status(queue: JobQueue) -> JobQueueStatus:
    counts, workers = queue.state.counts, queue.state.workers.values()
    first = next(queue.walk([WAITING], 0, 1), None)
    running = queue.transaction.get(sorted(seq for worker in workers for seq in worker.claims.values()))
    ids = {entry.seq: id_of(entry) for entry in running}
    return JobQueueStatus(
        waiting=counts[WAITING] + counts[DELAYED],
        size=queue.state.size,
        oldest=None if first is None else max(0.0, queue.now - first.expires + facts_of(first).ttl),
        failed=counts[FAILED],
        delayed=counts[DELAYED],
        running=counts[RUNNING],
        ended=counts[ENDED],
        workers=tuple(
            WorkerStatus(
                each.id,
                each.user,
                queue.is_live(each),
                each.seen,
                tuple(map(ids.__getitem__, each.claims.values())),
            )
            for each in workers
            if each.claims or not each.has_left
        ),
    )


class JobQueueInspector(LogHandle):
    """Its messages are jobs. One that is retried keeps its id and its place; a dropped one is unknown."""

    _WAITING, _FAILED = (WAITING, DELAYED), FAILED

    def __init__(self, transactor: Callable[[], Transacts], name: str) -> None:
        super().__init__(transactor, key_of(name))
        self.name = name

    def __repr__(self) -> str:
        return f"<JobQueue {self.name!r}>"

    def status(self) -> JobQueueStatus:
        """How many jobs are in each state, and the workers."""
        return self._transact(status)

    def running(self, limit: int = 100) -> list[QueuedMessage]:
        """The first ``limit`` running jobs, oldest first. Each is a `QueuedJob`, as from `peek`."""
        return self._first([RUNNING], options.count("limit", limit))

    def read(self, id: str) -> QueuedJob:
        """A copy of one job, whatever its state. Raises KeyError."""
        id = options.name("id", id, sys.maxsize)

        def read(queue: JobQueue) -> list[tuple[Entry, bytes]]:
            entries = list(look_up([id], queue).values())
            return list(zip(entries, queue.transaction.bodies(entries), strict=True))

        for entry, body in self._transact(read):
            return self._copy(entry, body)
        raise KeyError(id)

    def _entry(self, id: str) -> Entry:
        return self._transact(partial(look_up, [id]))[id]

    def job_status(self, id: str) -> JobStatus:
        """Raises KeyError."""
        return job_status(self._entry(id))

    def cancel(self, id: str) -> bool:
        """See `Job.cancel`. Raises KeyError."""

        def cancel(queue: JobQueue) -> bool | None:
            entry = look_up([id], queue).get(id)
            return None if entry is None else queue.cancel(entry)

        if (never_started := self._transact(cancel)) is None:
            raise KeyError(id)
        return never_started

    def _find(self, queue: JobQueue, id: str) -> list[Entry]:
        return queue.jobs([id])

    def _copy(self, entry: Entry, body: bytes) -> QueuedJob:
        due = entry.expires if entry.status == DELAYED else None
        expires = entry.expires if due is None else due + facts_of(entry).ttl
        return QueuedJob(
            id=id_of(entry),
            event=None,
            body=readable(body),
            headers=dict(entry.headers or {}),
            time=entry.sent,
            expires=None if entry.status == RUNNING else expires,
            error=entry.error,
            due=due,
            result=readable(entry.data or b"null"),
            **asdict(job_status(entry)),
        )

    def _retry(self, id: str | None) -> int:
        return self._change(id, [FAILED], JobQueue.retry)

    def _drop(self, id: str | None) -> int:
        return self._change(id, STATUSES, lambda queue, entries: queue.abandon(entries, "dropped"))
