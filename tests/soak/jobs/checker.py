"""Holds the log of a soak of jobs against docs/guarantees.rst. It imports nothing of simpleio.

A line is a kind, its fields, a process id and a time. A second run passes only if the log shows its cause.
The order of starts is left to the model test, since no log shows when a job was claimed.
"""

import json
import math
from collections import Counter, defaultdict, namedtuple
from itertools import pairwise

OFFLINE_AFTER_S = 2
SLOTS = 4  # of each worker
CLOCKS_S = 0.1  # by which a process's guess at the store's clock may be off
START_S = 1  # between an answer and the start of its job, on a loaded machine

Run = namedtuple("Run", "attempt at pid")


def check(lines, offline_after=OFFLINE_AFTER_S):
    """Gives the broken promises, and counts."""
    log, counts = _Log(lines, offline_after), Counter()
    broken = list(_slots(log))
    for id in log.of["offered"].keys() | log.of["began"].keys():
        if id in log.of["offered"]:
            broken += [f"job {id}: {each}" for each in _Job(log, id, counts).findings()]
        else:
            broken.append(f"job {id}: it was never submitted")
    return broken, counts


class _Log:
    def __init__(self, lines, offline_after):
        self.offline_after, self.grace = offline_after, offline_after / 2
        self.lines = list(map(json.loads, lines))
        self.events, self.answers = defaultdict(list), defaultdict(list)
        self.of = defaultdict(lambda: defaultdict(list))  # by kind, and then by the first field
        for kind, *fields in self.lines:
            self.events[kind].append(fields)
            self.of[kind][fields[0]].append(fields[1:])
        for sent, pid, at in self.events["answered"]:
            self.answers[pid].append((sent, at))

    def may_lapse(self, run, by):
        """Whether the claim of ``run`` may have lapsed by that time."""
        if any(at + self.grace - CLOCKS_S < by for _, at in self.of["stopped"][run.pid]):
            return True
        for (sent, _), (_, next_answer) in pairwise([*sorted(self.answers[run.pid]), (0, math.inf)]):
            marked = sent + self.offline_after
            for start, end, _, _ in self.events["hubs away"]:
                marked = end if start + CLOCKS_S < marked < end else marked
            if marked + self.grace - CLOCKS_S < min(next_answer, by) and next_answer > run.at - START_S:
                return True
        return False


class _Job:
    def __init__(self, log, id, counts):
        self.log, self.id, self.counts = log, id, counts
        [(self.delay, self.ttl, _, self.offered_at)] = self.lines("offered")
        self.runs = sorted(Run(attempt, at, pid) for attempt, pid, at in self.lines("began"))
        self.endings = {(attempt, pid): ending for attempt, ending, pid, _ in self.lines("over")}
        self.outcomes = self.lines("ended")
        latest = max([at for *_, at in self.outcomes + self.lines("retrying")], default=math.inf)
        self.restores = []
        for copied, _, _, end in log.events["restored"]:
            if self.restores or (self.offered_at < end and latest > copied):  # the first may have reopened it
                self.restores.append(copied)

    def lines(self, kind):
        return self.log.of[kind].get(self.id, [])

    def findings(self):
        if any(run.at < self.offered_at + self.delay - CLOCKS_S for run in self.runs):
            yield "it started before it was due"
        if not self.outcomes or not self.lines("kept"):
            yield "it never ended"
            return
        [kept] = self.lines("kept")
        self.counts[kept[0]] += 1
        yield from self._second_runs()
        for state, text, _, at in [*self.outcomes, kept]:
            if not self._explains(state, text, at):
                yield f"nothing explains the outcome {state} {text!r}"
                return
        if not self.restores:
            yield from self._one_outcome(kept)

    def _second_runs(self):
        attempts = Counter(run.attempt for run in self.runs)
        if max(attempts.values(), default=0) > 1 + len(self.restores):
            yield "one attempt ran twice"
            return
        for before, run in pairwise(self.runs):
            cause = self._put_back(before, run.at)
            if any(before.at < at < run.at for _, at in self.lines("retrying")):
                cause = "an operator's retry"
            if self.restores and (not cause or before.attempt == run.attempt):
                cause = "a restore"
            self.counts[f"second runs after {cause}"] += 1
            if not cause:
                yield f"attempt {run.attempt} has no cause"

    def _put_back(self, run, by):
        if self.endings.get((run.attempt, run.pid)) == "put off":
            return "Retry"
        return "a lapse" if self.log.may_lapse(run, by) else None

    def _explains(self, state, text, at):
        if state == "unknown":
            return any(self.lines("submitted")[0][-1] > copied for copied in self.restores)
        if _is_a_handlers(state, text):
            id, attempt, pid = text.split()
            return id == self.id and self.endings.get((int(attempt), int(pid))) == state
        was_put_back = not self.runs or self.restores or self._put_back(self.runs[-1], at)
        if state == "expired":
            is_late = at > self.offered_at + self.delay + self.ttl - CLOCKS_S
            return is_late and (was_put_back or self.lines("retrying"))
        return was_put_back and (state == "failed" or self.lines("cancelling"))

    def _one_outcome(self, kept):
        state, text, _, _ = kept
        retried_at = max([at for _, at in self.lines("retrying")], default=0)
        if any(each[:2] != kept[:2] for each in self.outcomes if each[-1] > retried_at):
            yield "it has two outcomes"
        elif _is_a_handlers(state, text) and int(text.split()[1]) != self.runs[-1].attempt:
            yield "the outcome of a run that had lost its claim was kept"
        if self.lines("will never start") and (self.runs or state != "cancelled"):
            yield "cancel() said that it would never start"


def _is_a_handlers(state, text):
    return state in ("done", "failed") and "outlived" not in text


def _slots(log):
    running, most = Counter(), Counter()
    for kind, *_, pid, _ in log.lines:
        running[pid] += (kind == "began") - (kind == "over")
        most[pid] = max(most[pid], running[pid])
    return [f"process {pid} ran {count} jobs at once" for pid, count in most.items() if count > SLOTS]
