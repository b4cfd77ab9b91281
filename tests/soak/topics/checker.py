"""Holds the log of a soak's topics against docs/topics.rst. It imports nothing of simpleio.

A line is a kind, its fields, a process id and a time. A message is its number, which rises through restores
and drops. A reader's *stretch* is what it gets from a start until the next ``missed``.
"""

import json
import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict

KEEP = {"long": 10_000, "short": 20}  # by topic
HISTORY = 5  # that every reader asks for


def check(lines):
    """Gives the broken promises, and counts."""
    faults, topics, readers = defaultdict(list), {}, defaultdict(list)
    for kind, *fields in map(json.loads, lines):
        if kind in ("killed", "restored", "undone"):
            faults[kind].append(fields)
        elif kind in ("subscribed", "got", "missed", "refused"):
            name, reader, *rest, pid, at = fields
            readers[name, reader, pid].append((kind, *rest, at))
        elif kind in ("publishing", "published", "dropping", "holds"):
            name, *rest, _, at = fields
            getattr(topics.setdefault(name, _Topic(KEEP[name], faults)), kind)(*rest, at)
    broken, counts, killed = [], Counter(), {pid for pid, *_ in faults["killed"]}
    for (name, who, pid), events in readers.items():
        reader = _Reader(topics.get(name) or _Topic(KEEP[name], faults), counts)
        findings = [each for kind, *fields in events for each in getattr(reader, kind)(*fields)]
        findings += [] if pid in killed else reader.ended()
        broken += [f"topic {name} to {who}: {each}" for each in findings]
        counts[f"topic messages to {who.partition(' ')[0]}"] += sum(each[0] == "got" for each in events)
    return broken, counts


class _Topic:
    """What its publisher did. ``offered`` has the time for each number, and ``keys`` the key or None."""

    def __init__(self, keep, faults):
        self.keep, self.faults = keep, faults
        self.offered, self.keys, self.confirmed = [], [], {}
        self.of_key = defaultdict(list)
        self.drops = []  # when each began, and the first number after it
        self.final_keys = None

    def publishing(self, numbers, key, at):
        self.offered += [at] * len(numbers)
        self.keys += [key] * len(numbers)
        self.of_key[key] += numbers

    def published(self, numbers, at):
        self.confirmed.update(dict.fromkeys(numbers, at))

    def dropping(self, at):
        self.drops.append((at, len(self.offered)))

    def holds(self, keys, _):
        self.final_keys = keys

    def later(self, key, number, by):
        """How many with this key, or with none, were offered after that number and by that time."""
        numbers = self.of_key[key]
        return bisect_left(numbers, bisect_right(self.offered, by)) - bisect_right(numbers, number)

    def may_be_undone(self, number):
        offered, confirmed = self.offered[number], self.confirmed.get(number, math.inf)
        return any(confirmed > copied and offered < end for copied, _, _, end in self.faults["restored"])

    def is_undone(self, number):
        offered, confirmed = self.offered[number], self.confirmed.get(number, math.inf)
        return any(offered > start and confirmed < end for start, end, _, _ in self.faults["undone"])


class _Reader:
    """A method for each kind of line, which gives the findings."""

    def __init__(self, topic, counts):
        self.topic, self.counts = topic, counts
        self.stretch, self.highest = [-1], -1
        self.has_had_plain = False  # in this stretch

    def subscribed(self, _):
        return []

    def refused(self, status, _):
        return [f"an EventSource would have stopped at the status {status}"]

    def got(self, number, at):
        topic, last = self.topic, self.stretch[-1]
        if number not in range(len(topic.offered)):
            return [f"{number} was never published"]
        if number <= last:
            return [f"{number} was repeated, or is out of order"]
        dropped = [first for began, first in topic.drops if began < at] if last < 0 else []
        skipped = [each for each in range(max([last + 1, *dropped]), number) if not self._may_skip(each, at)]
        self.stretch.append(number)
        self.highest = max(self.highest, number)
        self.has_had_plain |= topic.keys[number] is None
        return [f"{skipped[0]} was skipped with no `missed`"] if skipped else []

    def _may_skip(self, number, at):
        topic, key = self.topic, self.topic.keys[number]
        if number not in topic.confirmed or topic.may_be_undone(number):
            return True
        if key is None:
            return not self.has_had_plain and topic.later(None, number, at) >= HISTORY
        return topic.later(key, number, at) > 0

    def missed(self, at):
        cause = self._cause(at)
        self.counts[f"missed after {cause or 'nothing'}"] += 1
        last, self.stretch, self.has_had_plain = self.stretch[-1], [-1], False
        return [] if cause else [f"the `missed` after {last} has no cause"]

    def _cause(self, at):
        """A restore or a drop is no cause for a reader that has had a message from after it."""
        topic = self.topic
        newest = topic.offered[self.highest] if self.highest >= 0 else -math.inf
        if any(start < at and newest < end for _, start, _, end in topic.faults["restored"]):
            return "a restore"
        if any(began < at and self.highest < first for began, first in topic.drops):
            return "a drop"
        return "trimming" if topic.later(None, self.stretch[-1], at) > topic.keep else None

    def ended(self):
        topic, numbers = self.topic, self.stretch[1:]
        if topic.final_keys is None or self.stretch[-1] != len(topic.offered) - 1:
            return [f"all after {self.stretch[-1]} was lost"]
        findings = [f"a restore undid {n}, and no `missed` came" for n in numbers if topic.is_undone(n)][:1]
        held = {topic.keys[number]: number for number in numbers}
        for key in topic.of_key.keys() - {None}:
            has, should = held.get(key), topic.final_keys.get(key)
            was_passed_over = (has is None or has < (should or 0)) and topic.may_be_undone(
                topic.of_key[key][-1]
            )
            if has != should and not was_passed_over:
                findings.append(f"the key {key} ended as {has}, and not {should}")
        return findings
