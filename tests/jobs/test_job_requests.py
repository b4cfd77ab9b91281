"""Job queues as a submitter sees them, with a worker written from docs/protocols.rst."""

import asyncio
import itertools
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest
import requests
from peers import by_header
from support import PATIENCE, eventually, on_every_store, on_every_store_and_driver, on_shared_stores

import simpleio
from simpleio.server.rules import Timings


@pytest.fixture
def new_hub(serve):
    def new_hub(**options):
        running = serve(authenticate=by_header, **options)
        running.server.may_work(lambda user, queue: queue != "secret")
        return running

    return new_hub


class Worker:
    def __init__(self, hub, name="w", queue="q"):
        self.url, self.name, self.queue = hub.url, name, queue
        self.numbers = itertools.count(1)

    def post(self, wait=0, user="runner", **fields):
        body = {"queue": self.queue, "worker": self.name, "run": self.name, "number": next(self.numbers)}
        headers = {"X-User": user, "Prefer": f"wait={wait}"}
        return requests.post(
            f"{self.url}?simpleio=work", json=body | fields, headers=headers, timeout=PATIENCE
        )

    def ask(self, **fields):
        response = self.post(**fields)
        assert response.status_code == 200, response.text
        return {"jobs": [], "cancel": [], "gone": [], **response.json()}

    def take(self, count=1, **fields):
        return self.ask(free=count, **fields)["jobs"]

    def finish(self, job, **report):
        return self.ask(finished=[{"claim": job["claim"], **report}])


def is_held(queue):
    return eventually(lambda: queue.status().workers)


@on_every_store_and_driver
def test_a_held_worker_gets_a_job_and_its_submitter_the_result(new_hub):
    hub = new_hub()
    queue, worker = hub.server.queue("q"), Worker(hub)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(worker.take, wait=15)
        is_held(queue)
        job = queue.submit({"n": 1}, headers={"trace": "t"})
        result = pool.submit(job.result, PATIENCE)
        [given] = held.result(5)
        assert (given["id"], given["body"], given["headers"]) == (job.id, {"n": 1}, {"trace": "t"})
        worker.ask(holding=[given["claim"]], progress={given["claim"]: [3]})
        status = job.status()
        assert (status.state, status.attempt, status.worker, status.progress) == ("running", 1, "w", [3])
        worker.finish(given, result="fine")
        assert result.result() == "fine"
    assert (job.status().state, hub.server.queues(), hub.server.users()) == ("done", ["q"], [])


@pytest.mark.parametrize("driver", ["wsgi", "asgi"], indirect=True)
def test_a_held_worker_whose_right_is_revoked_gets_no_job(new_hub):
    hub = new_hub()
    allowed, queue = {"runner"}, hub.server.queue("q")
    hub.server.may_work(lambda user, queue: user in allowed)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(Worker(hub).take, wait=15)
        is_held(queue)
        allowed.clear()
        job = queue.submit()
        assert held.result(PATIENCE) == [] and job.status().attempt == 0


def test_a_number_stands_for_an_id_in_every_method(new_server):
    queue = new_server().queue("q")
    queue.submit("body", id=7)
    assert (queue.job(7).id, queue.read(7).body, queue.retry(7), queue.drop(7)) == ("7", "body", 0, 1)


class IdlePool:
    """Workers that are held in order. One that is woken shows in ``logins``, as it is checked again."""

    def __init__(self, serve, stack, names):
        self.logins, self.revoked, self.held = [], set(), {}
        threads = stack.enter_context(ThreadPoolExecutor(len(names)))
        self.hub = serve(authenticate=self._authenticate, timings=Timings(login_fresh=0))
        stack.callback(self.hub.server.close)
        self.hub.server.may_work(lambda user, queue: True)
        self.queue = self.hub.server.queue("q")
        for name in names:
            self.held[name] = threads.submit(Worker(self.hub, name).take, wait=15, user=name)
            eventually(lambda: len(self.queue.status().workers) == len(self.held))
        self.logins.clear()

    def _authenticate(self, request):
        self.logins.append(user := by_header(request))
        return None if user in self.revoked else user

    def bodies(self, name):
        return [job["body"] for job in self.held[name].result(5)]


def test_a_worker_that_fails_its_second_check_stays_in_line_once_no_job_is_left(serve, stack):
    pool = IdlePool(serve, stack, "abc")
    pool.revoked.update("bc")
    job = pool.queue.submit(1)
    assert pool.bodies("a") == [1] and eventually(lambda: "b" in pool.logins)
    time.sleep(0.2)
    assert not (pool.held["b"].done() or pool.held["c"].done()) and job.status().worker == "a"


def test_a_submit_or_a_cancel_does_not_wake_the_whole_pool(serve, stack):
    pool = IdlePool(serve, stack, "abcde")
    job = pool.queue.submit(1)
    [given] = pool.held["a"].result(5)
    with ThreadPoolExecutor() as threads:
        busy = threads.submit(
            Worker(pool.hub, "a").ask, wait=15, user="a", number=2, holding=[given["claim"]]
        )
        eventually(lambda: pool.logins.count("a") == 2)
        job.cancel()
        assert busy.result(5)["cancel"] == [given["claim"]]
    assert set(pool.logins) <= {"a", "b"}


def test_jobs_pass_down_the_line_of_idle_workers_and_past_one_that_cannot_take_any(serve, stack):
    pool = IdlePool(serve, stack, "abcd")
    pool.revoked.add("a")
    pool.queue.submit_many([1, 2])
    pool.queue.submit(3, delay=0.2)
    assert [pool.bodies(name) for name in "abcd"] == [[], [1], [2], [3]]


@on_shared_stores
def test_another_process_submits_cancels_and_awaits(new_hub, new_server):
    hub = new_hub()
    queue, worker = new_server().queue("q"), Worker(hub)

    async def awaited(job):
        return await job

    with ThreadPoolExecutor() as pool:
        held = pool.submit(worker.take, wait=15)
        is_held(queue)
        job = asyncio.run(queue.asubmit(1))
        [given] = held.result(5)
        result = pool.submit(asyncio.run, awaited(new_server().queue("q").job(job.id)))
        busy = pool.submit(worker.ask, wait=15, holding=[given["claim"]])
        time.sleep(0.05)
        assert job.cancel() is False
        assert busy.result(5)["cancel"] == [given["claim"]]
        worker.finish(given, result="stopped early")
        assert result.result(5) == "stopped early"


@on_every_store
def test_each_job_goes_to_one_worker_oldest_first_and_a_lost_answer_starts_nothing_twice(new_hub):
    hub = new_hub()
    queue, first, second = hub.server.queue("q"), Worker(hub, "a"), Worker(hub, "b")
    queue.submit_many(range(5))
    lost = first.take(2)
    assert [job["body"] for job in second.take(2)] == [2, 3]
    assert first.take(2) == lost
    assert first.ask(number=1, free=5)["jobs"] == []
    assert (queue.status().waiting, queue.status().running) == (1, 4)


@on_every_store
def test_every_ending(new_hub):
    hub = new_hub(max_message_size=1000)
    queue, worker = hub.server.queue("q"), Worker(hub)
    failing, large, cancelled = queue.submit_many([1, 2, 3])
    late = queue.submit(4, ttl=0.05)
    assert cancelled.cancel() is True
    one, two = worker.take(2)
    reports = [
        {"claim": one["claim"], "error": "ValueError: no", "data": {"line": 7}},
        {"claim": two["claim"], "result": "x" * 2000},
    ]
    worker.ask(finished=reports)
    with pytest.raises(simpleio.RemoteError, match="ValueError: no") as raised:
        failing.result(PATIENCE)
    assert raised.value.data == {"line": 7}
    with pytest.raises(simpleio.RemoteError, match="the limit is 1000"):
        large.result(PATIENCE)
    with pytest.raises(CancelledError):
        cancelled.result(PATIENCE)
    with pytest.raises(simpleio.Expired):
        late.result(PATIENCE)
    assert [each.id for each in queue.failed()] == [failing.id, large.id]
    assert queue.retry(failing.id) == 1
    with pytest.raises(TimeoutError):
        failing.result(0.01)
    assert [(job["id"], job["attempt"]) for job in worker.take(5)] == [(failing.id, 2)]
    assert queue.drop() == 4
    with pytest.raises(KeyError):
        queue.job(failing.id)
    with pytest.raises(KeyError):
        failing.result(PATIENCE)


@on_every_store
def test_a_chosen_id_stands_for_one_job_and_a_delay_wakes_a_held_worker(new_hub):
    hub = new_hub()
    queue, worker = hub.server.queue("q"), Worker(hub)
    job = queue.submit("first", id="nightly é.1", delay=0.3)
    assert queue.submit("second", id="nightly é.1").id == job.id == "nightly é.1"
    [given] = worker.take(5, wait=15)
    assert (given["id"], given["body"]) == (job.id, "first")
    worker.finish(given, result=1)
    assert queue.submit("third", id=job.id).result(PATIENCE) == 1


@on_every_store
def test_a_silent_workers_job_runs_again_and_its_late_result_is_discarded(new_hub):
    hub = new_hub(offline_after=0.4)
    queue, silent, other = hub.server.queue("q"), Worker(hub, "a"), Worker(hub, "b")
    job = queue.submit()
    [first] = silent.take()
    [second] = eventually(lambda: other.take(wait=1))
    assert second["attempt"] == 2
    assert silent.ask(holding=[first["claim"]])["gone"] == [first["claim"]]
    silent.finish(first, result="late")
    other.finish(second, result="kept")
    assert job.result(PATIENCE) == "kept"


@on_every_store
def test_outcomes_make_room_and_waiting_jobs_do_not(new_hub):
    hub = new_hub(max_mailbox=3)
    queue, worker = hub.server.queue("q"), Worker(hub)
    oldest, *_ = queue.submit_many(range(3))
    with pytest.raises(simpleio.QueueFull):
        queue.submit()
    worker.finish(worker.take()[0], result=0)
    queue.submit()
    with pytest.raises(KeyError):
        oldest.status()
    assert queue.status().waiting == 3


def test_refusals(new_hub, serve):
    hub = new_hub(max_clients=1)
    assert "no may_work" in Worker(serve()).post().text
    assert Worker(hub, queue="secret").post().status_code == 403
    assert Worker(hub).post(user="").status_code == 401
    assert Worker(hub, queue="").post().status_code == 400
    assert Worker(hub).post(free=-1).status_code == 400
    assert [Worker(hub, name).post().status_code for name in "ab"] == [200, 429]


def test_another_user_cannot_use_a_claim(new_hub):
    hub = new_hub()
    job, worker = hub.server.queue("q").submit(), Worker(hub)
    [given] = worker.take()
    worker.ask(user="other", finished=[{"claim": given["claim"], "result": 1}])
    assert job.status().state == "running"
