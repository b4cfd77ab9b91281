"""Single rules of a job queue, on each real store, with a clock that the test sets."""

import time
import tracemalloc
from types import SimpleNamespace

import psycopg
import pytest
from msgspec import Raw
from sqlalchemy import create_engine
from sqlalchemy.orm import Session
from support import PATIENCE, eventually, on_every_store

import simpleio
from simpleio.protocol.jobs import Report, WorkRequest
from simpleio.server import kinds, steps, stores
from simpleio.server.jobs import inspection, workers
from simpleio.server.jobs.queue import PREFIX, key_of
from simpleio.server.jobs.results import Results
from simpleio.server.log.records import Sent
from simpleio.server.rules import Rules
from simpleio.server.transactor import Transactor

DAY = 86_400


class Queue:
    """It is also its store's listener."""

    origin = "test"

    def __init__(self, url, **rules):
        self.rules, self.now, self.number = Rules(**rules), time.time(), 0
        self.store = stores.opener(url)(self)

    def announced(self, announcement):
        pass

    def is_waiting(self):
        return False

    def transact(self, action):
        def at_our_time(transaction):
            transaction.now = self.now
            return action(kinds.open_log(transaction, self.rules, self.origin))

        return self.store.update(key_of("q"), at_our_time)

    def wait(self, seconds):
        self.now += seconds
        self.transact(lambda queue: queue.state.due <= self.now and kinds.tidy(queue))

    def submit(self, id, ttl=DAY, delay=0):
        assert self.transact(Sent("token", self.origin, [b"1"], None, ttl, key=id, delay=delay).offer_to)

    def request(self, run, **fields):
        self.number += 1
        return WorkRequest("q", run, run, self.number, **fields)

    def hear(self, request, hold=0):
        return self.transact(lambda queue: queue.hear(request, None, hold))

    def ask(self, run, **fields):
        return self.hear(self.request(run, **fields))

    def take(self, run):
        return self.ask(run, free=1).jobs[0].claim

    def cancel(self, id):
        return self.transact(lambda queue: queue.cancel(*queue.jobs([id])))

    def state(self, id):
        return self.transact(
            lambda queue: next((inspection.job_status(each).state for each in queue.jobs([id])), None)
        )


@pytest.fixture
def new_queue(stack, store):
    def new_queue(**rules):
        queue = Queue(store, **rules)
        stack.callback(queue.store.close)
        return queue

    return new_queue


def test_a_copy_of_the_latest_request_does_not_give_back_a_job_that_has_started(new_queue):
    queue = new_queue()
    queue.submit("job")
    [job] = queue.hear(request := queue.request("a", free=1)).jobs
    assert not queue.cancel("job")
    queue.hear(request)
    queue.ask("a", finished=[Report(job.claim, Raw(b"1"))])
    assert queue.state("job") == "done"


def test_a_request_that_has_outlasted_its_hold_in_a_paused_process_takes_no_job(new_queue):
    queue = new_queue()
    assert queue.hear(request := queue.request("a", free=1), hold=25) is None
    queue.wait(100)
    queue.submit("job")
    assert not queue.transact(lambda queue: queue.look_again(request, None)).jobs


@on_every_store
@pytest.mark.parametrize(("says_goodbye", "seconds"), [(True, 20), (False, 7 * DAY)])
def test_the_last_workers_jobs_end_and_then_the_record_goes(new_queue, says_goodbye, seconds):
    queue = new_queue()
    queue.submit("cancelled"), queue.submit("other")
    claims = [job.claim for job in queue.ask("a", free=2).jobs]
    queue.ask("a", holding=claims, bye=says_goodbye)
    queue.cancel("cancelled")
    queue.wait(seconds - 1)
    assert (queue.state("cancelled"), queue.state("other")) == ("running", "running")
    queue.wait(2)
    assert (queue.state("cancelled"), queue.state("other")) == ("cancelled", "waiting")
    queue.wait(DAY + 1)
    assert queue.state("other") == "expired"
    queue.wait(7 * DAY + 1)
    assert queue.store.keys(PREFIX) == []


def test_a_thousand_workers_that_come_and_go_leave_a_small_record(new_queue):
    queue = new_queue(max_clients=5)
    queue.submit("job")
    claim = queue.take("busy")
    queue.ask("busy", holding=[claim], bye=True)
    for number in range(1000):
        queue.now += 0.01
        queue.hear(first := queue.request(f"w{number}", free=1))
        queue.ask(f"w{number}", bye=True)
    assert queue.transact(lambda queue: len(queue.state.workers)) <= 7
    queue.submit("next")
    assert not queue.hear(first).jobs
    queue.wait(11)
    assert queue.state("job") == "waiting"


@on_every_store
def test_a_long_jobs_outcome_is_not_the_first_to_make_room(new_queue):
    queue = new_queue(max_mailbox=4)
    queue.submit("long")
    slow = queue.take("slow")
    for id in "abc":
        queue.submit(id)
        queue.ask("quick", finished=[Report(queue.take("quick"))])
        queue.wait(1)
    queue.ask("slow", finished=[Report(slow)])
    queue.submit("next")
    assert [queue.state(id) for id in ("long", "a", "b")] == ["done", None, "done"]


def test_the_oldest_starts_first_when_thousands_fall_due_together(new_queue):
    queue = new_queue()
    queue.submit("oldest", delay=10)
    queue.transact(Sent("token", "test", [b"1"] * 5000, None, DAY, delay=5).offer_to)
    queue.now += 11
    assert eventually(lambda: queue.ask("a", free=1).jobs)[0].id == "oldest"


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
@pytest.mark.parametrize("others", ["waiting", "delayed", "done"])
def test_a_claim_reads_the_next_few_jobs_however_many_others_there_are(new_queue, others):
    queue = new_queue()
    queue.transact(
        Sent("token", "test", [b"1"] * 1000, None, DAY, delay=DAY * (others == "delayed")).offer_to
    )
    if others == "done":
        queue.ask("a", finished=[Report(job.claim) for job in queue.ask("a", free=1000).jobs])
    queue.transact(Sent("token", "test", [b"1"] * 1000, None, DAY).offer_to)

    def claim(log):
        assert len(log.hear(queue.request("b", free=1), None, 0).jobs) == 1
        return len(log.transaction.stored)

    assert 1 < queue.transact(claim) < 100


def test_a_job_that_is_retried_without_end_takes_no_more_memory(new_queue, stack):
    queue = new_queue()
    queue.submit("far off", delay=DAY), queue.submit("job", ttl=2 * DAY)

    def retry(times):
        for _ in range(times):
            queue.ask("a", finished=[Report(queue.take("a"), retry=1)])
            queue.wait(2)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    stack.callback(tracemalloc.stop)
    assert -retry(100) + retry(1000) < 30_000


def test_a_request_that_was_slow_to_be_heard_does_not_spin_until_a_job_is_due(new_queue):
    queue, began, looks = new_queue(), time.time(), 0
    queue.now = began + 2
    queue.submit("job", delay=5)
    answer = workers.answer(queue.request("a", free=1), None, lambda *_: True, queue.rules, 25, valid)
    result = None
    with pytest.raises(StopIteration, match='"id":"job"'):
        while looks < 5:
            match answer.send(result):
                case steps.Transact(_, action):
                    result, looks = queue.transact(action), looks + 1
                case steps.WaitForNews(until):
                    result, queue.now = steps.Woke.TIMEOUT, max(queue.now, began + until)
                case _:
                    result = True


def test_many_waits_are_not_all_read_again_for_each_job_that_ends(new_queue):
    queue, moments = new_queue(), []

    def new_alarm(name, ring):
        alarm.ring = ring
        return alarm

    alarm = SimpleNamespace(set=moments.append)
    results = Results(Transactor(queue.store, queue.rules, queue.origin), new_alarm)
    for id in map(str, range(1000)):
        queue.submit(id), results.watch(key_of("q"), id, blocking=False)
    before = time.monotonic()
    alarm.ring()
    results.note_news(key_of("q"))
    assert moments[0] < before < moments[-1] - 0.01


def valid():
    yield from ()
    return True


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
def test_submits_in_a_postgres_transaction(new_server, postgres_server):
    queue = new_server().queue("q")
    with psycopg.connect(postgres_server.url) as connection:
        undone = queue.submit("rolled back", transaction=connection)
        connection.rollback()
        first = queue.submit("first", id="x", transaction=connection)
        queue.submit("second", id="x", transaction=connection)
        later = queue.submit("later", delay=600, transaction=connection)
        assert queue.peek() == []
    assert first.status().state == later.status().state == "waiting"
    assert [each.body for each in queue.peek()] == ["first", "later"] and queue.status().delayed == 1
    with pytest.raises(KeyError):
        undone.status()


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
def test_a_repeated_id_in_a_postgres_transaction_leaves_nothing_staged(new_server, postgres_server, store):
    queue = new_server().queue("q")
    queue.submit("first", id="x")
    with psycopg.connect(postgres_server.url, autocommit=True) as connection:
        queue.submit("second", id="x", transaction=connection)
        staged = f"SELECT FROM {store.partition('schema=')[2]}.staged"
        eventually(lambda: not connection.execute(staged).rowcount, 5)
    assert [each.body for each in queue.peek()] == ["first"]


@pytest.mark.parametrize("store", ["memory", "sqlite", "redis"], indirect=True)
def test_submits_in_any_other_transaction(new_server):
    queue = new_server().queue("q")
    with Session(create_engine("sqlite://")) as session:
        queue.submit("rolled back", transaction=session)
        session.rollback()
        first = queue.submit("first", id="x", transaction=session)
        queue.submit("second", id="x", transaction=session)
        later = queue.submit("later", delay=600, transaction=session)
        brief = queue.submit("brief", ttl=1e-6, transaction=session)
        assert queue.peek() == []
        session.commit()
    with pytest.raises(simpleio.Expired):
        brief.result(PATIENCE)
    assert first.status().state == later.status().state == "waiting"
    assert [each.body for each in queue.peek()] == ["first", "later"] and queue.status().delayed == 1
