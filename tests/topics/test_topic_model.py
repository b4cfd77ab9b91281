"""The promise of topics, under seeded schedules: a subscriber's view is the topic's, or it was told `missed`.

The topics, feeds, waiters and requests are the real ones, in two processes that share a store, and so is the
client's core. The model is their drivers, threads, network and clock, and it picks what takes the next step.
"""

import copy
import math
import random
import re
from collections import Counter, deque
from types import SimpleNamespace

import msgspec
import pytest

from simpleio.client.link.backoff import Backoff
from simpleio.client.link.retry import RetryState
from simpleio.client.timings import Timings
from simpleio.client.topics.protocol import Answer, Reader, TopicLane, TopicsProtocol
from simpleio.protocol.sse import SSEParser
from simpleio.protocol.topics import MISSED_EVENT, SubscribeRequest, SubscribeResponse, Wanted
from simpleio.server import kinds, steps
from simpleio.server.http.waiters import Waiters
from simpleio.server.log.records import Sent
from simpleio.server.rules import Rules
from simpleio.server.stores.memory import Data, MemoryStore
from simpleio.server.topics import feeds, subscribers, trail
from simpleio.server.topics.topic import Topic, key_of
from simpleio.server.transactor import CommitFollower, Transactor

RULES = Rules(max_message_size=1000, max_request_size=3000)  # so that a step of reading has a few messages
GATE = subscribers.Gate(lambda user, topic: True)
NAMES = ["left", "right"]
KEYS = {"a": math.inf, "b": math.inf, "c": math.inf, "typing": 3}  # each with its ttl
BRIEF, DAY = 2, 86_400
LOSSES = ("trimming", "expiry", "drop", "restore")


class Process(CommitFollower):
    """It is also the alarm of its feeds."""

    def __init__(self, world, origin):
        self.world, self.waiters, self.news, self.due = world, Waiters(), deque(), math.inf
        self.transactor = Transactor(MemoryStore(world.data, lambda: world.now), RULES, origin, self)
        self.feeds = feeds.Feeds(self.transactor, self.waiters, self._alarm)

    def _alarm(self, name, ring):
        self._ring = ring
        return self

    def set(self, moment):
        self.due = min(self.due, moment)

    def committed(self, key, effects):
        for process in self.world.processes if effects.news else ():
            process.news.append(key)

    def step(self):
        if self.news:
            self.feeds.note_news(key := self.news.popleft())
            if key is None:  # as a runtime does when it may have missed news
                self.waiters.wake_all()
        elif self.due <= self.world.now:
            self.due = math.inf
            self.set(self._ring())
        else:
            return False
        return True


class Request:
    """A driver, and its waiter. ``output`` is on its way, each part with how much had been published."""

    def __init__(self, world, kind, run, wanted):
        self.world, self.process, self.output = world, world.random.choice(world.processes), deque()
        subscriber = subscribers.SubscriberExchange(self.process.feeds, RULES, "ann", False, RULES.hold)
        if kind == "plain":
            self._steps = subscriber.answer_plainly(wanted[0], GATE, True)
        else:
            self._steps = subscriber.answer(SubscribeRequest(wanted, run), GATE, kind == "stream")
        self._step, self._began, self._name = next(self._steps), world.now, None
        self.is_woken = self.is_released = self.is_over = False

    def wake(self):
        self.is_woken = True

    def release(self):
        self.is_released = True

    def step(self):
        if self.is_over:
            return False
        match self._step:
            case steps.Ask(hook, arguments):
                result = hook(*arguments)
            case steps.Listen(name, keys):
                self._name, result = name, self.process.waiters.enter(name, keys, self, 1000)
            case steps.Transact(key, action):
                result = self.process.transactor.transact(key, action)
            case steps.Write(data):
                result = self.output.append((data, len(self.world.messages)))
            case _ if self.is_released:
                result = steps.Woke.RELEASED
            case steps.WaitForNews(until) if self.world.now >= self._began + until:
                result = steps.Woke.TIMEOUT
            case _ if self.is_woken:
                result, self.is_woken = steps.Woke.NEWS, False
            case _:
                return False
        try:
            self._step = self._steps.send(result)
        except StopIteration as end:
            self.output.extend([(end.value, len(self.world.messages))] if end.value else [])
            self.end()
        return True

    def end(self):
        self.is_over = True
        self._steps.close()
        self.process.waiters.leave(self._name, self)


class View:
    """What one subscription has been given since it last started. It checks each message as it comes."""

    def __init__(self, world, name):
        self.world, self.name, self.history = world, name, world.random.choice([0, 2, 100])
        self.position, self.got, self.owed_from = None, [], math.inf
        if world.random.random() < 0.3:  # a page, which was rendered with the keys
            self.position = str(world.transact(name, Topic.head))
            self.got, self.owed_from = sorted(world.keys(name).values()), len(world.messages)

    def miss(self, position):
        assert self.world.losses, "missed, though nothing is ever lost"
        self.world.seen["missed"] += 1
        self.position, self.got, self.owed_from = position, [], math.inf

    def miss_and_move(self, position, published):
        self.miss(position), self.move(position, published)

    def move(self, position, published):
        self.world.seen["in a start"] += position.count(".") > 2
        self.position, self.owed_from = position, min(self.owed_from, published)

    def take(self, number, position, published):
        self.move(position, published)
        self._check_up_to(self.world.messages[number].past)
        self.got.append(number)
        self.world.seen["messages"] += 1

    def _check_up_to(self, past):
        assert set(self.got) <= set(past), "a repeat, or a message from another history"
        messages, last = self.world.messages, max(self.got, default=-1)
        has_begun = any(messages[number].key is None for number in self.got)
        for number in past:
            if number > last and not messages[number].holds_key:
                is_in_history = has_begun and messages[number].ttl != BRIEF
                assert number < self.owed_from and not is_in_history, "a gap"

    def check_all(self):
        past = self.world.logs[self.name]
        self._check_up_to(past)
        assert self.world.keys(self.name, self.got) == self.world.keys(self.name), "other keys"


class Client:
    """It hands over one thing a step, so a cut can fall anywhere."""

    def __init__(self, world, kind, names):
        self.world, self.kind, self.views = world, kind, [View(world, name) for name in names]
        self.run, self.request, self.inbox, self.sent = str(world.random.random()), None, deque(), []
        self.restart()

    def step(self):
        if self.inbox:
            method, *arguments = self.inbox.popleft()
            method(*arguments)
        elif self.request and self.request.output:
            self.read(*self.request.output.popleft())
        elif self.request is None or self.request.is_over:
            self.sent.append(self.ask())
            self.request = self.send(self.sent[-1])
        else:
            return False
        return True

    def send(self, wanted):
        self.world.requests.append(Request(self.world, self.kind, self.run, wanted))
        return self.world.requests[-1]

    def cut(self):
        """The server may not notice."""
        if self.request and self.world.random.random() < 0.5:
            self.request.end()
        self.request = None

    def restart(self):
        """Only the views' positions are left."""
        self.request = None
        self.inbox.clear()


class EventSource(Client):
    def ask(self):
        return [Wanted(view.name, view.position, view.history) for view in self.views]

    def read(self, data, published):
        [view] = self.views
        for event in SSEParser().feed(data):
            if event.type == MISSED_EVENT:
                self.inbox.append((view.miss_and_move, event.last_event_id, published))
            else:
                self.inbox.append((view.take, int(event.type), event.last_event_id, published))
        self.inbox.append((view.move, re.findall(r"(?m)^id: (.+)", data.decode())[-1], published))


class OurClient(Client):
    """Around the Python client's core. It asks again at once, whatever delay the core would like."""

    def restart(self):
        super().restart()
        self._core, self._call = TopicsProtocol(self.run, RetryState(Backoff(), 1), 60, True, Timings()), None
        for view in self.views:
            self._core.add(Reader(view, view.name, view.position, view.history))

    def ask(self):
        if self._call:
            self._core.abort(self._call, self.world.now)
        self._call = self._core.begin(TopicLane.POLL, self.world.now)
        return self._call.request.subscribe

    def read(self, data, published):
        response = msgspec.json.decode(data.removeprefix(b"data: "), type=SubscribeResponse)
        report = self._core.streamed if data.startswith(b"data: ") else self._core.succeeded
        report(self._call, Answer(response, len(data)), self.world.now)
        while self._core.inbox:
            news = self._core.inbox[0]
            view = news.reader.owner
            self.inbox += [(view.miss, None)] * news.missed
            self.inbox += [(view.take, int(each.event), each.position, published) for each in news.messages]
            self.inbox.append((view.move, news.position, published))
            self._core.handed_over()


class World:
    def __init__(self, seed, losses, monkeypatch):
        self.random, self.losses, self.now, self.data = random.Random(seed), losses, 1.8e9, Data()
        for module in (feeds, subscribers):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(subscribers, "random", self.random)
        monkeypatch.setattr(trail, "BLOCK", 4)  # so that a few messages fill some
        self.messages, self.logs, self.seen = [], dict.fromkeys(NAMES, ()), Counter()
        self.processes = [Process(self, origin) for origin in "pq"]
        self.requests, self.clients = [], []
        self.back_up()

    def transact(self, name, action):
        return self.random.choice(self.processes).transactor.transact(key_of(name), action)

    def keys(self, name, numbers=None):
        """The number of each key's current message, after these messages or else all the topic's."""
        messages = self.messages
        latest = {
            messages[number].key: number for number in (self.logs[name] if numbers is None else numbers)
        }
        return {k: n for k, n in latest.items() if messages[n].holds_key and messages[n].expires > self.now}

    # What can happen

    def publish(self):
        """A message's number is its event, since one that ends a key has no body."""
        choice, name, number = self.random.choice, self.random.choice(NAMES), len(self.messages)
        key = choice([None, None, None, *KEYS])
        holds_key = key is not None and self.random.random() < 0.8
        ttl = KEYS[key] if holds_key else choice([1000 * DAY] * 4 + [BRIEF] * ("expiry" in self.losses))
        keep = choice([2, 6, 100]) if "trimming" in self.losses else 1000
        body = b"null" if key and not holds_key else b"1"
        self.now += 1e-5
        sent = Sent("token", "", [body], str(number), ttl, key=key or "", keep=keep)
        assert self.transact(name, sent.offer_to)
        facts = {"key": key, "holds_key": holds_key, "ttl": ttl, "expires": self.now + ttl}
        self.messages.append(SimpleNamespace(past=self.logs[name], **facts))
        self.logs[name] += (number,)

    def drop(self):
        name = self.random.choice(NAMES)
        self.transact(name, lambda topic: topic.drop_before(topic.state.next))
        self.logs[name] = ()

    def back_up(self):
        self._backup = copy.deepcopy((self.data.records, self.logs))

    def restore(self):
        records, logs = copy.deepcopy(self._backup)
        self.data.records.clear()
        self.data.records.update(records)
        self.logs = logs
        for process in self.processes:
            process.news.append(None)

    def pass_time(self):
        self.now += self.random.choice([0.01, 0.3, 1.1, 2.5, 26])

    def sweep(self):
        self.transact(self.random.choice(NAMES), kinds.tidy)

    def join(self):
        kind = self.random.choice(["poll", "stream", "plain"])
        client = EventSource(self, kind, NAMES[:1]) if kind == "plain" else OurClient(self, kind, NAMES)
        self.clients = [*self.clients[-3:], client]

    def restart(self):
        self.random.choice(self.clients).restart()

    def cut(self):
        self.random.choice(self.clients).cut()

    def copy_late(self):
        if (client := self.random.choice(self.clients)).sent:
            client.send(self.random.choice(client.sent))

    def work(self):
        self.requests = [request for request in self.requests if not request.is_over]
        for _ in range(self.random.choice([1, 5, 30])):
            self.random.choice([*self.processes, *self.requests, *self.clients]).step()

    def settle(self):
        """No time passes, so a wake-up that is lost leaves a view behind."""
        for _ in range(1000):
            self.requests = [request for request in self.requests if not request.is_over]
            if not sum(each.step() for each in (*self.processes, *self.requests, *self.clients)):
                break
        else:
            raise AssertionError("it never comes to rest")
        for client in self.clients:
            for view in client.views:
                view.check_all()

    def run(self):
        weights = {
            self.publish: 25,
            self.work: 40,
            self.cut: 5,
            self.restart: 6,
            self.copy_late: 3,
            self.join: 4,
        }
        weights |= {self.pass_time: 5, self.sweep: 3, self.settle: 2}
        if "drop" in self.losses:
            weights[self.drop] = 1
        if "restore" in self.losses:
            weights |= {self.back_up: 2, self.restore: 2}
        self.join()
        for event in self.random.choices(list(weights), list(weights.values()), k=200):
            event()
        self.settle()
        self.losses = ()
        for _ in range(3):  # longer than an unused record lasts
            self.now += 3 * DAY if all(self.logs.values()) else 3000
            self.sweep(), self.settle()
        return self.seen


def explore(seeds, losses, monkeypatch):
    seen = Counter()
    for seed in seeds:
        try:
            seen += World(seed, losses, monkeypatch).run()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    return seen


@pytest.mark.parametrize("losses", [(), *zip(LOSSES), LOSSES], ids=lambda losses: "+".join(losses) or "none")
@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 200), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_a_view_is_the_topics_or_it_was_told_missed(seeds, losses, monkeypatch):
    seen = explore(seeds, losses, monkeypatch)
    assert seen["messages"] > 500 and seen["in a start"] and bool(seen["missed"]) == bool(losses)
