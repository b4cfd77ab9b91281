"""The part of ``simpleio inspect`` that is for job queues."""

import argparse
import time
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from . import tables
from .console import DONE, UNCONFIRMED, say
from .tables import Columns, Row, age, as_json, duration

if TYPE_CHECKING:
    from ..server.jobs.inspection import JobQueueInspector
    from ..server.visitor import Visitor


def visit(visitor: "Visitor", options: argparse.Namespace) -> int:
    """All but ``--retry`` and ``--drop``, which are as for a mailbox."""
    if options.queues:
        rows = (tables.row("queue", *each) for each in visitor.queue_statuses())
        tables.show(rows, _QUEUES, "the store has no job queues")
        return DONE
    queue = visitor.queue(options.queue)
    if options.job is not None or options.cancel is not None:
        try:
            if options.cancel is not None:
                return _cancel(queue, options.cancel)
            tables.show([asdict(queue.read(options.job))], _JOB, "")
        except KeyError:
            say(f"the queue {queue.name!r} keeps no job with that id")
            return UNCONFIRMED
    elif options.peek:
        tables.show_first(queue.peek, options.limit, _WAITING, "nothing is waiting")
    elif options.running:
        tables.show_first(queue.running, options.limit, _RUNNING, "nothing is running")
    elif options.failed:
        tables.show_first(queue.failed, options.limit, _FAILED, "nothing has failed")
    else:
        status = tables.row("queue", options.queue, queue.status())
        tables.show_with_peers(status, _QUEUES, "workers", _WORKERS)
    return DONE


def _cancel(queue: "JobQueueInspector", id: str) -> int:
    never_started = queue.cancel(id)
    state = "cancelled" if never_started else queue.job_status(id).state
    if state == "running":
        say("the job is running: its handler is asked to stop, and it will not be run again")
    elif state == "cancelled":
        say(
            "cancelled the job before it started" if never_started else "cancelled the job, which had started"
        )
    else:
        say(f"too late to cancel the job: its state is {state}")
        return UNCONFIRMED
    return DONE


def _due(row: Row) -> str:
    return "now" if row["due"] is None else f"in {duration(row['due'] - time.time())}"


_QUEUES: Columns = {
    "QUEUE": "queue",
    "WAITING": "waiting",
    "DELAYED": "delayed",
    "RUNNING": "running",
    "FAILED": "failed",
    "ENDED": "ended",
    **tables.BACKLOG,
    "WORKERS": lambda row: tables.live(row.get("workers")),
}
_WORKERS: Columns = {
    "WORKER": "id",
    "USER": "user",
    **tables.PRESENCE,
    "JOBS": lambda row: ", ".join(row["jobs"]) or None,
}
_EVERY_JOB: Columns = {"ID": "id", "AGE": lambda row: age(row["time"]), "ATTEMPT": "attempt"}
_STARTED: Columns = {**_EVERY_JOB, "WORKER": "worker"}
_WAITING: Columns = {**_EVERY_JOB, "DUE": _due, "BODY": as_json("body")}
_RUNNING: Columns = {**_STARTED, "PROGRESS": as_json("progress"), "BODY": as_json("body")}
_FAILED: Columns = {**_STARTED, "ERROR": "error", "BODY": as_json("body")}
_JOB: Columns = {
    **_STARTED,
    "STATE": "state",
    "PROGRESS": as_json("progress"),
    "ERROR": "error",
    "RESULT": as_json("result"),
    "BODY": as_json("body"),
}
