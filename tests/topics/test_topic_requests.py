"""Subscribers' requests over real sockets: access, held requests, plain event streams and logouts."""

import contextlib
import json
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from peers import by_header
from support import PATIENCE, eventually, on_every_store_and_driver, on_shared_stores

import simpleio
from simpleio.wrangler import SSEParser

on_both_drivers = pytest.mark.parametrize("driver", ["wsgi", "asgi"], indirect=True)


@pytest.fixture
def new_site(serve):
    def new_site(public=False, **options):
        running = serve(**{"authenticate": by_header, **options})
        running.server.may_subscribe(public=public)(lambda user, topic: topic != "secret")
        return running

    return new_site


def post(site, *wanted, user="alice", run="r", **headers):
    body = {"run": run, "subscribe": [{"topic": each} if isinstance(each, str) else each for each in wanted]}
    headers = {"X-User": user, **headers}
    return requests.post(
        site.url + "?simpleio=subscribe", json=body, headers=headers, stream=True, timeout=PATIENCE
    )


def get(site, query, user="alice", **headers):
    return requests.get(
        f"{site.url}?{query}", headers={"X-User": user, **headers}, stream=True, timeout=PATIENCE
    )


def events(response, parser=None):
    parser = parser or SSEParser()
    for chunk in response.iter_content(None):
        yield from parser.feed(chunk)


def stream(site, *wanted, **options):
    response = post(site, *wanted, Accept="text/event-stream", **options)
    return (json.loads(event.data) for event in events(response))


def bodies(answer):
    return [(part["at"], each["body"]) for part in answer["parts"] for each in part.get("messages", [])]


@on_every_store_and_driver
def test_one_stream_carries_all_topics_and_a_bad_one_disturbs_no_other(new_site):
    site = new_site()
    site.server.topic("secret").publish("hidden", key="k"), site.server.topic("b").publish("state", key="k")
    answers = stream(site, "a", "secret", "", {"topic": "a", "since": "nonsense"}, "b")
    first = next(answers)
    errors = {part["at"]: (part["status"], part["error"]) for part in first["parts"] if "error" in part}
    assert [(at, status) for at, (status, _) in errors.items()] == [(1, 403), (2, 400), (3, 400)]
    assert "position" in errors[3][1] and bodies(first) == [(4, "state")]
    for number, name in enumerate("abba"):
        site.server.topic("secret").publish("hidden"), site.server.topic(name).publish(number)
        assert bodies(next(answers)) == [(0 if name == "a" else 4, number)]
    site.server.topic("b").drop()
    assert [(part["at"], part["missed"]) for part in next(answers)["parts"]] == [(4, True)]


@on_shared_stores
def test_a_subscriber_hears_another_process_and_its_logout(new_site, new_server):
    site, other = new_site(hold=2 * PATIENCE, offline_after=4 * PATIENCE), new_server()
    alice, bob = stream(site, "t"), stream(site, "t", user="bob")
    plain = events(get(site, "topic=t"))
    assert next(alice)["login"] != next(bob)["login"]
    other.topic("t").publish(1)
    assert bodies(next(alice)) == bodies(next(bob)) == [(0, 1)] and next(plain).data == "1"
    other.disconnect("alice")
    assert list(alice) == [{"parts": [], "pause": 1}] and list(plain) == []
    other.topic("t").publish(2)
    assert bodies(next(bob)) == [(0, 2)]


@on_both_drivers
def test_a_plain_poll_is_held_and_a_newer_one_releases_it(new_site):
    site = new_site(hold=2 * PATIENCE, offline_after=4 * PATIENCE)
    wanted = {"topic": "t", "since": site.server.topic("t").position()}
    with ThreadPoolExecutor() as pool:
        older = pool.submit(lambda: post(site, wanted).json())
        eventually(lambda: site.server.stats()["held"])
        newer = pool.submit(lambda: post(site, wanted).json())
        assert older.result(PATIENCE)["parts"] == []
        site.server.topic("t").publish(1)
        assert bodies(newer.result(PATIENCE)) == [(0, 1)]


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
@on_both_drivers
def test_a_publish_is_read_once_however_many_subscribe(new_site, monkeypatch):
    site, reads = new_site(), []
    topic, store = site.server.topic("t"), site.server._runtime().store
    streams = [stream(site, {"topic": "t", "since": topic.position()}, run=f"r{n}") for n in range(20)]
    topic.publish(0)
    assert all(any(bodies(answer) for answer in each) for each in streams)

    def counted(update):
        return lambda keys, *rest: reads.append(keys) or update(keys, *rest)

    for name in ("update", "update_each"):
        monkeypatch.setattr(store, name, counted(getattr(store, name)))
    topic.publish(1)
    assert [bodies(next(each)) for each in streams] == [[(0, 1)]] * 20
    assert len(list(filter(None, reads))) < 10


@on_both_drivers
def test_who_may_subscribe(serve, new_site, caplog):
    closed, asked = serve(authenticate=by_header), []
    assert "no may_subscribe" in post(closed, "t", Prefer="wait=0").json()["parts"][0]["error"]
    assert post(closed, "t", user=None).status_code == get(closed, "topic=t", user=None).status_code == 401
    closed.server.may_subscribe(lambda user, topic: 1 / 0)
    assert post(closed, "t").status_code == 500 and "ZeroDivisionError" in caplog.text
    assert get(new_site(), "topic=secret").status_code == 403

    public, anonymous = serve(authenticate=by_header), serve()
    public.server.may_subscribe(public=True)(lambda *arguments: asked.append(arguments) or True)
    anonymous.server.may_subscribe(lambda *arguments: asked.append(arguments) or True)
    for site, user in [(public, "ann"), (public, None), (anonymous, "ann")]:
        assert "position" in post(site, "t", user=user).json()["parts"][0]
    assert asked == [("ann", "t"), (None, "t"), (None, "t")]


@pytest.mark.parametrize("driver", ["asgi"], indirect=True)
def test_the_hook_may_be_async(new_site):
    site = new_site()

    @site.server.may_subscribe
    async def may_subscribe(user, topic):
        return topic == user

    parts = post(site, "alice", "bob").json()["parts"]
    assert {part["at"]: part.get("status") for part in parts} == {0: None, 1: 403}


@on_both_drivers
def test_requests_with_no_login_are_limited(new_site):
    site = new_site(public=True, max_held=4)
    parts = post(site, *map(str, range(12)), user=None).json()["parts"]
    assert sorted(part["at"] for part in parts if "10 subscriptions" in part.get("error", "")) == [10, 11]
    assert "100" in post(site, *map(str, range(101))).json()["error"]
    kinds = []
    for number, user in enumerate([None, None, None, "ann"]):
        kinds.append(post(site, "t", user=user, run=f"r{number}", Accept="text/event-stream"))
    assert ["event-stream" in each.headers["Content-Type"] for each in kinds] == [True, True, False, True]


@on_both_drivers
def test_a_plain_event_stream(new_site):
    site, parser = new_site(), SSEParser()
    topic = site.server.topic("a b", keep=3)
    since = topic.position()
    topic.publish("<b>one</b>\r\n\nid: forged", "html"), topic.publish({"n": 2}), topic.publish("")
    got = events(get(site, f"topic=a+b&since={since}"), parser)
    first, second, third = next(got), next(got), next(got)
    assert [(each.type, each.data) for each in (first, second, third)] == [
        ("html", "<b>one</b>\n\nid: forged"),
        ("message", '{"n":2}'),
        ("message", ""),
    ]
    assert parser.retry == 1000 and third.last_event_id == topic.position()
    topic.publish(4)
    assert next(got).data == "4"
    resumed = events(get(site, f"topic=a+b&since={since}", **{"Last-Event-ID": second.last_event_id}))
    assert [next(resumed).data, next(resumed).data] == ["", "4"]
    late = events(get(site, f"topic=a+b&since={since}&history=1"))
    missed = next(late)
    assert (missed.type, next(late).data) == ("simpleio:missed", "4")
    cut = events(get(site, f"topic=a+b&since={since}", **{"Last-Event-ID": missed.last_event_id}))
    assert next(cut).data == "4"
    for query in ("topic=", "topic=a&topic=b", "topic=a&history=-1", "topic=a&since=1"):
        assert get(site, query).status_code == 400


def test_a_plain_stream_keeps_a_string_as_it_is_but_for_its_line_breaks(new_site):
    site, texts = (
        new_site(),
        [" space", "\ufeffmark", "a\0b", ":colon", "\n", "end\n", "\u2028\x85\x0b", "😀"],
    )
    site.server.topic("t").publish_many([*texts, "a\rb\r\nc", ["\r\n"], None], " an:event")
    got = events(get(site, "topic=t&history=99"))
    for text in [*texts, "a\nb\nc", '["\\r\\n"]', "null"]:
        assert ((event := next(got)).type, event.data) == (" an:event", text)


@on_both_drivers
@pytest.mark.parametrize("options", [{"hold": 0.05}, {"max_held": 0}], ids=["it ends", "it cannot be held"])
def test_a_plain_stream_that_carries_nothing_says_where_to_resume(new_site, options):
    site = new_site(**options)
    response = get(site, "topic=t")
    assert response.headers["Content-Type"] == "text/event-stream"
    assert response.text == f"retry: 1000\nid: {site.server.topic('t').position()}\n\n"


@on_both_drivers
def test_an_event_source_is_never_told_503(new_site, monkeypatch):
    site = new_site()

    def fail(*_):
        raise simpleio.StoreError("away")

    monkeypatch.setattr(site.server._runtime().store, "update", fail)
    assert post(site, "t").status_code == 503
    response = get(site, "topic=t")
    assert (response.status_code, response.text) == (200, "retry: 1000\n")  # a blank line would erase its id


@on_both_drivers
@pytest.mark.parametrize("outage", [sqlite3.OperationalError("locked"), simpleio.StoreError("away")])
def test_an_outage_inside_a_hook_does_not_stop_an_event_source(serve, outage, caplog):
    def fail(*_):
        raise outage

    at_login, at_access = serve(authenticate=fail), serve(authenticate=by_header)
    at_access.server.may_subscribe(fail)
    for site, hook in (at_login, "authenticate"), (at_access, "may_subscribe"):
        refusal, plain = post(site, "t"), get(site, "topic=t")
        assert refusal.status_code == 503 and hook in refusal.text and f"{hook} failed" in caplog.text
        assert (plain.status_code, plain.text) == (200, "retry: 1000\n")


@on_both_drivers
def test_a_subscriber_that_has_stopped_reading_holds_up_nobody(new_site):
    site = new_site()
    topic = site.server.topic("t")
    stuck, since, count = post(site, "t", run="stuck", Accept="text/event-stream"), topic.position(), 0
    for _ in range(20):
        topic.publish("x" * 900_000)
    deadline = time.monotonic() + PATIENCE
    while count < 20 and time.monotonic() < deadline:
        [part] = post(site, {"topic": "t", "since": since}).json()["parts"]
        since, count = part["position"], count + len(part["messages"])
    assert count == 20
    stuck.close()


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_a_damaged_topic_does_not_make_its_subscribers_spin(new_site, tmp_path):
    site = new_site(max_held=0)
    site.server.topic("t").publish(1, key="k")
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as file, file:
        file.execute("DELETE FROM entries")
    answer = post(site, "t").json()
    assert answer["parts"][0]["status"] == 503 and answer["pause"]


def test_only_a_new_refusal_cuts_a_poll_short(new_site, new_client):
    site, errors = new_site(hold=2 * PATIENCE, offline_after=4 * PATIENCE), []
    client = new_client(site.url, headers={"X-User": "alice"}, receive=False, stream=False)
    client.subscribe("secret", print).signals.error.connect(lambda _, error: errors.append(error.status))
    client.connect()
    eventually(lambda: errors == [403] and site.server.stats()["held"])
    time.sleep(0.2)  # for the request that follows the refusal
    before = site.server.stats()["requests"]
    time.sleep(1.2)
    assert site.server.stats()["requests"] <= before + 1 and errors == [403]
