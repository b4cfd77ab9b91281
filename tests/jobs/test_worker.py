"""`Client.work`, against real servers."""

import json
import threading
import time
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial

import pytest
import requests
from peers import by_header
from support import PATIENCE, Seen, eventually, our_threads, watch

import simpleio
from simpleio.client.timings import Timings

on_both_drivers = pytest.mark.parametrize("driver", ["wsgi", "asgi"], indirect=True)


@pytest.fixture
def new_site(serve):
    return partial(serve, prepare=lambda server: server.may_work(lambda user, queue: queue != "secret"))


@pytest.fixture
def site(new_site):
    return new_site()


@pytest.fixture
def queue(site):
    return site.server.queue("q")


@pytest.fixture
def work(new_client):
    def work(url, handler, concurrency=1, body=None, **options):
        client = new_client(url, **options)
        client.work("q", concurrency, body)(handler)
        return client.connect()

    return work


def results(jobs):
    return [job.result(PATIENCE) for job in jobs]


def failure(job):
    with pytest.raises(simpleio.RemoteError) as caught:
        job.result(PATIENCE)
    return caught.value


class Gate(Seen):
    """A handler that notes its jobs. Each lasts until it is cancelled or the gate opens."""

    is_open = False

    def __call__(self, job):
        self.add(job)
        while not (self.is_open or job.cancelled):
            job.sleep(0.01)
        return job.attempt


@on_both_drivers
def test_a_job_has_its_fields_and_gives_its_result(site, queue, work):
    seen = Seen()
    client = work(site.url, lambda job: seen.add(job) or job.body)
    first = queue.submit({"a": [1]}, id="one", headers={"h": "v"})
    assert results([first, queue.submit(), queue.submit(False)]) == [{"a": [1]}, None, False]
    job = seen[0]
    assert type(job) is simpleio.RunningJob and repr(job) == "<RunningJob one of 'q', attempt 1>"
    assert (job.id, job.headers, job.attempt, job.cancelled, seen[1].headers) == (
        "one",
        {"h": "v"},
        1,
        False,
        {},
    )
    assert first.status().worker == client.id and client.stats()["errors"] == 0


def test_it_fills_its_slots_takes_no_more_and_leaves_the_dispatch_thread_free(site, queue, work):
    gate, jobs = Gate(), queue.submit_many(range(5))
    client = work(site.url, gate, 3)
    assert sorted(job.body for job in gate.wait(3)) == [0, 1, 2]
    client.on()(lambda message: "free")
    assert site.server.send(client.id).result(PATIENCE) == "free"
    work(site.url, lambda job: "other")
    assert results(jobs[3:]) == ["other"] * 2
    gate.is_open = True
    assert results(jobs[:3]) == [1] * 3 and len(gate) == 3


def test_a_backlog_runs_once_each_in_shared_requests(site, queue, work):
    seen, jobs = Seen(), queue.submit_many(range(1000))
    client = work(site.url, seen.body, 20, timings=Timings(linger=PATIENCE, quick_job=PATIENCE))
    results(jobs)
    assert sorted(seen) == list(range(1000)) and client.stats()["requests"] < 60


def test_a_thousand_run_at_once(site, queue, work):
    together = threading.Barrier(1000)
    jobs = queue.submit_many(range(1000))
    work(site.url, lambda job: job.progress("x" * 4000) or together.wait(PATIENCE), 1000)
    assert sorted(results(jobs)) == list(range(1000))


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("error", "text", "data"),
    [
        (KeyError("k"), "KeyError: 'k'", None),
        (SystemExit(3), "SystemExit: 3", None),
        (Unprintable(), "Unprintable", None),
        (simpleio.Reject("\ud800" + "x" * 10_000), "?" + "x" * 4095, None),
        (simpleio.Reject("no", data={"why": 1}), "no", {"why": 1}),
        (simpleio.Reject("no", data=object()), "no", None),
    ],
    ids=range(6),
)
def test_an_exception_fails_that_job(site, queue, work, caplog, error, text, data):
    def handle(job):
        if job.body:
            raise error

    errors = watch(work(site.url, handle), "error")
    failed = failure(queue.submit(True))
    assert (str(failed), failed.data) == (text, data) and results([queue.submit(False)]) == [None]
    assert errors.wait(1) == [error] and "queue 'q'" in caplog.text


def test_retry_gives_the_job_back_and_frees_the_slot(site, queue, work):
    seen = Seen()

    def handle(job):
        seen.add((job.body, job.attempt))
        if job.attempt == 1:
            raise simpleio.Retry(job.body)

    never, soon = queue.submit_many([1e300, 0.05])
    work(site.url, handle)
    soon.result(PATIENCE)
    assert seen == [(1e300, 1), (0.05, 1), (0.05, 2)] and never.status().state == "waiting"


def test_a_retry_with_no_time_fails_its_job_and_costs_no_slot(site, queue, work):
    class Later(simpleio.Retry):
        def __init__(self): ...

    def handle(job):
        if job.body:
            raise Later

    work(site.url, handle)
    assert "AttributeError" in str(failure(queue.submit(True))) and results([queue.submit()]) == [None]


@dataclass
class Point:
    x: int


def test_a_body_of_the_wrong_type_fails_with_the_reason(site, queue, work):
    bad, good = queue.submit_many([{"x": "one"}, Point(1)])
    work(site.url, lambda job: Point(job.body.x + 1), body=Point)
    assert "$.x" in str(failure(bad)) and good.result(PATIENCE) == {"x": 2}


def test_a_result_that_cannot_be_sent_fails_only_its_job(new_site, work):
    site = new_site(max_message_size=10_000, max_request_size=20_000)
    made = [object(), float("nan"), "x" * 2_000_000, "x" * 30_000, "x" * 15_000, *["x" * 9000] * 5]
    jobs = site.server.queue("q").submit_many(range(len(made)))
    client = work(site.url, lambda job: job.progress("x" * 4000) or made[job.body], len(made))
    for job, why in zip(jobs, ["not JSON", "not JSON", "limit is", "too large", "limit is"], strict=False):
        assert why in str(failure(job))
    assert results(jobs[5:]) == made[5:] and client.stats()["errors"] == 0


def test_what_a_content_filter_refuses_fails_only_its_job(scripted, work):
    client = work(scripted.url, lambda job: job.progress(job.body) or job.body, 2)
    jobs = [{"claim": body, "id": body, "body": body, "attempt": 1, "waited": 0} for body in ("DROP", "fine")]
    reports = {}
    while len(reports) < 2:
        assert client.stats()["errors"] < 10
        exchange = scripted.next(lambda exchange: "queue" in exchange.json)
        finished, progress = exchange.json.get("finished", []), exchange.json.get("progress", {})
        if "DROP" in [*progress.values(), *(each.get("result") for each in finished)]:
            exchange.raw(403, b"blocked")
        else:
            reports.update((each["claim"], each) for each in finished)
            exchange.raw(200, json.dumps({"offline_after": 1, "jobs": jobs}).encode())
            jobs = []
    assert reports["fine"]["result"] == "fine" and "content filter" in reports["DROP"]["error"]


def test_large_results_are_spread_over_requests(site, queue, work):
    jobs, sizes = queue.submit_many(range(10)), []
    note = lambda request: sizes.append(len(request.body)) or request  # noqa: E731
    work(site.url, lambda job: "x" * 900_000, 10, auth=note)
    assert set(map(len, results(jobs))) == {900_000} and max(sizes) < 1_000_000


@on_both_drivers
def test_a_cancel_ends_a_sleep_and_the_outcome_stands(site, queue, work):
    seen = Seen()

    def handle(job):
        seen.add(job)
        job.sleep(10 * PATIENCE)
        if job.body == "retry":
            raise simpleio.Retry(0)
        return job.cancelled

    work(site.url, handle, 2)
    returns, retries = queue.submit_many(["return", "retry"])
    seen.wait(2)
    assert not returns.cancel() and returns.result(PATIENCE) is True
    assert retries.status().state == "running" and not retries.cancel()
    with pytest.raises(CancelledError):
        retries.result(PATIENCE)


def test_only_the_latest_progress_is_sent_and_the_last_goes_with_the_result(site, queue, work):
    gate, job = Gate(), queue.submit()
    client = work(site.url, gate, timings=Timings(progress=10 * PATIENCE))
    (running,) = gate.wait(1)
    running.progress(0)
    eventually(lambda: job.status().progress == 0)
    before = client.stats()["requests"]
    for n in range(1, 101):
        running.progress(n), time.sleep(0.001)
    with pytest.raises(ValueError, match="4096"):
        running.progress("x" * 4095)
    assert job.status().progress == 0 and client.stats()["requests"] < before + 5
    gate.is_open = True
    assert job.result(PATIENCE) == 1 and job.status().progress == 100


def test_progress_goes_on_being_sent(site, queue, work):
    gate, job = Gate(), queue.submit()
    work(site.url, gate, timings=Timings(progress=0.05))
    for n in range(3):
        gate.wait(1)[0].progress(n)
        eventually(lambda n=n: job.status().progress == n)


@on_both_drivers
def test_cuts_start_nothing_twice(site, queue, work, new_link):
    link, seen = new_link(site.url, cut_after=(300, 4000), seed=1), Seen()
    for _ in range(2):
        work(link.url, lambda job: seen.body(job) or job.sleep(job.body % 3 / 200) or job.attempt, 3)
    assert results(queue.submit_many(range(150))) == [1] * 150
    assert sorted(seen) == list(range(150)) and link.cuts >= 10


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_a_restart_of_the_hub_starts_nothing_twice(new_site, work):
    site, gate = new_site(), Gate()
    id = site.server.queue("q").submit().id
    client = work(site.url, gate)
    gate.wait(1)
    site.close()
    gate.is_open = True
    eventually(lambda: client.stats()["errors"] > 3)
    assert new_site(port=site.port).server.queue("q").job(id).result(PATIENCE) == 1 and len(gate) == 1


def test_a_long_backoff_and_a_silent_cut_cost_no_claim(new_site, work, new_link):
    site, gate, other = new_site(offline_after=1), Gate(), Seen()
    link, job = new_link(site.url), site.server.queue("q").submit()
    work(link.url, gate, backoff=simpleio.Backoff(60, 60))
    gate.wait(1)
    work(site.url, other.add)
    link.stall(), time.sleep(0.3), link.cut(), link.restore()
    time.sleep(1.6)
    gate.is_open = True
    assert job.result(PATIENCE) == 1 and not other


def test_a_worker_that_was_cut_off_is_cancelled_and_its_result_is_discarded(new_site, work, new_link):
    site, first, second = new_site(offline_after=0.4), Gate(), Gate()
    link, queue = new_link(site.url), site.server.queue("q")
    job = queue.submit()
    work(link.url, first)
    first.wait(1), link.refuse()
    work(site.url, second)
    second.wait(1), link.restore()
    eventually(lambda: first[0].cancelled)
    first.is_open = True
    assert queue.submit().result(PATIENCE) == 1 and job.status().state == "running"
    second.is_open = True
    assert job.result(PATIENCE) == 2


def test_a_change_of_user_cancels(new_site, work):
    site, user, gate = new_site(authenticate=by_header), {"X-User": "alice"}, Gate()
    job = site.server.queue("q").submit()
    client = work(site.url, gate, auth=lambda request: request.headers.update(user) or request)
    gate.wait(1)
    user["X-User"] = "bob"
    eventually(lambda: client.open() or gate[0].cancelled)
    client.close()
    assert job.status().state == "running"


def test_a_refusal_fires_once_and_is_asked_for_again(site, queue, new_client, caplog):
    allowed, asked, client = set(), Seen(), new_client(site.url)
    site.server.may_work(lambda user, queue: asked.add(queue) or queue in allowed)
    errors = watch(client, "error")
    client.work("q")(lambda job: "done")
    client.connect()
    asked.wait(8)
    allowed.add("q")
    assert queue.submit().result(PATIENCE) == "done"
    assert [error.status for error in errors.wait(1)] == [403]
    assert caplog.text.count("Cannot work on queue 'q'") == 1


@pytest.mark.parametrize("released", ["0.2"], indirect=True)
def test_an_older_server_gives_an_error_that_says_so(programs, released, new_client):
    code = """
        import simpleio, time
        server = simpleio.Server("memory://", authenticate=simpleio.server.anonymous)
        print(simpleio.serve(server, port=0).url)
        time.sleep(60)
    """
    client = new_client(programs.python(code, env=released).stdout.readline().strip())
    errors = watch(client, "error")
    client.work("q")(print)
    client.connect().wait_connected(PATIENCE)
    assert isinstance(errors.wait(1)[0], simpleio.ProtocolError) and "too old" in str(errors[0])


@pytest.mark.parametrize("answer", [{"messages": []}, {"offline_after": 0}, []])
def test_another_kind_of_answer_is_an_error(scripted, work, answer):
    errors = watch(work(scripted.url, print), "error")
    scripted.next(lambda exchange: "queue" in exchange.json).raw(200, json.dumps(answer).encode())
    assert isinstance(errors.wait(1)[0], simpleio.ProtocolError)


def test_bad_arguments_and_several_queues(site, new_client):
    client = new_client(site.url).connect()

    async def coroutine(job): ...

    for arguments in [("",), (7,), (print,), ("q", 0), ("q", 1001), ("q", 1.5), ("q", 1, threading.Lock)]:
        with pytest.raises((TypeError, ValueError)):
            client.work(*arguments)
    with pytest.raises(TypeError, match="async"):
        client.work("a")(coroutine)
    assert client.work("a")(repr) is repr
    client.work("b")(lambda job: "b")
    with pytest.raises(simpleio.Error, match="already"):
        client.work("a")(print)
    a, b = results([site.server.queue(name).submit() for name in "ab"])
    assert "of 'a'" in a and b == "b"
    client.close()
    with pytest.raises(simpleio.Closed):
        client.work("c")(print)


def test_disconnect_pauses_and_close_leaves_no_thread(site, queue, work):
    before, gate = our_threads(), Gate()
    client, first = work(site.url, gate), queue.submit()
    gate.wait(1), client.disconnect()
    gate.is_open = True
    second = queue.submit()
    eventually(lambda: not any(each.name[9:].startswith(("job", "work")) for each in our_threads() - before))
    assert [first.status().state, second.status().state] == ["running", "waiting"]
    client.connect()
    assert results([first, second]) == [1, 1]
    client.close()
    eventually(lambda: not any(each.name[9:].startswith(("job", "work")) for each in our_threads() - before))


@pytest.mark.parametrize("is_connected", [True, False])
def test_close_reports_what_ends_in_time_and_takes_no_more(site, queue, work, is_connected):
    gate, (first, second) = Gate(), queue.submit_many([1, 2])
    client = work(site.url, gate)
    gate.wait(1)
    if not is_connected:
        client.disconnect()
    threading.Timer(0.1, setattr, [gate, "is_open", True]).start()
    client.close(PATIENCE)
    assert first.status().state == "done" and (second.status().state, second.status().attempt) == (
        "waiting",
        0,
    )
    assert not gate[0].cancelled


def test_close_cancels_the_rest_and_no_death_is_counted(new_site, work):
    site, gate = new_site(offline_after=0.4, max_attempts=1), Gate()
    job = site.server.queue("q").submit()
    for count in (1, 2):
        client = work(site.url, gate)
        gate.wait(count), client.close(0.6)
        assert gate[-1].cancelled
    work(site.url, lambda job: job.attempt)
    assert job.result(PATIENCE) == 3


@pytest.mark.parametrize("stops_with", ["return", "retry"])
def test_a_job_that_stops_when_a_close_cancels_it_is_handed_over_at_once(site, queue, work, stops_with):
    seen, job = Seen(), queue.submit()

    def handle(job):
        seen.add(job), job.sleep(PATIENCE)
        if stops_with == "retry":
            raise simpleio.Retry(0)

    client = work(site.url, handle)
    seen.wait(1), client.close(1.5)
    eventually(lambda: job.status().state != "running")
    assert job.status().state == "waiting"


def test_a_full_pool_is_reported_once_and_its_next_place_is_taken(new_site, new_client, work):
    site, asked = new_site(max_clients=1), Seen()
    first, queue = work(site.url, lambda job: "first"), site.server.queue("q")
    assert results([queue.submit()]) == ["first"]
    second = new_client(site.url, auth=lambda request: ("=work" in request.url and asked.add(1)) or request)
    errors = watch(second, "error")
    second.work("q")(lambda job: "second")
    second.connect()
    asked.wait(3), first.close()
    assert results([queue.submit()]) == ["second"]
    assert [error.status for error in errors.wait(1)] == [429] and "max_clients=1" in str(errors[0])


def test_a_job_may_close_its_client(site, queue, new_client):
    client, (first, second) = new_client(site.url), queue.submit_many([1, 2])
    client.work("q")(lambda job: client.close(10 * PATIENCE))
    client.connect().wait_closed(PATIENCE)
    assert first.result(0.5) == [] and second.status().state == "waiting"


def test_a_hold_that_ends_with_no_news_still_gives_the_depth(site, queue):
    queue.submit_many([1, 2])
    request = {"queue": "q", "worker": "w", "run": "r", "number": 1}
    answer = requests.post(f"{site.url}?simpleio=work", json=request, headers={"Prefer": "wait=0.05"})
    assert answer.json()["waiting"] == 2
