"""Whatever a subscriber, a worker or their server sends, the other side uses or refuses it, and goes on."""

import contextlib
import io
import json
import re
import sys
from concurrent.futures import CancelledError
from urllib.parse import urlencode

import psutil
import pytest
import requests
from fuzzing import ask, splice
from hypothesis import given, settings
from hypothesis import strategies as st
from support import PATIENCE, QUICK, Scripted, Seen, eventually, on_every_store, watch
from test_bad_input import anything, fuzz

import simpleio
from simpleio.wrangler import SSEParser


def rarely(odd, usual, one_in=30):
    """These documents have many fields, and one wrong one is enough for a refusal."""
    return st.integers(1, one_in).flatmap(lambda roll: odd if roll == 2 else usual)


def mostly(*likely):
    return rarely(anything | st.sampled_from([-1, 2**63, "", "\ud800", "n" * 257]), st.sampled_from(likely))


counts = mostly(1, 0, 3, 1000, 2**53)
times = mostly(0, 0.5, 1e9, 1e308, -1e308)
flags = mostly(True, False)
names = mostly("a", "a", "a", "\0")
numbers = st.sampled_from([0, 1, 2, 5, 6, 7, 2**31, 2**53, 10**16 - 1])
spoils = rarely(st.tuples(st.integers(0, 400), st.integers(0, 2), st.binary(max_size=3)), st.none(), 5)


@st.composite
def positions(draw):
    """A real one with other numbers, or with other characters. `with_real` fills in its first parts."""
    rest = draw(st.just([]) | st.lists(numbers, min_size=3, max_size=3))
    text = ".".join(map(str, ["TOKEN", *draw(st.just(["END"]) | st.tuples(numbers, numbers)), *rest]))
    change = st.tuples(
        st.integers(0, 30), st.integers(0, 3), st.text(st.characters(max_codepoint=255), max_size=3)
    )
    return draw(st.just(text) | change.map(lambda each: splice(text, *each)))


def with_real(position, text):
    token, _, end = position.partition(".")
    return text.replace("TOKEN", token).replace("END", end)


def encoded(text, spoil):
    return splice(text.encode(), *spoil) if spoil else text.encode()


@contextlib.contextmanager
def new_site(store):
    with contextlib.closing(simpleio.Server(store, authenticate=lambda request: "user", hold=0.01)) as server:
        server.may_subscribe(lambda user, topic: True)
        server.may_work(lambda user, queue: True)
        yield server


@pytest.fixture(scope="module", params=["memory", "sqlite"])
def site(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("site") / "store.db"
    with new_site("memory://" if request.param == "memory" else f"sqlite:///{path}") as server:
        for number, key in enumerate([None, "k", None, None, "k", "j"]):
            server.topic("a", keep=2).publish(number, key=key)
        yield server


wanted = st.fixed_dictionaries(
    {"topic": names}, optional={"since": positions() | mostly(None, ""), "history": counts, "refused": flags}
)
subscriptions = st.fixed_dictionaries(
    {"subscribe": st.lists(wanted, min_size=1, max_size=3), "run": mostly("r")}, optional={"window": counts}
)


@pytest.mark.slow
@settings(fuzz, max_examples=200)
@given(subscriptions, spoils)
def test_any_subscribe_request(site, document, spoil):
    body = encoded(with_real(site.topic("a").position(), json.dumps(document)), spoil)
    _, answer = ask(site, body, QUERY_STRING="simpleio=subscribe")
    for part in answer.get("parts", []):
        bodies = [each["body"] for each in part.get("messages", [])]
        assert part.get("status", 400) == 400 and bodies == sorted({*bodies} & {2, 3, 4, 5})


@pytest.mark.slow
@settings(fuzz, max_examples=200)
@given(
    st.fixed_dictionaries({"topic": names}, optional={"since": positions(), "history": counts}),
    spoils,
    st.just("") | positions(),
)
def test_any_plain_request(site, query, spoil, last_id):
    position, started = site.topic("a").position(), []
    environ = {
        "REQUEST_METHOD": "GET",
        "QUERY_STRING": encoded(with_real(position, urlencode(query, errors="surrogatepass")), spoil).decode(
            "latin-1"
        ),
        "HTTP_LAST_EVENT_ID": with_real(position, last_id),
        "wsgi.input": io.BytesIO(),
    }
    data = b"".join(site(environ, lambda line, headers: started.append((int(line[:3]), dict(headers)))))
    [(status, headers)] = started
    if headers["Content-Type"].startswith("text/event-stream"):
        assert status == 200 and {event.data for event in SSEParser().feed(data)} <= {*"2345", "missed"}
        assert all(re.fullmatch(rb"[\w.-]+", id) for id in re.findall(rb"^id: (.*)", data, re.MULTILINE))
    else:
        assert 400 <= status < 500 and json.loads(data)["error"]


claims = mostly("CLAIM0", "CLAIM1", "other")
reports = st.fixed_dictionaries(
    {"claim": claims},
    optional={"result": anything, "error": mostly("no", "", None), "data": anything, "retry": times},
)
work_requests = st.fixed_dictionaries(
    {"queue": names, "worker": mostly("w"), "run": mostly("r"), "number": mostly(2, 3, 4, 2**53)},
    optional={
        "free": mostly(0, 1, 1000),
        "holding": st.lists(claims, max_size=3),
        "cancelled": st.lists(claims, max_size=2),
        "finished": st.lists(reports, max_size=3),
        "progress": st.dictionaries(st.sampled_from(["CLAIM0", "CLAIM1", "other"]), anything),
        "bye": flags,
    },
)


@pytest.mark.slow
@settings(fuzz, max_examples=150)
@given(st.lists(st.tuples(work_requests, spoils), min_size=1, max_size=3))
def test_any_work_requests_about_real_claims(sequence):
    with new_site("memory://") as server:

        def take(run, free):
            body = json.dumps({"queue": "a", "worker": run, "run": run, "number": 1, "free": free})
            return ask(server, body.encode(), QUERY_STRING="simpleio=work")[1]["jobs"]

        queue = server.queue("a")
        jobs, taken = queue.submit_many(range(3)), take("r", 2)
        jobs[1].cancel()
        for request, spoil in sequence:
            text = (
                json.dumps(request).replace("CLAIM0", taken[0]["claim"]).replace("CLAIM1", taken[1]["claim"])
            )
            ask(server, encoded(text, spoil), QUERY_STRING="simpleio=work")
        for look in [queue.status, queue.running, queue.peek, queue.failed, *(job.status for job in jobs)]:
            look()
        for job in jobs:
            with contextlib.suppress(simpleio.Error, TimeoutError, CancelledError):
                job.result(0)
        assert queue.submit().id in [job["id"] for job in take("bystander", 10)]


headers = mostly({"a": "b"}, None, {"\ud800": ""})
published = st.fixed_dictionaries(
    {"position": mostly("p", ""), "body": anything, "date": mostly("2020-01-01T00:00:00.000Z", "")},
    optional={"event": names, "key": names, "headers": headers, "ttl": times, "id": names},
)
parts = st.fixed_dictionaries(
    {"at": mostly(0, 0, 0, 1, -1), "position": mostly("p", "p", "", None)},
    optional={"missed": flags, "messages": st.lists(published, max_size=2), "error": names, "status": counts},
)
assignments = st.fixed_dictionaries(
    {"claim": mostly("c", "d"), "id": names, "body": anything, "attempt": counts, "waited": times},
    optional={"headers": headers},
)
pauses = st.sampled_from([0, 0, 0, -1, 0.001, None])  # a long one would rightly be obeyed
answers = st.fixed_dictionaries(
    {"login": mostly("l", "other"), "offline_after": st.sampled_from([40, 40, 40, 1e308, 0])},
    optional={
        "parts": st.lists(parts, max_size=2),
        "jobs": st.lists(assignments, max_size=3),
        "cancel": st.lists(mostly("c", "d"), max_size=2),
        "gone": st.lists(mostly("c", "d"), max_size=2),
        "waiting": counts,
        "pause": pauses,
    },
)
GOOD = {
    "login": "l",
    "offline_after": 40,
    "parts": [
        {"at": 0, "position": "end", "messages": [{"position": "end", "body": "last news", "date": ""}]}
    ],
    "jobs": [{"claim": "last", "id": "last", "body": "last job", "attempt": 1, "waited": 0}],
}


@pytest.mark.slow
@settings(fuzz, max_examples=100)
@given(answers, spoils)
def test_any_answer_to_a_subscriber_and_a_worker(caplog, answer, spoil):
    seen, spoilt = Seen(), set()

    def script(exchange):
        if "simpleio=" not in exchange.path:
            exchange.reply(pause=1)
        elif exchange.path in spoilt:
            exchange.raw(200, json.dumps(GOOD).encode())
        else:
            spoilt.add(exchange.path)
            exchange.raw(200, encoded(json.dumps(answer), spoil))

    caplog.clear()
    with contextlib.closing(Scripted()) as scripted:
        scripted.script = script
        client = simpleio.Client(scripted.url, backoff=QUICK, receive=False)
        try:
            errors = watch(client, "error")
            client.subscribe("a", seen.body)
            client.work("a", concurrency=2)(seen.body)
            client.connect()
            eventually(lambda: "last news" in seen and "last job" in seen, PATIENCE)
        finally:
            client.close(0)
    errors += [record.exc_info[1] for record in caplog.records if record.exc_info]
    assert all(isinstance(error, simpleio.Error) for error in errors)


CAPPED = """
    import resource, simpleio
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    server = simpleio.Server("memory://", authenticate=lambda request: request.headers.get("User"))
    server.may_subscribe(public=True)(lambda user, topic: True)
    server.may_work(lambda user, queue: True)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")
def test_each_limit_of_a_request_from_just_below_to_far_above_under_a_memory_cap(programs):
    programs.write("app.py", CAPPED)
    master = programs.gunicorn("app:server", "--threads=2", env={"MALLOC_ARENA_MAX": "2"})
    workers = psutil.Process(master.pid).children()

    def refusals(kind, user="user", **fields):
        url, headers = f"{master.url}?simpleio={kind}", {"User": user, "Prefer": "wait=0"}
        answer = requests.post(url, json={"run": "r", **fields}, headers=headers, timeout=PATIENCE)
        assert answer.status_code in (200, 400) and len(answer.content) < 10_000
        return "".join(each.get("error", "") for each in answer.json().get("parts", [answer.json()]))

    def subscribe(count=1, user="user", **fields):
        return refusals("subscribe", user, subscribe=[{"topic": "t", **fields}] * count)

    def work(**fields):
        return refusals("work", **{"queue": "q", "worker": "w", "number": 1, **fields})

    for attempt, limit, far in [
        (subscribe, 100, 100_000),
        (lambda n: subscribe(n, user=None), 10, 100),
        (lambda n: subscribe(topic="t" * n), 256, 7 << 20),
        (lambda n: subscribe(history=n), 2**53, 10**30),
        (lambda n: work(queue="q" * n), 256, 7 << 20),
        (lambda n: work(worker="w" * n), 256, 7 << 20),
        (lambda n: work(free=n), 1000, 10**18),
        (lambda n: work(holding=["c"] * n), 1000, 100_000),
        (lambda n: work(finished=[{"claim": "c"}] * n), 1000, 100_000),
        (lambda n: work(progress=dict.fromkeys(range(n), 0)), 1000, 100_000),
    ]:
        assert not attempt(limit) and str(limit) in attempt(limit + 1) and str(limit) in attempt(far)
    assert psutil.Process(master.pid).children() == workers


@on_every_store
def test_a_huge_delay_ttl_keep_or_history_holds_up_nothing(new_server):
    server = new_server(authenticate=lambda request: "user")
    server.may_work(lambda user, queue: True)
    queue, topic = server.queue("q"), server.topic("t", keep=10**30)
    for seconds in (1e12, 2**63, 1e300):
        queue.submit(ttl=seconds, delay=seconds)
        topic.publish(1, ttl=seconds)
    with pytest.raises(ValueError, match="delay must be finite"):
        queue.submit(delay=10**400)  # which no float can hold
    due = queue.submit()
    body = json.dumps({"queue": "q", "worker": "w", "run": "r", "number": 1, "free": 9}).encode()
    assert [job["id"] for job in ask(server, body, QUERY_STRING="simpleio=work")[1]["jobs"]] == [due.id]
    assert [message.ttl > 1e11 for message in topic.history(10**30)] == [True] * 3
