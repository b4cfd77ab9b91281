"""The part of ``simpleio inspect`` that is for job queues."""

import argparse
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from ..options import name as check_name
from ..protocol.limits import MAX_ID
from . import tables
from .console import DONE, UNCONFIRMED, say
from .tables import Columns, Row, age, as_json, duration

if TYPE_CHECKING:
    from ..server.jobs.inspection import JobQueueInspector
    from ..server.visitor import Visitor


def check(options: argparse.Namespace) -> None:
    if options.queue is not None:
        check_name("--queue", options.queue, MAX_ID)
    if options.ttl is not None:
        raise ValueError("a retried job has the ttl that it was submitted with, so it takes no --ttl")


def look(visitor: "Visitor", options: argparse.Namespace) -> int:
    if options.queues:
        rows = (tables.row("queue", *each) for each in visitor.queue_statuses())
        tables.show(rows, _QUEUES, "the store has no job queues")
        return DONE
    queue = visitor.queue(options.queue)
    if options.job is not None:
        return _for_one_job(_show_job, queue, options.job)
    if options.peek:
        tables.show_first(queue.peek, options.limit, _WAITING, "nothing is waiting")
    elif options.running:
        tables.show_first(queue.running, options.limit, _RUNNING, "nothing is running")
    elif options.failed:
        tables.show_first(queue.failed, options.limit, _FAILED, "nothing has failed")
    else:
        row = tables.row("queue", options.queue, queue.status())
        tables.show([row], _QUEUES, "")
        tables.add(row["workers"], _WORKERS)
    return DONE


def cancel(queue: "JobQueueInspector", id: str) -> int:
    return _for_one_job(_cancel, queue, id)


def _for_one_job(
    action: Callable[["JobQueueInspector", str], int], queue: "JobQueueInspector", id: str
) -> int:
    try:
        return action(queue, id)
    except KeyError:
        say(f"the queue {queue.name!r} keeps no job with that id")
        return UNCONFIRMED


def _show_job(queue: "JobQueueInspector", id: str) -> int:
    tables.show([asdict(queue.read(id))], _JOB, "")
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
    "QUEUE": lambda row: row["queue"],
    "WAITING": lambda row: row.get("waiting"),
    "DELAYED": lambda row: row.get("delayed"),
    "RUNNING": lambda row: row.get("running"),
    "FAILED": lambda row: row.get("failed"),
    "ENDED": lambda row: row.get("ended"),
    "BYTES": lambda row: row.get("size"),
    "OLDEST": lambda row: duration(row.get("oldest")),
    "WORKERS": lambda row: tables.live(row.get("workers")),
}
_WORKERS: Columns = {
    "WORKER": lambda row: row["id"],
    "USER": lambda row: row["user"],
    "LIVE": lambda row: "yes" if row["live"] else "no",
    "LAST SEEN": lambda row: age(row["last_seen"]),
    "JOBS": lambda row: ", ".join(row["jobs"]) or None,
}
_EVERY_JOB: Columns = {
    "ID": lambda row: row["id"],
    "AGE": lambda row: age(row["time"]),
    "ATTEMPT": lambda row: row["attempt"],
}
_STARTED: Columns = {**_EVERY_JOB, "WORKER": lambda row: row["worker"]}
_WAITING: Columns = {**_EVERY_JOB, "DUE": _due, "BODY": as_json("body")}
_RUNNING: Columns = {**_STARTED, "PROGRESS": as_json("progress"), "BODY": as_json("body")}
_FAILED: Columns = {**_STARTED, "ERROR": lambda row: row["error"], "BODY": as_json("body")}
_JOB: Columns = {
    **_STARTED,
    "STATE": lambda row: row["state"],
    "PROGRESS": as_json("progress"),
    "ERROR": lambda row: row["error"],
    "RESULT": as_json("result"),
    "BODY": as_json("body"),
}
