"""Holds a soak's log against docs/guarantees.rst and rare-cases.rst. It imports nothing of simpleio.

A line is a kind, its fields, a process id and a time. A repeat or a loss passes only if the log shows a
fault for which those pages allow it.
"""

import json
import math
from collections import Counter, defaultdict, namedtuple

SLICE = 4  # seconds of handling that a killed worker may repeat: one, a slow handler, and a loaded machine
RECHECK = 2  # seconds for which a held poll may outlive its login: one, and a loaded machine
MOST_RUNS = 4  # of a message that kills its process
SLACK = {"threads": 8, "descriptors": 60, "memory": 25e6}

Run = namedtuple("Run", "number id pid at")


def check(lines):
    """Gives the broken promises, and counts."""
    log, counts = _Log(lines), Counter()
    counts["Retry"] = len(log.events["put off"])
    broken = [
        *_handling(log, counts),
        *_losses(log, counts),
        *_settling(log, counts),
        *_logins(log),
        *_growth(log.events["sample"]),
    ]
    return broken, counts


def _user(name):
    return name.replace("/", ".").partition(".")[0]


def _ranges(events):
    """For each sender and receiver, each number's remaining fields."""
    found = defaultdict(dict)
    for sender, receiver, start, stop, *rest in events:
        found[sender, receiver].update(dict.fromkeys(range(start, stop), rest))
    return found


class _Log:
    def __init__(self, lines):
        self.events = events = defaultdict(list)
        self.runs, self.outcomes = defaultdict(list), defaultdict(list)
        for line in lines:
            kind, *fields = json.loads(line)
            if kind == "handled":
                self.runs[fields[0], fields[1]].append(Run(*fields[2:]))
            elif kind == "settled":
                self.outcomes[fields[0], fields[1]].append((fields[2], fields[3], fields[5]))
            else:
                events[kind].append(fields)
        self.offered, self.sent = _ranges(events["offered"]), _ranges(events["sent"])
        self.posted, self.ttls = _ranges(events["posted"]), _ranges(events["has a ttl"])
        self.killed, self.stopped, self.mute, self.missed = (
            {fields[0] for fields in events[kind]}
            for kind in ("killed", "stopped", "has no replies", "missed")
        )
        self.fatal, self.put_off = (
            {tuple(fields[:3]) for fields in events[kind]} for kind in ("fatal", "put off")
        )
        self.first_run = defaultdict(dict)  # when, on any of the user's clients
        for (sender, receiver), runs in self.runs.items():
            first = self.first_run[sender, _user(receiver)]
            for run in runs:
                first[run.number] = min(run.at, first.get(run.number, math.inf))

    def first_run_after(self, stream, pid, moment):
        return next((run for run in self.runs[stream] if run.pid == pid and run.at > moment), None)


def _excuse(log, stream, before, run, previous, last, settled_at):
    """Why ``run`` may repeat ``before``. ``previous`` is the run before it in its own process, and ``last``
    the latest run in the process of ``before``."""
    on_server = stream[1] == "server"
    if before.id != run.id:
        return None
    for pid, start, _, end in log.events["paused"]:
        if pid == before.pid and start - SLICE < before.at < end + SLICE and run.at > start:
            if run.pid != pid:
                return "a pause"
            was_in_hand = before.at < start + 1 or before is log.first_run_after(stream, pid, start + 1)
            if was_in_hand and run.at > end:
                return "a pause"
        elif pid == run.pid and end < run.at < end + SLICE and (not previous or previous.at < end):
            return "a pause"  # it resumed the handler that it was in
    for copied, start, _, end in log.events["restored"]:
        remembered = not on_server and before.pid == run.pid
        if before.at < end + SLICE and run.at > start and settled_at > copied and not remembered:
            return "a restore"
    if before.pid != run.pid:
        if before.pid in log.killed and not (on_server and last.at - before.at > SLICE):
            return "a kill"
        if before.pid in log.stopped and last.number == run.number:
            return "a stop"
    return None


def _handling(log, counts):
    for stream, runs in log.runs.items():
        (sender, receiver), seen, highest, latest = stream, {}, -1, {}
        name, allowed = f"{sender} to {receiver}", log.offered[sender, _user(receiver)]
        settled = {number: at for number, _, at in log.outcomes[sender, _user(receiver)]}
        for run in runs:
            number, previous, excuse = run.number, latest.get(run.pid), None
            if number not in allowed:
                yield f"{name}: {number} was never sent"
            if before := seen.get(number):
                last = latest[before.pid]
                excuse = _excuse(log, stream, before, run, previous, last, settled.get(number, math.inf))
                counts[f"repeats after {excuse or 'nothing'}"] += 1
                if not excuse:
                    yield f"{name}: {number} was repeated"
            went_back = previous and number < previous.number and excuse not in ("a pause", "a restore")
            if (number < highest and not before) or went_back:
                yield f"{name}: {number} is out of order"
            seen[number] = latest[run.pid] = run
            highest = max(highest, number)
        counts["handled"] += len(seen)
    for sender, receiver, number in log.fatal:
        if (times := sum(run.number == number for run in log.runs[sender, receiver])) > MOST_RUNS:
            yield f"{sender} to {receiver}: {number} killed {times} processes"


def _losses(log, counts):
    for stream in {*log.sent, *log.posted}:
        (sender, user), accepted = stream, {**log.sent[stream], **log.posted[stream]}
        expired = {number for number, outcome, _ in log.outcomes[stream] if outcome == "Expired"}
        for receiver in [user, *(name for of, name, _, _ in log.events["also receives"] if of == user)]:
            lost = []
            for number in accepted.keys() - {run.number for run in log.runs.get((sender, receiver), ())}:
                offered_at, accepted_at = log.offered[stream][number][-1], accepted[number][-1]
                elsewhere = number in log.first_run[stream]
                confirmed = elsewhere or (receiver in log.mute and (sender, receiver, number) in log.put_off)
                if user != "server" and any(
                    accepted_at > copied and offered_at < end for copied, _, _, end in log.events["restored"]
                ):
                    counts["lost in a restore"] += 1
                elif number in expired or (
                    confirmed and number in log.ttls[stream] and receiver in log.missed
                ):
                    counts["lost to a ttl"] += 1
                elif not (elsewhere and sender == "server" and number % 97 == 0):  # a refusal withdraws it
                    lost.append(number)
            if lost:
                yield f"{sender} to {receiver}: {len(lost)} were lost, from {min(lost)}"


def _settling(log, counts):
    named = log.events["replies name their message"]
    for stream in {*log.sent, *log.outcomes}:
        (sender, receiver), left, ran = stream, dict(log.sent[stream]), log.first_run[stream]
        name, on_arrival, mute = f"{sender} to {receiver}", receiver in log.mute, _user(sender) in log.mute
        for number, outcome, at in log.outcomes[stream]:
            counts["settled"] += 1
            expected = f"{sender} {receiver} {number}" if named else -number
            if on_arrival or (mute and number % 97):
                expected = None
            elif number % 97 == 0 or (sender, receiver, number) in log.fatal:
                expected = "RemoteError"
            if outcome == "Expired" and number in log.ttls[stream]:
                ttl, _, since = log.ttls[stream][number]
                expected = "Expired" if at > since + ttl - 0.01 else expected
            if left.pop(number, None) is None or outcome != expected:
                yield f"{name}: {number} was settled twice, or with {outcome!r}"
            elif outcome != "Expired" and not on_arrival and ran.get(number, math.inf) > at + 0.01:
                yield f"{name}: {number} was answered, and had not run"
        if numbers := [number for number, (pid, _) in left.items() if pid not in log.killed]:
            yield f"{name}: {len(numbers)} were never settled, from {numbers[0]}"


def _logins(log):
    for user, start, _, end in log.events["revoked"]:
        for stream, ran in log.first_run.items():
            if user in map(_user, stream):
                offered, since = log.offered[stream], start + RECHECK * (stream[1] == user)
                if any(at < end and n in offered and offered[n][-1] > since for n, at in ran.items()):
                    yield f"{stream[0]} to {stream[1]}: a message passed while the login was revoked"


def _growth(samples):
    """The least that a process held in its last quarter, against the most in its first.

    A backlog counts as growth too. So a machine that cannot keep up with the messages needs more seconds.
    """
    by_process = defaultdict(list)
    for pid, sizes, _, _ in samples:
        by_process[pid].append(sizes)
    for pid, series in by_process.items():
        quarter = len(series) // 4
        for name, slack in SLACK.items() if quarter >= 5 else ():
            early, late = max(s[name] for s in series[:quarter]), min(s[name] for s in series[-quarter:])
            if late > early + slack:
                yield f"process {pid}: {name} grew from {early} to {late}"
