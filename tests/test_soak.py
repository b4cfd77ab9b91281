"""A short soak, and proof that its checkers can fail."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from soak.checker import check
from soak.run import Soak, soak
from soak.stores import STORES
from soak.topics import checker as topics
from support import PATIENCE


@pytest.mark.slow
def test_a_short_soak(tmp_path_factory):
    """The stores go side by side, because each soak spends most of its time waiting for a lease or a ttl."""
    load = {"messages": 3000, "faults": 200, "seconds": 4, "seed": 1}
    with ThreadPoolExecutor(len(STORES)) as pool:
        soaks = {store: pool.submit(soak, tmp_path_factory.mktemp(store), store, **load) for store in STORES}
    for store, future in soaks.items():
        broken, counts = future.result()
        assert not broken, store
        assert counts["handled"] > 2000 and counts["worker killed"] and counts["Retry"], store
        assert counts["topic messages to Python"] and counts["topic messages to plain"], store
        assert counts["jobs: done"] > 10, store


@pytest.mark.slow
def test_the_soak_notices_a_server_that_does_not_deduplicate(tmp_path, monkeypatch):
    play = Soak.play

    def play_until_a_repeat(run, faults, drain):
        """Starved players may have done little in the seconds of play, so the cuts go on."""

        def has_repeated():
            for link in run.links:
                link.cut()
            broken, _ = check((tmp_path / "log").read_bytes().split(b"\n")[:-1])
            return any("repeated" in each for each in broken)

        drained = play(run, faults, drain)
        run.wait(has_repeated, PATIENCE)
        return drained

    monkeypatch.setattr(Soak, "play", play_until_a_repeat)
    broken, _ = soak(tmp_path, "sqlite", messages=12_000, faults=400, seconds=2, seed=1, sabotage=True)
    assert any("repeated" in each for each in broken)


def handled(number, pid=2, at=0):
    return ["handled", "u", "server", number, f"id{number}", pid, at]


def down(kind, *fields, to="u", pid=1, at=0):
    return [kind, "server", to, *fields, pid, at]


SENT = [[kind, "u", "server", 1, 3, 1, 0] for kind in ("offered", "sent")]
SETTLED = [["settled", "u", "server", n, -n, 1, 0] for n in (1, 2)]
GOOD = [*SENT, handled(1), handled(2), *SETTLED]
GROWING = [["sample", 1, {"threads": n, "descriptors": 0, "memory": 0}, 0, 0] for n in range(40)]
LATE = [[*each[:-1], 50] for each in SETTLED]
RAN = [*SENT, handled(1, at=9), handled(2, at=9), *LATE]
PAUSED, RESTORED = ["paused", 2, 10, 0, 17], ["restored", 5, 10, 0, 11]
FATAL = [*GOOD[:-1], ["fatal", "u", "server", 2, 0, 0], ["settled", "u", "server", 2, "RemoteError", 1, 0]]
DEATHS = [each for pid in range(3, 7) for each in (["killed", pid - 1, 0, 0], handled(2, pid))]
PUSHED = [down("offered", 1, 2, at=6), down("sent", 1, 2, at=6)]
POSTED = [down("offered", 1, 2, at=6), down("posted", 1, 2, at=6)]
ARRIVED = [*PUSHED, down("handled", 1, "id", at=7), down("settled", 1, -1, at=8)]
TTL, TWIN = down("has a ttl", 1, 2, 20, at=6), ["also receives", "u", "u/twin", 0, 0]
UNHANDLED = [["has no replies", "u", 0, 0], *PUSHED, TTL, down("settled", 1, None), ["missed", "u", 0, 30]]
NAMED = [["replies name their message", 0, 0], *ARRIVED[:-1]]


@pytest.mark.parametrize(
    ("events", "finding"),
    [
        (GOOD, None),
        ([*GOOD, ["killed", 2, 0, 0], handled(2, pid=3)], None),
        ([*GOOD, handled(2, pid=3)], "repeated"),
        ([*GOOD, handled(3)], "never sent"),
        ([*SENT, handled(1), ["killed", 1, 0, 0]], "lost"),
        ([*SENT, handled(2), handled(1, pid=3), *SETTLED], "out of order"),
        (GOOD[:-1], "never settled"),
        ([*GOOD[:-1], ["settled", "u", "server", 2, None, 1, 0]], "with None"),
        (GOOD + GROWING, "threads grew"),
        ([*SENT, handled(1), handled(2, at=1), *SETTLED], "had not run"),
        ([*NAMED, down("settled", 1, "server u 1", at=8)], None),
        ([*NAMED, down("settled", 1, "server v 1", at=8)], "with 'server v 1'"),
        ([*GOOD, ["stopped", 2, 0, 0], handled(2, pid=3)], None),
        ([*GOOD, ["stopped", 2, 0, 0], handled(1, pid=3)], "repeated"),
        ([*RAN, PAUSED, handled(1, 3, at=15), handled(2, 3, at=15)], None),
        ([*GOOD, PAUSED, handled(2, 3, at=15)], "repeated"),
        ([*SENT, PAUSED, handled(1, 3, 15), handled(2, 3, 15), handled(1, 2, 18), *LATE], None),
        ([*SENT, PAUSED, *(handled(n, *by) for by in [(3, 15), (2, 18)] for n in (1, 2)), *LATE], "repeated"),
        ([*SENT, PAUSED, *(handled(n, at=18) for n in (1, 1, 2)), *LATE], None),
        ([*SENT, PAUSED, *(handled(n, at=18) for n in (1, 2, 2)), *LATE], "repeated"),
        ([*RAN, RESTORED, handled(1, at=12), handled(2, at=12)], None),
        ([*GOOD, RESTORED, handled(2, at=12)], "repeated"),
        ([*ARRIVED, RESTORED, down("handled", 1, "id", at=12)], "repeated"),
        ([*FATAL, *DEATHS[:-2]], None),
        ([*FATAL, *DEATHS], "killed 5"),
        ([*GOOD, ["fatal", "u", "server", 2, 0, 0]], "with -2"),
        ([*PUSHED, TTL, RESTORED, down("settled", 1, "Expired", at=26)], None),
        ([*PUSHED, TTL, RESTORED, down("settled", 1, "Expired", at=12)], "with 'Expired'"),
        ([*PUSHED, TTL, RESTORED, down("settled", 1, -1, at=12)], "had not run"),
        ([*POSTED, RESTORED], None),
        ([*POSTED, ["restored", 1, 2, 0, 3]], "lost"),
        ([*POSTED, ["restored", 7, 8, 0, 9]], "lost"),
        ([*ARRIVED, TWIN, down("handled", 1, "id", to="u/twin", at=9)], None),
        ([*ARRIVED, TWIN], "u/twin: 1 were lost"),
        ([*ARRIVED, TWIN, TTL], "u/twin: 1 were lost"),
        ([*ARRIVED, TWIN, TTL, ["missed", "u/twin", 0, 30]], None),
        (UNHANDLED, "lost"),
        ([*UNHANDLED, down("put off", 1)], None),
        ([*ARRIVED, ["revoked", "u", 5, 0, 9]], None),
        ([*ARRIVED, ["revoked", "u", 1, 0, 9]], "revoked"),
    ],
)
def test_the_checker(events, finding):
    broken, _ = check(map(json.dumps, events))
    assert [finding in each for each in broken] == [True] * bool(finding)


def published(*keys, start=0, at=1):
    """One message for each key, or for each None."""
    return [
        line
        for number, key in enumerate(keys, start)
        for line in (["publishing", "short", [number], key, 1, at], ["published", "short", [number], 1, at])
    ]


def plain(count, **options):
    return published(*[None] * count, **options)


def read(*numbers, at=9):
    """None stands for `missed`."""
    return [
        ["missed", "short", "r", 2, at] if n is None else ["got", "short", "r", n, 2, at] for n in numbers
    ]


def holds(**keys):
    return [["holds", "short", keys, 1, 8]]


THREE, KEYED = [*plain(3), *holds()], [*published(None, "k", "k", None), *holds(k=2)]
SETBACK = [["restored", 2, 4, 0, 5], ["undone", 2, 4, 0, 4]]
UNDONE = [*plain(1), *plain(1, start=1, at=3), *SETBACK, *plain(1, start=2, at=6), *holds()]
DROPPED = [*published("k", None), ["dropping", "short", 1, 2], *plain(1, start=2, at=3), *holds()]
REVIVED = [*published("k"), *published("k", start=1, at=3), *SETBACK, *plain(1, start=2, at=6), *holds(k=0)]


@pytest.mark.parametrize(
    ("events", "finding"),
    [
        ([*THREE, *read(0, 1, 2)], None),
        ([*THREE, *read(0, 1, 1, 2)], "repeated"),
        ([*THREE, *read(0, 1, 2, 0)], "out of order"),
        ([*THREE, *read(0, 1, 2, 3)], "never published"),
        ([*THREE, *read(0, 2)], "1 was skipped"),
        ([*THREE[:3], *THREE[4:], *read(0, 2)], None),
        ([*THREE, *read(0, 1)], "was lost"),
        ([*THREE, ["subscribed", "short", "r", 2, 0]], "was lost"),
        ([*THREE, *read(0, 1), ["killed", 2, 0, 9]], None),
        ([*THREE, *read(0, 1, 2), ["refused", "short", "r", 503, 2, 9]], "503"),
        ([*plain(7), *holds(), *read(*range(2, 7))], None),
        ([*plain(7), *holds(), *read(*range(3, 7))], "2 was skipped"),
        ([*plain(7), *holds(), *read(0, *range(2, 7))], "1 was skipped"),
        ([*THREE, *read(0, None, 0, 1, 2)], "no cause"),
        ([*plain(22), *holds(), *read(0, None, *range(17, 22))], None),
        ([*plain(21), *holds(), *read(0, None, *range(16, 21))], "no cause"),
        ([*plain(22, at=5), *holds(), *read(0, None, at=4), *read(*range(17, 22))], "no cause"),
        ([*KEYED, *read(0, 2, 3)], None),
        ([*published(None, "k", "j", None), *holds(j=2), *read(0, 2, 3)], "1 was skipped"),
        ([*KEYED[:-1], *holds(k=1), *read(0, 2, 3)], "k ended as 2"),
        ([*UNDONE, *read(0, 2)], None),
        ([*UNDONE, *read(0, 1, None, 0, 2)], None),
        ([*UNDONE, *read(0, 1, 2)], "a restore undid 1"),
        ([*UNDONE, *read(0, 2, None, 0, 2)], "no cause"),
        ([*UNDONE, *read(0, None, at=3), *read(0, 2)], "no cause"),
        ([*REVIVED, *read(2)], None),
        ([*DROPPED, *read(0, 1, None, 2)], None),
        ([*DROPPED, *read(0, 1, 2)], "k ended as 0"),
        ([*DROPPED, *read(2, None, 2)], "no cause"),
    ],
)
def test_the_checker_of_topics(events, finding):
    broken, _ = topics.check(map(json.dumps, events))
    assert [finding in each for each in broken] == [True] * bool(finding)
