"""The Python client's subscriptions, against real servers."""

import json
import signal
import threading
import time
from dataclasses import dataclass
from functools import partial

import pytest
from peers import by_header
from support import PATIENCE, Seen, eventually, our_threads, skip_client_time, watch

import simpleio
from simpleio.client.timings import Timings
from simpleio.testing import pair

on_both_drivers = pytest.mark.parametrize("driver", ["wsgi", "asgi"], indirect=True)
streamed_or_not = pytest.mark.parametrize("stream", [True, False])


@pytest.fixture
def new_site(serve):
    return partial(serve, prepare=lambda server: server.may_subscribe(lambda user, topic: topic != "secret"))


@pytest.fixture
def site(new_site):
    return new_site()


def listen(client, topic, **options):
    """A subscription, and its bodies and signals in the order in which they came."""
    seen = Seen()
    subscription = client.subscribe(topic, seen.body, **options)
    subscription.signals.missed.connect(lambda _: seen.add("missed"))
    subscription.signals.error.connect(lambda _, error: seen.add(error))
    return subscription, seen


def follow(client, topic, **options):
    """Like `listen`, once it has started."""
    subscription, seen = listen(client, topic, **options)
    client.connect()
    eventually(lambda: subscription.position or seen)
    return subscription, seen


@streamed_or_not
def test_a_backlog_drains_through_a_link_that_cuts_long_responses(site, new_client, new_link, stream):
    bodies = [f"{n:0500}" for n in range(300)]
    site.server.topic("t").publish_many(bodies)
    link = new_link(site.url, cut_after=(30_000, 30_000), seed=1)
    _, seen = follow(new_client(link.url, stream=stream), "t", history=300)
    assert seen.wait(300) == bodies


@on_both_drivers
@streamed_or_not
def test_a_start_has_the_keys_and_the_history_and_then_all_follows_in_order(site, new_client, stream):
    topic = site.server.topic("t")
    topic.publish("state", key="k"), topic.publish_many(["old", "recent"])
    client = new_client(site.url, stream=stream)
    subscription, seen = follow(client, "t", history=1)
    topic.publish_many(range(3))
    eventually(lambda: subscription.position == topic.position())
    assert seen == ["state", "recent", 0, 1, 2]
    _, later = follow(client, "t", since=subscription.position)
    topic.publish(3)
    eventually(lambda: later == [3] and seen[-1] == 3)
    subscription.close()
    topic.drop(), topic.publish("anew", key="k")
    eventually(lambda: later == [3, "missed", "anew"])
    assert seen[-1] == 3 and repr(subscription) == "<Subscription to 't', closed>"


@on_both_drivers
@streamed_or_not
def test_cuts_lose_and_repeat_nothing(site, new_client, new_link, stream):
    link = new_link(site.url, cut_after=(300, 4000), seed=1)
    client = new_client(link.url, stream=stream)
    seen = {name: follow(client, name)[1] for name in "ab"}
    for n in range(0, 60, 3):
        for name in seen:
            site.server.topic(name).publish_many(range(n, n + 3))
        link.cut()
        for each in seen.values():
            each.wait(n + 3)
    assert seen == {"a": list(range(60)), "b": list(range(60))} and link.cuts >= 10


@pytest.mark.parametrize(("store", "gap"), [("sqlite", []), ("memory", ["missed"])], indirect=["store"])
def test_a_restart_gives_missed_only_if_the_store_has_forgotten(new_site, new_client, gap):
    site = new_site()
    _, seen = follow(new_client(site.url), "t")
    site.server.topic("t").publish(1)
    seen.wait(1)
    site.close()
    new_site(port=site.port).server.topic("t").publish(2, key="k")
    assert seen.wait(2 + len(gap)) == [1, *gap, 2]


def test_disconnect_pauses_and_close_ends(site, new_client):
    before, client = our_threads(), new_client(site.url)
    subscription, seen = follow(client, "t")
    assert any("subscribe" in thread.name for thread in our_threads() - before)
    client.disconnect()
    eventually(lambda: not any("subscribe" in thread.name for thread in our_threads() - before))
    site.server.topic("t").publish(1)
    client.connect()
    assert seen.wait(1) == [1] and subscription.position in repr(subscription)
    client.close()
    eventually(lambda: not any("subscribe" in thread.name for thread in our_threads() - before))
    assert "closed" in repr(subscription)
    with pytest.raises(simpleio.Closed):
        client.subscribe("t", print)


def test_close_waits_for_a_running_handler_and_starts_no_other(site, new_client):
    client, began, got = new_client(site.url), threading.Event(), Seen()
    site.server.on()(got.body)
    site.server.topic("t").publish_many([1, 2])

    def slow(message):
        began.set()
        eventually(lambda: "closed" in repr(subscription))
        client.send(message.body)

    subscription = client.subscribe("t", slow, history=2)
    client.connect()
    assert began.wait(PATIENCE) and client.close(PATIENCE) == [] and got == [1]


def test_wait_closed_returns_when_a_handler_closes(site, new_client):
    client, seen = new_client(site.url).connect(), []
    with pytest.raises(TimeoutError, match="not closed"):
        client.wait_closed(0.01)
    site.server.topic("t").publish_many([1, 2])
    client.subscribe("t", lambda message: seen.append(message.body) or client.close(), history=2)
    client.wait_closed(PATIENCE)
    assert seen == [1]


@dataclass
class Point:
    x: int


def test_a_message_that_fails_fires_error_and_the_next_one_runs(site, new_client, caplog):
    client, seen = new_client(site.url), Seen()

    def handle(message):
        seen.add(message.body)
        if message.body.x < 3:
            raise [KeyError, simpleio.Retry, SystemExit][message.body.x]

    site.server.topic("t").publish_many([{"x": 0}, {"x": 1}, {"x": 2}, {"x": "wrong"}, {"x": 3}])
    errors = watch(client.subscribe("t", handle, history=5, body=Point), "error")
    client.connect()
    assert seen.wait(4) == list(map(Point, range(4))) and "topic 't' failed" in caplog.text
    assert list(map(type, errors)) == [KeyError, simpleio.Retry, SystemExit, simpleio.ProtocolError]


def test_a_typed_subscription_hears_that_a_key_has_ended(site, new_client):
    topic = site.server.topic("t")
    _, seen = follow(new_client(site.url), "t", body=int)
    topic.publish(1, key="k")
    seen.wait(1)
    topic.publish(None, key="k"), topic.publish(None)
    assert seen.wait(3)[:2] == [1, None] and isinstance(seen[2], simpleio.ProtocolError)


def test_the_fields_and_that_ttl_is_what_is_left(monkeypatch):
    with pair(user="alice") as (server, client):
        server.may_subscribe(lambda user, topic: user == "alice")
        topic, seen = server.topic("t"), Seen()
        topic.publish(1, "set", key="k", headers={"a": "b"})
        topic.publish(2, ttl=30), topic.publish(3, ttl=10)

        def handle(message):
            if not seen:
                skip_client_time(monkeypatch, 20)
            seen.add(message)

        client.subscribe("t", handle, history=2)
        first, second, third = seen.wait(3)
        assert type(first) is simpleio.TopicMessage and first.headers == {"a": "b"}
        assert (first.topic, first.event, first.key, first.ttl) == ("t", "set", "k", None)
        assert 0 < second.ttl <= 10 and third.ttl == 0


def test_what_has_no_receiver_is_logged(site, new_client, caplog):
    client, topic = new_client(site.url), site.server.topic("t")
    position = topic.position()
    topic.publish(1), topic.drop()
    client.subscribe("t", print, since=position), client.subscribe("secret", print)
    client.connect()
    eventually(lambda: "'t' may have been missed" in caplog.text and "topic 'secret'" in caplog.text)


@streamed_or_not
def test_a_refusal_fires_once_and_is_asked_for_again(site, new_client, stream):
    allowed, asked = {"t"}, Seen()
    site.server.may_subscribe(lambda user, topic: asked.add(topic) or topic in allowed)
    client = new_client(site.url, stream=stream)
    (_, refused), (_, seen) = follow(client, "secret"), follow(client, "t")
    site.server.topic("secret").publish("state", key="k"), site.server.topic("t").publish(1)
    eventually(lambda: client.open() or asked.count("secret") > 4)
    assert seen.wait(1) == [1] and [error.status for error in refused] == [403]
    allowed.add("secret")
    eventually(lambda: client.open() or refused[1:] == ["state"])
    allowed.remove("secret")
    client.open()
    assert refused.wait(3)[2].status == 403


@streamed_or_not
def test_a_change_of_user_gives_missed_and_then_the_keys(new_site, new_client, stream):
    site, user = new_site(authenticate=by_header), {"X-User": "alice"}
    client = new_client(site.url, stream=stream, auth=lambda request: request.headers.update(user) or request)
    site.server.topic("t").publish("state", key="k")
    _, seen = follow(client, "t")
    user["X-User"] = "bob"
    client.disconnect()
    site.server.topic("t").publish("void")
    client.connect()
    assert seen.wait(3) == ["state", "missed", "state"]


def test_no_login_fires_error_once_unless_the_hook_is_public(new_site, new_client):
    site = new_site(authenticate=by_header)
    client = new_client(site.url)
    _, seen = follow(client, "t")
    errors = client.stats()["errors"]
    eventually(lambda: client.stats()["errors"] > errors + 4)
    site.server.topic("t").publish("state", key="k")
    site.server.may_subscribe(public=True)(lambda user, topic: True)
    assert seen.wait(2)[0].status == 401 and seen[1] == "state"


@pytest.mark.parametrize("released", ["0.2"], indirect=True)
def test_an_older_server_gives_an_error_that_says_so(programs, released, new_client):
    code = """
        import simpleio, time
        server = simpleio.Server("memory://", authenticate=simpleio.server.anonymous)
        print(simpleio.serve(server, port=0).url)
        time.sleep(60)
    """
    client = new_client(programs.python(code, env=released).stdout.readline().strip())
    (error,) = follow(client, "t")[1]
    assert isinstance(error, simpleio.ProtocolError) and "too old" in str(error)
    client.wait_connected(PATIENCE)


@pytest.mark.parametrize(
    "answer",
    [
        {"messages": []},
        {"login": "l", "parts": [{"at": 1, "position": "p"}]},
        {"login": "l", "parts": [{}]},
        [],
    ],
)
def test_another_kind_of_answer_is_an_error(scripted, new_client, answer):
    client = new_client(scripted.url)
    (subscription, seen), errors = listen(client, "t"), watch(client, "error")
    client.connect()
    scripted.next(lambda exchange: "subscribe" in exchange.json).raw(200, json.dumps(answer).encode())
    assert isinstance(errors.wait(1)[0], simpleio.ProtocolError) and subscription.position is None
    if "messages" in answer:  # which is plainly another server's
        assert "no topics" in str(seen.wait(1)[0])


def test_a_hundred_share_one_request_and_bad_arguments_are_refused(site, new_client):
    client, seen = new_client(site.url).connect(), Seen()

    async def coroutine(message): ...

    for arguments in [
        ("", print),
        (7, print),
        ("t", None),
        ("t", coroutine),
        ("t", print, 5),
        ("t", print, None, -1),
    ]:
        with pytest.raises((TypeError, ValueError)):
            client.subscribe(*arguments)
    subscriptions = [client.subscribe(f"t{n % 50}", seen.body) for n in range(100)]
    with pytest.raises(simpleio.Error, match="only 100"):
        client.subscribe("more", print)
    eventually(lambda: all(each.position for each in subscriptions) and site.server.stats()["held"] == 2)
    for n in range(50):
        site.server.topic(f"t{n}").publish(n)
    assert sorted(seen.wait(100)) == sorted([*range(50)] * 2)
    subscriptions[0].close()
    client.subscribe("more", print)


@streamed_or_not
def test_a_slow_handler_stops_the_reading(site, new_client, stream):
    client, go, seen, topic = (
        new_client(site.url, stream=stream),
        threading.Event(),
        Seen(),
        site.server.topic("t"),
    )
    since = topic.position()
    topic.publish_many([n, "x" * 100_000] for n in range(300))
    client.subscribe("t", lambda message: go.wait(PATIENCE) and seen.add(message.body[0]), since)
    client.connect()
    eventually(lambda: client.stats()["inbox"] > 40)
    time.sleep(0.3)
    assert client.stats()["inbox"] < 110
    go.set()
    assert seen.wait(300) == list(range(300))


SITE = """
import django.conf, django.core.wsgi, django.urls, flask, simpleio

server = simpleio.Server("memory://", authenticate=simpleio.server.anonymous)
server.may_subscribe(lambda user, topic: True)
server.on()(lambda message: server.topic("t").publish(message.body))

django.conf.settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="key")
on_flask, urlpatterns = flask.Flask("site"), []
for name, stream in [("streams", True), ("polls", False)]:
    on_flask.add_url_rule(f"/{name}", name, simpleio.flask.view(server, stream=stream))
    urlpatterns.append(django.urls.path(name, simpleio.django.view(server, stream=stream)))
on_django = django.core.wsgi.get_wsgi_application()

def hides_its_streams(environ, start_response):
    def start(status, headers):
        return start_response(status, [each for each in headers if each[0] != "X-Accel-Buffering"])
    return server(environ, start)
"""


def requests_for_ten_messages(new_client, url, first_event=PATIENCE):
    """For each of the subscription's requests, whether it asked for a stream."""
    streams = []

    def note(request):
        if "simpleio=subscribe" in request.url:
            streams.append("text/event-stream" in request.headers["Accept"])
        return request

    client = new_client(url, auth=note, timings=Timings(first_event=first_event), receive=False)
    _, seen = follow(client, "t")
    for n in range(10):
        client.send(n)
        seen.wait(n + 1)
    assert seen == list(range(10)) and client.stats()["errors"] == 0
    return streams


@pytest.mark.parametrize("app", ["on_flask", "on_django"])
def test_the_views_with_streams_and_without(programs, new_client, app):
    programs.write("app.py", SITE)
    url = programs.gunicorn(f"app:{app}", "--threads=12", "--keep-alive=60").url
    assert requests_for_ten_messages(new_client, f"{url}streams") == [False, True]
    assert len(requests_for_ten_messages(new_client, f"{url}polls")) > 10


def test_a_proxy_that_buffers_costs_no_message_and_no_error(programs, new_client):
    programs.write("app.py", SITE)
    url = programs.gunicorn("app:hides_its_streams", "--threads=8").url
    gzip = "proxy_http_version 1.1; gzip on; gzip_types *; gzip_proxied any; gzip_min_length 0;"
    streams = requests_for_ten_messages(new_client, programs.nginx(url, gzip), first_event=0.3)
    assert streams.count(True) == 1 and not streams[-1]


def test_a_forked_child_has_no_subscriptions_and_may_make_its_own(site, programs):
    code = """
        import os, queue, sys, simpleio
        client, got = simpleio.Client(sys.argv[1]).connect(), queue.Queue()
        parents = client.subscribe("t", lambda message: got.put(("parent", message.body)))
        got.get()
        if os.fork() == 0:
            client.subscribe("t", lambda message: got.put(("child", message.body)))
            print(got.get())
            client.send()
            print(got.get(), got.empty(), parents)
            parents.close()
            sys.exit()
        os.wait()
        print(got.get())
    """
    site.server.topic("t").publish(1, key="k")
    site.server.on()(lambda message: site.server.topic("t").publish(2))
    out, _ = programs.run(code, site.url)
    assert out.splitlines() == [
        "('child', 1)",
        "('child', 2) True <Subscription to 't', closed>",
        "('parent', 2)",
    ]


def test_a_daemon_that_waits_ends_at_sigterm(site, programs):
    code = """
        import sys, simpleio
        client = simpleio.Client(sys.argv[1])
        client.subscribe("t", lambda message: print(message.body))
        client.connect().wait_closed()
    """
    site.server.topic("t").publish("state", key="k")
    process = programs.python(code, site.url)
    assert process.stdout.readline() == "state\n"
    process.terminate()
    assert process.communicate(timeout=PATIENCE) == ("", "") and process.returncode == -signal.SIGTERM


def test_subscriptions_outlast_a_time_when_no_thread_can_start(site, new_client, monkeypatch):
    topic, refused, start = site.server.topic("t"), Seen(), threading.Thread.start
    client = new_client(site.url)
    _, seen = listen(client, "t", since=topic.position())

    def start_unless_a_lane_asks(thread):
        if threading.current_thread().name == "simpleio-subscribe":
            refused.add(thread.name)
            raise RuntimeError("can't start new thread")
        start(thread)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_unless_a_lane_asks)
        topic.publish(1), client.connect()
        refused.wait(1), topic.publish(2), refused.wait(2)
    topic.publish(3)
    assert seen.wait(3) == [1, 2, 3]


def test_a_position_from_before_missed_cannot_be_saved_after_it(new_site, new_client):
    """It could come to fit again after a restore, and the keys that were forgotten would not follow."""
    running, positions = new_site(), Seen()
    topic = running.server.topic("t")
    topic.publish(1)
    subscription = new_client(running.url).connect().subscribe("t", lambda message: None)
    subscription.signals.missed.connect(lambda each: positions.add(each.position), weak=False)
    eventually(lambda: subscription.position)
    topic.publish(2)
    topic.drop()
    assert positions.wait(1) == [None]
