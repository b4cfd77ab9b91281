"""A short soak, and proof that its checker can fail."""

import json

import pytest
from soak.checker import check
from soak.run import soak


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_a_short_soak(tmp_path, store):
    broken, counts = soak(tmp_path, store, messages=8000, faults=200, seconds=5, seed=1)
    assert not broken and counts["handled"] > 7000 and counts["worker killed"] and counts["fork"]


def test_the_soak_notices_a_server_that_does_not_deduplicate(tmp_path):
    broken, _ = soak(tmp_path, "sqlite", messages=12_000, faults=300, seconds=3, seed=1, sabotage=True)
    assert any("repeated" in each for each in broken)


def handled(number, pid=2):
    return ["handled", "u", "server", number, f"id{number}", pid, 0]


SENT = [[kind, "u", "server", 1, 3, 1, 0] for kind in ("offered", "sent")]
SETTLED = [["settled", "u", "server", n, -n, 1, 0] for n in (1, 2)]
GOOD = [*SENT, handled(1), handled(2), *SETTLED]
GROWING = [["sample", 1, {"threads": n, "descriptors": 0, "memory": 0}, 0, 0] for n in range(40)]


@pytest.mark.parametrize(
    ("events", "finding"),
    [
        (GOOD, None),
        ([*GOOD, ["killed", 2, 0, 0], handled(2, pid=3)], None),
        ([*GOOD, handled(2, pid=3)], "repeated"),
        ([*GOOD, handled(3)], "never sent"),
        ([*SENT, handled(1), *SETTLED], "lost"),
        ([*SENT, handled(2), handled(1, pid=3), *SETTLED], "out of order"),
        (GOOD[:-1], "never settled"),
        ([*GOOD[:-1], ["settled", "u", "server", 2, None, 1, 0]], "with None"),
        (GOOD + GROWING, "threads grew"),
    ],
)
def test_the_checker(events, finding):
    broken, _ = check(map(json.dumps, events))
    assert [finding in each for each in broken] == [True] * bool(finding)
