"""A short soak of job queues, and proof that its checker can fail."""

import json

import pytest
from soak.jobs.checker import check
from soak.jobs.run import soak
from soak.stores import STORES


@pytest.mark.slow
@pytest.mark.parametrize("store", STORES)
def test_a_short_soak_of_jobs(store, tmp_path):
    broken, counts = soak(tmp_path, store, seconds=16, seed=1)
    assert not broken
    assert counts["done"] > 300 and counts["cancelled"] and counts["failed"] and counts["late copy"]
    assert counts["second runs after Retry"] and counts["second runs after a lapse"]


def run(attempt, pid, at, ending="done"):
    return [["began", "7", attempt, pid, at], ["over", "7", attempt, ending, pid, at]]


def ends(state, text=None, at=20):
    return [[kind, "7", state, text, 1, at] for kind in ("ended", "kept")]


def answers(pid, *times):
    return [["answered", at, pid, at] for at in times]


def submitted(delay=0, ttl=600):
    return [["offered", "7", delay, ttl, 1, 0], ["submitted", "7", 1, 0]]


FIRST = [*submitted(), *run(1, 2, 1)]
HEARD, SILENT = answers(2, *range(1, 20)), answers(2, 1)
SECOND = [*run(2, 3, 5), *ends("done", "7 2 3")]
FAILED = [*submitted(), *HEARD, *run(1, 2, 1, "failed"), ["ended", "7", "failed", "7 1 2", 1, 2]]
RESTORED, CANCEL = ["restored", 0.5, 2, 0, 3], ["cancelling", "7", 1, 0.5]
AGAIN = ["restored", 4, 6, 0, 6]


@pytest.mark.parametrize(
    ("events", "finding"),
    [
        ([*FIRST, *ends("done", "7 1 2")], None),
        (FIRST, "never ended"),
        (run(1, 2, 1), "never submitted"),
        ([*submitted(delay=5), *run(1, 2, 1), *ends("done", "7 1 2")], "before it was due"),
        ([*FIRST, *ends("done", "8 1 2")], "nothing explains"),
        ([*FIRST, *ends("failed", "7 1 2")], "nothing explains"),
        ([*FIRST, *HEARD, *SECOND], "no cause"),
        ([*submitted(), *run(1, 2, 1, "put off"), *HEARD, *SECOND], None),
        ([*FIRST, *SILENT, *SECOND], None),
        ([*FIRST, *answers(2, 1, 2.5), *SECOND], "no cause"),
        ([*FIRST, *answers(2, 1, 3.5, 5), *SECOND], "no cause"),
        ([*FIRST, *answers(2, -9, -1), *HEARD, *SECOND], "no cause"),
        ([*FIRST, *SILENT, ["hubs away", 2, 4.8, 0, 4.8], *SECOND], "no cause"),
        ([*FIRST, *SILENT, ["hubs away", 2, 3.5, 0, 3.5], *SECOND], None),
        ([*FIRST, *HEARD, ["stopped", 2, 0, 3], *SECOND], None),
        ([*FIRST, *HEARD, ["stopped", 2, 0, 4.8], *SECOND], "no cause"),
        ([*FIRST, *SILENT, *run(2, 3, 5), *ends("done", "7 1 2")], "had lost its claim"),
        ([*FIRST, *SILENT, *SECOND, ["ended", "7", "done", "7 1 2", 1, 2]], "two outcomes"),
        ([*FAILED, ["retrying", "7", 1, 3], *SECOND], None),
        ([*FIRST, *run(1, 3, 5), *ends("done", "7 1 3")], "ran twice"),
        ([*FIRST, RESTORED, *run(1, 3, 5), *ends("done", "7 1 3")], None),
        ([*FIRST, RESTORED, *run(1, 3, 5), *run(1, 4, 6), *ends("done", "7 1 3")], "ran twice"),
        ([*FIRST, RESTORED, AGAIN, *run(1, 3, 5), *run(1, 4, 7), *ends("done", "7 1 2", at=2)], None),
        ([*FIRST, ["restored", 3, 4, 0, 4], *run(1, 3, 5), *ends("done", "7 1 2", at=2)], "ran twice"),
        ([*submitted(), RESTORED, *ends("unknown")], "nothing explains"),
        ([*submitted(), ["restored", -1, 2, 0, 3], *ends("unknown")], None),
        ([*submitted(), *ends("cancelled")], "nothing explains"),
        ([*submitted(), CANCEL, ["will never start", "7", 1, 1], *ends("cancelled")], None),
        ([*FIRST, *HEARD, CANCEL, *ends("cancelled", at=10)], "nothing explains"),
        ([*FIRST, CANCEL, ["will never start", "7", 1, 1], *ends("done", "7 1 2")], "would never start"),
        ([*submitted(ttl=5), *ends("expired")], None),
        ([*submitted(), *ends("expired")], "nothing explains"),
        ([["began", str(number), 1, 2, 1] for number in range(5)], "at once"),
    ],
)
def test_the_checker(events, finding):
    broken, _ = check(map(json.dumps, events))
    assert finding in broken[0] if finding else not broken


def test_the_checker_takes_the_servers_offline_after():
    broken, _ = check(map(json.dumps, [*FIRST, *SILENT, *SECOND]), offline_after=40)
    assert "no cause" in broken[0]
