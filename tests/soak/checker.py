"""Holds a soak's log against docs/guarantees.rst. It imports nothing of simpleio."""

import json
from collections import Counter, defaultdict

SLICE = 4  # seconds of handling that a killed worker may repeat: one, a slow handler, and a loaded machine
SLACK = {"threads": 8, "descriptors": 60, "memory": 25e6}


def check(lines):
    """Gives the broken promises, and counts."""
    events = defaultdict(list)
    for line in lines:
        kind, *fields = json.loads(line)
        events[kind].append(fields)
    killed = {victim for victim, _, _ in events["killed"]}
    counts = Counter()
    broken = [
        *_handling(events, killed, counts),
        *_settling(events, killed, counts),
        *_growth(events["sample"]),
    ]
    return broken, counts


def _ranges(events):
    found = defaultdict(dict)
    for sender, receiver, start, stop, pid, _ in events:
        found[sender, receiver].update(dict.fromkeys(range(start, stop), pid))
    return found


def _handling(events, killed, counts):
    offered, sent, streams = _ranges(events["offered"]), _ranges(events["sent"]), defaultdict(list)
    for sender, receiver, *rest in events["handled"]:
        streams[sender, receiver].append(rest)
    for sender, receiver in {*streams, *sent}:
        name, seen, highest, latest = f"{sender} to {receiver}", {}, -1, {}
        allowed = offered[sender, receiver.partition("/")[0]]  # a forked child gets its parent's messages
        for number, id, pid, at in streams[sender, receiver]:
            if number not in allowed:
                yield f"{name}: {number} was never sent"
            if number in seen:
                counts["repeats after a kill"] += 1
                first_id, first_pid, first_at = seen[number]
                late = receiver == "server" and latest[first_pid][1] - first_at > SLICE
                if first_pid not in killed or first_id != id or late:
                    yield f"{name}: {number} was repeated"
            if (number < highest and number not in seen) or number < latest.get(pid, [-1])[0]:
                yield f"{name}: {number} is out of order"
            seen[number], highest, latest[pid] = (id, pid, at), max(highest, number), (number, at)
        counts["handled"] += len(seen)
        if lost := sent[sender, receiver].keys() - seen.keys():
            yield f"{name}: {len(lost)} were lost, from {min(lost)}"


def _settling(events, killed, counts):
    unsettled = _ranges(events["sent"])
    mute = {user for user, _, _ in events["has no replies"]}
    for sender, receiver, number, outcome, _, _ in events["settled"]:
        counts["settled"] += 1
        expected = "RemoteError" if number % 97 == 0 else -number
        if receiver in mute or (sender.replace("/", ".").partition(".")[0] in mute and number % 97):
            expected = None
        if unsettled[sender, receiver].pop(number, None) is None or outcome != expected:
            yield f"{sender} to {receiver}: {number} was settled twice, or with {outcome!r}"
    for (sender, receiver), left in unsettled.items():
        if numbers := [number for number, pid in left.items() if pid not in killed]:
            yield f"{sender} to {receiver}: {len(numbers)} were never settled, from {numbers[0]}"


def _growth(samples):
    """The least that a process held in its last quarter, against the most in its first."""
    by_process = defaultdict(list)
    for pid, sizes, _, _ in samples:
        by_process[pid].append(sizes)
    for pid, series in by_process.items():
        quarter = len(series) // 4
        for name, slack in SLACK.items() if quarter >= 5 else ():
            early, late = max(s[name] for s in series[:quarter]), min(s[name] for s in series[-quarter:])
            if late > early + slack:
                yield f"process {pid}: {name} grew from {early} to {late}"
