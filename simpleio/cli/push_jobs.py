"""The part of ``simpleio push`` that is for job queues.

All the input is submitted before the first result is waited for, so a long job keeps none from the pool.
"""

import argparse
import contextlib
import math
import os
import time
from concurrent.futures import CancelledError
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from .. import Expired, QueueFull, RemoteError, Server, StoreError
from . import bodies, tables
from .console import DONE, UNCONFIRMED, escaped, say, write

if TYPE_CHECKING:
    from ..server.jobs.handle import Job, JobQueueHandle

LOOK_EVERY_S = 0.5  # at the progress of the job that is waited for

Jobs = list[tuple[int, "Job"]]  # each with the number of its line


def run(server: Server, options: argparse.Namespace) -> int:
    queue, jobs, stored = server.queue(options.queue), Jobs(), 0
    kept = None if options.id is None else _state_of(queue, options.id)
    try:
        for batch in bodies.send_all(options, partial(_submit, queue, options)):
            stored += len(batch)
            if options.wait:
                jobs += batch
            else:
                write({"id": job.id} for _, job in batch)
    except (QueueFull, StoreError) as error:
        say(str(error))
        return UNCONFIRMED
    finally:
        say(f"stored no job: one with that id is kept, and is {kept}" if kept else f"stored {stored} job(s)")
    return _print_results(jobs, options)


def _state_of(queue: "JobQueueHandle", id: str) -> str | None:
    try:
        return queue.job(id).status().state
    except KeyError:
        return None


def _submit(queue: "JobQueueHandle", options: argparse.Namespace, some: list[Any]) -> "list[Job]":
    if options.id is None:
        return queue.submit_many(some, options.ttl, delay=options.delay or 0)
    return [queue.submit(body, options.ttl, id=options.id, delay=options.delay or 0) for body in some]


def _print_results(jobs: Jobs, options: argparse.Namespace) -> int:
    failed = 0
    for index, (number, job) in enumerate(jobs):
        place = f"{bodies.where(number, options)}: job {job.id}"
        try:
            result = _wait_for(job, f"{index + 1} of {len(jobs)}", options.timeout or math.inf)
        except (RemoteError, Expired, CancelledError, KeyError) as error:
            failed += 1
            say(f"{place} {_ending(error)}")
        except (TimeoutError, KeyboardInterrupt) as error:
            say(f"{place} has not ended; {len(jobs) - index} job(s) are left to the queue, and not cancelled")
            if isinstance(error, KeyboardInterrupt):
                raise
            return UNCONFIRMED
        else:
            write([] if result is None else [result])
    if failed:
        say(f"{failed} of {len(jobs)} gave no result")
    return UNCONFIRMED if failed else DONE


def _ending(error: Exception) -> str:
    if isinstance(error, RemoteError):
        return f"failed: {error}"
    if isinstance(error, Expired):
        return "expired: no worker took it within its ttl"
    return (
        "was cancelled" if isinstance(error, CancelledError) else "was dropped, or has made room for others"
    )


def _wait_for(job: "Job", which: str, timeout: float) -> Any:
    """Raises what `Job.result` does."""
    deadline, is_shown = time.monotonic() + timeout, False
    try:
        while True:
            try:
                return job.result(max(0, min(LOOK_EVERY_S, deadline - time.monotonic())))
            except TimeoutError:
                if time.monotonic() >= deadline:
                    raise
            if os.isatty(2):
                is_shown = True
                _show(f"job {which}: {_progress(job)}")
    finally:
        if is_shown:
            _show("")


def _progress(job: "Job") -> str:
    """It leaves out the worker, whose id is a secret on an anonymous server."""
    try:
        status = job.status()
    except StoreError as error:
        return str(error)
    attempt = f", attempt {status.attempt}" if status.attempt > 1 else ""
    progress = "" if status.progress is None else f" {msgspec.json.encode(status.progress).decode()}"
    return f"{status.state}{attempt}{progress}"


def _show(text: str) -> None:
    """Replace the terminal's last line. One that wrapped could not be replaced, so it is cut to fit."""
    with contextlib.suppress(OSError):
        line = tables.cut(escaped(text), (os.get_terminal_size(2).columns or 80) - 1)
        os.write(2, f"\r{line}\x1b[K".encode())
