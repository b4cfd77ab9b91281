"""The promise of job queues, under seeded schedules: one outcome, oldest first, and a cause for each rerun.

The queue, its requests, waiters and waits for results are the real ones, in two processes that share a store,
and so is the worker's core. The model is their drivers, threads, network and clock. Its `Judge` reads the
jobs after each transaction, and knows nothing of the queue's record of its workers.
"""

import copy
import itertools
import math
import random
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

import msgspec
import pytest
from msgspec import Raw
from support import on_shared_stores

from simpleio.client.jobs.protocol import WorkerProtocol, WorkLane
from simpleio.client.link import retry
from simpleio.client.link.backoff import Backoff
from simpleio.client.timings import Timings
from simpleio.errors import TransportError
from simpleio.protocol.jobs import Report, WorkRequest, WorkResponse
from simpleio.server import kinds, steps, stores
from simpleio.server.http.waiters import Waiters
from simpleio.server.jobs import inspection, results, workers
from simpleio.server.jobs.queue import PREFIX, JobQueue, id_of, key_of
from simpleio.server.log.records import STATUSES, Sent
from simpleio.server.log.transaction import CANCELS, RESULTS
from simpleio.server.rules import Rules
from simpleio.server.stores.memory import Data, MemoryStore

RULES, KEY, DAY = Rules(max_attempts=1), key_of("q"), 86_400
SILENCE, GRACE = RULES.offline_after, RULES.offline_after / 2
FAULTS = ("absent workers", "restores")  # besides those that must start nothing twice
LIVE = ("waiting", "running")


class Judge:
    """``may_start`` has one for each job's submit, and one for each cause of a rerun."""

    def __init__(self, world):
        self.world, self.seen, self.jobs = world, world.seen, {}
        self.may_start, self.runs = Counter(), []
        self.terms, self.cancelled, self.never = {}, set(), set()
        self.heard, self.left, self.witnesses = defaultdict(dict), {}, []

    def submitted(self, id, ttl, delay):
        if id not in self.jobs:
            self.terms[id] = SimpleNamespace(ttl=ttl, due=self.world.now + delay, deaths=0)
            self.may_start[id] += 1

    def started(self, worker, job):
        self.may_start[job.id] -= 1
        assert self.may_start[job.id] >= 0, "a second run with no cause"
        assert job.id not in self.never, "cancel() said that it would never start"
        self.runs.append((job.id, job.attempt, worker))
        self.seen["second runs" if job.attempt > 1 else "first runs"] += 1
        return len(self.runs) - 1

    def hears(self, request):
        heard = self.heard[request.worker]
        if request.number > max(heard, default=0) and request.worker not in self.left:
            heard[request.number] = self.world.now
            if request.bye:
                self.left[request.worker] = self.world.now

    def reads(self, jobs, by):
        """``by`` is the request whose transaction this was, or the operator's action."""
        now = self.world.now
        if isinstance(by, WorkRequest):
            self.witnesses.append((now, by.worker))
        assert by == "drop" or self.jobs.keys() <= jobs.keys(), "a job has vanished"
        before, self.jobs = self.jobs, jobs
        changed = [(id, before[id], new) for id, new in jobs.items() if before.get(id, new) != new]
        for id, old, new in changed:
            if old.state == "running":
                self._leaves_its_worker(id, old, new, by)
            elif old.state != "waiting":
                assert (by, old.state) == ("retry", "failed"), "a second outcome"
                self.terms[id].due, self.terms[id].deaths = now, 0
                self.cancelled.discard(id)
                self.may_start[id] += 1
        for id, old, new in changed:
            terms = self.terms[id]
            if new.state == "running":
                assert terms.due <= now < terms.due + terms.ttl, "it was not due"
                assert id not in self.cancelled, "it was claimed after its cancel"
                assert new.worker == by.worker
                assert all(jobs[each].seq > new.seq for each in self.due(0)), "not the oldest first"
            assert new.state != "expired" or now >= terms.due + terms.ttl - 1e-3, "it expired early"
            assert new.state != "cancelled" or id in self.cancelled
            assert new.state not in ("done", "failed") or old.state == "running"
            self.seen[new.state] += 1

    def _leaves_its_worker(self, id, old, new, by):
        terms, now = self.terms[id], self.world.now
        terms.due = now
        if not isinstance(by, WorkRequest) or by.worker != old.worker:
            self._lapses(id, old, new)
        elif new.state in ("done", "failed"):
            assert self.runs[int(new.outcome)] == (id, old.attempt, old.worker), "another run's outcome"
        else:
            claims = self.world.claims[id, old.attempt, old.worker]
            delays = [report.retry for report in by.finished if report.claim in claims]
            terms.due += sum(delays)
            has_run = (id, old.attempt, old.worker) in self.runs
            assert delays or not has_run or self.seen["restores"], "a job that had started was given back"

    def _lapses(self, id, old, new):
        now, terms = self.world.now, self.terms[id]
        assert self.world.faults, "a claim has lapsed, though its worker never went"
        if old.worker in self.left:
            assert now >= self.left[old.worker] + GRACE, "it lapsed too soon after a goodbye"
        else:
            last = max(self.heard[old.worker].values())
            marks = [at for at, who in self.witnesses if who != old.worker and at >= last + SILENCE]
            assert now >= marks[0] + GRACE, "it lapsed too soon"
            terms.deaths += 1
        is_given_up = terms.deaths > RULES.max_attempts and id not in self.cancelled
        assert (new.state == "failed") == is_given_up, "deaths were miscounted"
        self.may_start[id] += not is_given_up
        self.seen["lapses"] += 1

    def due(self, since):
        waiting = [(id, self.terms[id]) for id, job in self.jobs.items() if job.state == "waiting"]
        return [id for id, terms in waiting if terms.due + since <= self.world.now < terms.due + terms.ttl]

    def backup(self):
        return copy.deepcopy((self.jobs, self.terms, self.cancelled, self.never, self.heard, self.left))

    def restore(self, backup):
        self.jobs, self.terms, self.cancelled, self.never, self.heard, self.left = copy.deepcopy(backup)
        self.may_start.update(id for id, job in self.jobs.items() if job.state in LIVE)
        self.seen["restores"] += 1


class Shared:
    """A store's transaction at the model's time, whose announcements the model delivers."""

    shared = True

    def __init__(self, transaction, now):
        transaction.now, self._transaction, self.announcements = now, transaction, []

    def __getattr__(self, name):
        return getattr(self._transaction, name)

    def announce(self, origin, news):
        self.announcements.append((origin, news))


class Process:
    """It is also the transactor, store and alarm of its waits for results."""

    def __init__(self, world, origin):
        self.world, self.origin, self.store, self.waiters = world, origin, self, Waiters()
        self.news, self.due, self.results = deque(), math.inf, results.Results(self, self._alarm)

    def _alarm(self, name, ring):
        self._ring = ring
        return self

    def set(self, moment):
        self.due = min(self.due, moment)

    def listen(self):
        pass

    def transact(self, key, action, by=None):
        result, told = self.world.update(self.origin, action)
        for origin, news in told:
            self.world.processes[origin].news.append(news)
        self.world.show_the_judge(by)
        return result

    def step(self):
        if self.world.is_away:
            return False
        if self.news:
            if (news := self.news.popleft()) in (None, RESULTS):
                self.results.note_news(KEY)
            if news is None:
                self.waiters.wake_all()
            elif news != RESULTS:
                self.waiters.wake(workers.own_key(news) if news.startswith(CANCELS) else KEY)
        elif self.due <= self.world.now:
            self.due = math.inf
            self.set(self._ring())
        elif self.world.tidy_at <= self.world.now:
            self.transact(KEY, kinds.tidy)
        else:
            return False
        return True

    def wakes_at(self):
        return math.inf if self.world.is_away else min(self.due, self.world.tidy_at)


def is_still_valid():
    yield from ()
    return True


class Request:
    """A driver, and its waiter. Like a WSGI server, it never notices that its worker has gone."""

    def __init__(self, world, data, wait):
        self.world, self.process = world, world.a_process()
        self.body, hold = msgspec.json.decode(data, type=WorkRequest), min(wait, RULES.longest_hold)
        self._steps = workers.answer(self.body, "ann", lambda *_: True, RULES, hold, is_still_valid)
        self._step, self._began, self._name, self._is_heard = next(self._steps), world.now, None, False
        self.is_woken = self.is_released = self.is_over = False
        self.answer = None

    def wake(self):
        self.is_woken = True

    def release(self):
        self.is_released = True

    def wakes_at(self):
        is_held = isinstance(self._step, steps.WaitForNews) and not self.is_over
        return self._began + self._step.until if is_held else math.inf

    def step(self):
        if self.is_over:
            return False
        match self._step:
            case steps.Ask(hook, arguments):
                result = hook(*arguments)
            case steps.AskAgain(hook):
                result = hook(None)
            case steps.Listen(name, keys, seconds, line=line):
                limit = 1000 * bool(seconds)
                self._name, result = name, self.process.waiters.enter(name, keys, self, limit, line)
            case steps.Transact(key, action):
                if not self._is_heard:
                    self.world.judge.hears(self.body)
                self._is_heard, result = True, self.process.transact(key, action, self.body)
            case _ if self.is_released:
                result = steps.Woke.RELEASED
            case _ if self.world.now >= self.wakes_at():
                result = steps.Woke.TIMEOUT
            case _ if self.is_woken:
                result, self.is_woken = steps.Woke.NEWS, False
            case _:
                return False
        try:
            self._step = self._steps.send(result)
        except StopIteration as end:
            self.end(msgspec.json.decode(end.value, type=WorkResponse))
            assert len(self.answer.jobs) <= self.body.free, "more jobs than free slots"
        return True

    def end(self, answer):
        """With no ``answer``, the worker hears nothing more."""
        self.is_over, self.answer = True, answer
        self._steps.close()
        self.process.waiters.leave(self._name, self)


class Worker:
    """The lanes and the handlers around a core. A handler's result or error is the number of its run."""

    def __init__(self, world, name):
        self.world, self.name, self.slots = world, name, world.random.choice([1, 2, 3])
        state = retry.RetryState(Backoff(), 3)
        self.core = WorkerProtocol("q", name, name, self.slots, state, 35, 10, Timings())
        self.calls, self.running, self.latest = {}, {}, None
        self.stopped_until = self.cut_off_until = 0

    def wakes_at(self):
        if self.stopped_until > self.world.now:
            return self.stopped_until
        timeouts = [call.started + call.timeout for call in self.calls]
        lanes = [self.core.ready_at(lane) for lane in WorkLane if lane not in self.core.flying]
        return min([*timeouts, *lanes, self.core.abort_at()])

    def step(self):
        core, now = self.core, self.world.now
        if self.stopped_until > now:
            return False
        core.advance(now)
        if core.is_closing and not core.delays_close(now):
            self.world.workers.remove(self)
        elif core.ready:
            self._start(core.ready.popleft())
        elif ended := [call for call, request in self.calls.items() if request and request.answer]:
            answer = self.calls.pop(call := self.world.random.choice(ended)).answer
            if isinstance(answer, WorkResponse):
                core.succeeded(call, answer, now)
            else:
                core.failed(call, answer, now)
        elif late := [call for call in self.calls if call.started + call.timeout <= now]:
            del self.calls[late[0]]
            core.timed_out(late[0], TransportError("silence"), now)
        elif due := [lane for lane in WorkLane if lane not in core.flying and core.ready_at(lane) <= now]:
            self._send(core.begin(due[0], now))
        elif core.abort_at() <= now:
            del self.calls[core.flying[WorkLane.POLL]]
            core.abort(core.flying[WorkLane.POLL], now)
        else:
            return False
        return True

    def _send(self, call):
        world, sent = self.world, (msgspec.json.encode(call.request), call.wait)
        self.latest = call
        if self.cut_off_until > world.now or world.is_away == "silent":
            self.calls[call] = None
        elif world.is_away:
            self.calls[call] = SimpleNamespace(answer=TransportError("refused"))
        else:
            world.sent.append(sent)
            self.calls[call] = world.send(*sent)

    def _start(self, claim):
        job = claim.job
        self.running[claim] = self.world.judge.started(self.name, job)
        self.world.claims[job.id, job.attempt, self.name].append(job.claim)
        assert len(self.running) <= self.slots, "more jobs than slots"

    def finish(self, claim, how):
        number = str(self.running.pop(claim))
        reports = {"result": {"result": Raw(number)}, "error": {"error": number}}
        is_stopped_by_closing = self.core.is_closing and not self.core.holds(claim)
        self.world.judge.may_start[claim.job.id] += how not in reports or is_stopped_by_closing
        self.core.finish(claim, Report(claim.job.claim, **reports.get(how, {"retry": how})), self.world.now)

    def check_at_rest(self):
        """While its latest request is held, it has been told all that there is."""
        judge, request = self.world.judge, self.calls.get(self.latest)
        if isinstance(request, Request) and not request.is_over:
            assert not (request.body.free and judge.due(0.01)), "a job waits while a worker is idle"
            for claim in self.running:
                job = judge.jobs.get(claim.job.id)
                is_wanted = job and job.state == "running" and claim.job.id not in judge.cancelled
                assert is_wanted or claim.cancelled, "its handler has not been told to stop"
            self.world.seen["at rest"] += 1


class World:
    def __init__(self, seed, faults, monkeypatch, store=None):
        self.random, self.faults, self.now, self.data = random.Random(seed), faults, 4e9, Data()
        monkeypatch.setattr(results, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(retry, "chance", self.random.random)
        self.store, self.seen, self.numbers = store or MemoryStore(self.data), Counter(), itertools.count()
        self.judge, self.claims, self.tidy_at, self.is_away = Judge(self), defaultdict(list), math.inf, None
        self.processes = {origin: Process(self, origin) for origin in "pq"}
        self.requests, self.workers, self.sent, self.waits = [], [], deque(maxlen=12), {}
        self.back_up()

    def a_process(self):
        return self.processes[self.random.choice("pq")]

    def update(self, origin, action):
        def run(transaction):
            queue = kinds.open_log(shared := Shared(transaction, self.now), RULES, origin)
            return action(queue), shared.announcements + [
                (origin, news) for news in sorted(queue.effects.news)
            ]

        return self.store.update(KEY, run)

    def show_the_judge(self, by):
        (entries, self.tidy_at), _ = self.update("", lambda q: (list(q.walk(STATUSES, 0, 1000)), q.state.due))
        jobs = {
            id_of(entry): SimpleNamespace(
                seq=entry.seq,
                outcome=entry.error or entry.data,
                state=status.state,
                attempt=status.attempt,
                worker=status.worker,
            )
            for entry in entries
            for status in [inspection.job_status(entry)]
        }
        self.judge.reads(jobs, by)

    def send(self, data, wait):
        self.requests.append(Request(self, data, wait))
        return self.requests[-1]

    # What submitters, operators and handlers do

    def submit(self):
        choice, judge = self.random.choice, self.judge
        id = choice([*list(judge.jobs)[-1:], *[f"j{next(self.numbers)}"] * 8])
        ttl, delay = choice([3, 30, 3000, 3000]), choice([0, 0, 0, 2, 50])
        judge.submitted(id, ttl, delay)
        assert self.a_process().transact(KEY, Sent("t", "p", [b"1"], None, ttl, key=id, delay=delay).offer_to)
        if self.random.random() < 0.3:
            self.waits[self.a_process().results.watch(KEY, id, choice([True, False]))] = id

    def operate(self, name, states, action):
        if ids := [id for id, job in self.judge.jobs.items() if job.state in states]:
            id = self.random.choice(ids)
            if name == "cancel":
                self.judge.cancelled.add(id)
            return self.a_process().transact(KEY, lambda queue: action(queue, queue.jobs([id])), name) and id

    def cancel(self):
        states = self.random.choice([LIVE, ["running"]])
        id = self.operate("cancel", states, lambda queue, entries: queue.cancel(*entries))
        if id and not self.seen["restores"]:
            assert all(run[0] != id for run in self.judge.runs), "cancel() said that it had not started"
            self.judge.never.add(id)

    def retry(self):
        self.operate("retry", ["failed"], JobQueue.retry)

    def drop(self):
        self.operate("drop", [*LIVE, "done"], lambda queue, entries: queue.abandon(entries, "dropped"))

    def handle(self):
        awake = [worker for worker in self.workers if worker.stopped_until <= self.now]
        if running := [(worker, claim) for worker in awake for claim in worker.running]:
            worker, claim = self.random.choice(running)
            if (how := self.random.choice(["result"] * 4 + ["error", "progress", 0, 5])) == "progress":
                worker.core.progress(claim, Raw(b"1"))
            else:
                worker.finish(claim, how)

    # Faults

    def cut(self):
        """Before or after the server has heard, and it may not notice."""
        if calls := [(worker, call) for worker in self.workers for call in worker.calls]:
            worker, call = self.random.choice(calls)
            if isinstance(request := worker.calls[call], Request) and self.random.random() < 0.5:
                request.end(None)
            worker.calls[call] = SimpleNamespace(answer=TransportError("cut"))

    def copy_late(self):
        if self.sent:
            self.send(*self.random.choice(self.sent))

    def go_away(self):
        """The hub or its store. It is then back for long enough that each worker can say so."""
        self.pass_time(GRACE)
        self.work()
        self.is_away = self.random.choice(["refusing", "silent"])
        for request in self.requests:
            request.end(TransportError("reset") if self.is_away == "refusing" else None)
        self.pass_time(self.random.choice([1, 45, 70, 200]))
        self.is_away = None
        self.pass_time(GRACE)

    def join(self):
        if len(self.workers) < 4:
            self.workers.append(Worker(self, f"w{next(self.numbers)}"))

    def lose_a_worker(self):
        self.join()
        worker, seconds = self.random.choice(self.workers), self.random.choice([5, 45, 65, 150])
        match self.random.choice(["killed", "stopped", "cut off", "closed"]):
            case "killed":
                self.workers.remove(worker)
            case "stopped":
                worker.stopped_until = self.now + seconds
            case "cut off":
                worker.cut_off_until, worker.calls = self.now + seconds, dict.fromkeys(worker.calls)
            case "closed":
                worker.core.close(self.now + 5, self.now)

    def back_up(self):
        self._backup = copy.deepcopy(self.data.records), self.judge.backup()

    def restore(self):
        self.data.records.clear()
        self.data.records.update(copy.deepcopy(self._backup[0]))
        self.judge.restore(self._backup[1])
        self.show_the_judge(None)
        for process in self.processes.values():
            process.news.append(None)

    # Time

    def actors(self):
        self.requests = [request for request in self.requests if not request.is_over]
        return [*self.processes.values(), *self.requests, *self.workers]

    def work(self):
        for _ in range(self.random.choice([1, 5, 30])):
            self.random.choice(self.actors()).step()

    def settle(self):
        """No time passes, so a wake-up that is lost leaves something undone."""
        for _ in range(1000):
            if not sum(each.step() for each in self.actors()):
                break
        else:
            raise AssertionError("it never comes to rest")
        if not self.is_away:
            for worker in self.workers:
                if worker.stopped_until <= self.now:
                    worker.check_at_rest()
            self.waits = {outcome: id for outcome, id in self.waits.items() if not outcome.done()}
            live = {id for id, job in self.judge.jobs.items() if job.state in LIVE}
            is_resting = any(process.due < self.now + 0.01 for process in self.processes.values())
            assert is_resting or live.issuperset(self.waits.values()), "a wait goes on"

    def pass_time(self, seconds=None):
        end = self.now + (seconds or self.random.choice([0.01, 0.3, 0.3, 2.5, 12, 35]))
        for _ in range(5000):
            self.settle()
            self.now = max(self.now + 1e-4, min(end, *(each.wakes_at() for each in self.actors())))
            if self.now >= end:
                return
        raise AssertionError("something is always about to happen")

    def run(self):
        weights = {self.submit: 14, self.handle: 18, self.cancel: 4, self.retry: 2, self.drop: 1}
        weights |= {self.work: 35, self.pass_time: 8, self.settle: 3, self.join: 2}
        weights |= {self.cut: 8, self.copy_late: 6, self.go_away: 0.7}
        if "absent workers" in self.faults:
            weights[self.lose_a_worker] = 4
        if "restores" in self.faults:
            weights |= {self.back_up: 2, self.restore: 1.5}
        self.join(), self.join()
        for event in self.random.choices(list(weights), list(weights.values()), k=200):
            event()
        self.drain()
        return self.seen

    def drain(self):
        for _ in range(200):
            self.join()
            for worker in self.workers:
                for claim in list(worker.running):
                    worker.finish(claim, "result")
            self.pass_time(5)
            if not any(job.state in LIVE for job in self.judge.jobs.values()):
                break
        else:
            raise AssertionError("a job never ends")
        self.workers.clear()
        self.pass_time(4 * SILENCE)
        self.judge.jobs, self.now = {}, self.now + 7 * DAY
        self.settle()
        assert self.store.keys(PREFIX) == [], "the record stays"


def explore(seeds, faults, monkeypatch, store=None):
    seen = Counter()
    for seed in seeds:
        try:
            seen += World(seed, faults, monkeypatch, store).run()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    return seen


@pytest.mark.parametrize("faults", [(), *zip(FAULTS), FAULTS], ids=lambda faults: "+".join(faults) or "none")
@pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, 60), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_each_job_has_one_outcome_and_each_second_run_a_cause(seeds, faults, monkeypatch):
    seen = explore(seeds, faults, monkeypatch)
    assert all(seen[each] for each in ("second runs", "done", "failed", "cancelled", "expired", "at rest"))
    assert seen["first runs"] > 100 and (seen["lapses"] or "absent workers" not in faults)


@pytest.mark.slow
@on_shared_stores
def test_the_same_on_each_durable_store(store, stack, monkeypatch):
    listener = SimpleNamespace(origin="model", announced=lambda _: None, is_waiting=lambda: False)
    stack.callback((opened := stores.opener(store)(listener)).close)
    assert explore(range(2), ["absent workers"], monkeypatch, opened)["lapses"]
