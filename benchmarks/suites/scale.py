"""Ten times the work should cost about ten times as much, so each pair of rates should be about equal."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import closing
from functools import partial

import simpleio

from .. import scenarios, stores
from ..bodies import SMALL
from ..contenders import ours
from ..report import Report, Row, tenfold
from ..trials import PATIENCE, CheckFailed, Plan
from .shell import COMMAND

USERS = 100_000


def run(plan: Plan, report: Report) -> None:
    with ours.start() as pair:
        for way, scenario in scenarios.RATES.items():
            report.add(tenfold(plan, f"memory: send, {way}", partial(scenario, pair), 5000))
    with stores.folder() as folder, ours.start(many=True, outbox=f"{folder}/outbox.db") as pair:
        report.add(tenfold(plan, "Outbox: send_many, up", partial(scenarios.rate_up, pair), 5000))
    _inspect(plan, report)


def _inspect(plan: Plan, report: Report) -> None:
    most = USERS // 50 if plan.quick else USERS
    # Filling takes a commit for each user, so the files are in memory if they can be.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as folder:
        sizes = {
            f"{users:,} users": (f"sqlite:///{folder}/{users}.db", users) for users in (most, most // 10)
        }
        for url, users in sizes.values():
            with closing(simpleio.Server(url, authenticate=simpleio.server.anonymous)) as server:
                for user in range(users):
                    server.send(f"user-{user}", SMALL)
        rates = plan.interleave(sizes, lambda size, _: _listing(*size), 1, warm_up=False)
    report.add(Row("simpleio inspect on SQLite: users", "per second", True, rates))


def _listing(url: str, users: int) -> float:
    start = time.perf_counter()
    output = subprocess.check_output([*COMMAND, "inspect", url], timeout=PATIENCE)
    seconds = time.perf_counter() - start
    found = [(row["user"], row["waiting"]) for row in map(json.loads, output.splitlines())]
    if sorted(found) != sorted((f"user-{user}", 1) for user in range(users)):
        raise CheckFailed("inspect did not list each user once, with one message")
    return users / seconds
