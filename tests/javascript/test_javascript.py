"""The JavaScript client, in Node, against a real server. Its half of each test is in scenarios.mjs."""

import contextlib
import gzip
import io
import json
import shutil
import subprocess
import threading
import time
from pathlib import Path
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

import pytest
import requests
from soak.checker import check
from support import PATIENCE, eventually

import simpleio
from simpleio.server.rules import Timings
from simpleio.testing import FaultyLink

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="node is not installed")

SCENARIOS = Path(__file__).with_name("scenarios.mjs")
COUNT = 10_000


class Threaded(ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def handle_error(self, *_):
        """Connections are cut on purpose."""


class Quiet(WSGIRequestHandler):
    def log_message(self, *_):
        pass


class Site:
    """A server that can be replaced, behind ``proxy``: WSGI middleware that a test may set."""

    def __init__(self, store):
        self.log, self.deliveries, self.accepts = [], [], []
        self.proxy = lambda application, environ, start: application(environ, start)
        self.server = self.new_server(store)
        self.http = make_server("127.0.0.1", 0, self.application, Threaded, Quiet)
        self.url = f"http://127.0.0.1:{self.http.server_port}/"
        threading.Thread(target=self.http.serve_forever, args=[0.02], daemon=True).start()

    def application(self, environ, start):
        environ["wsgi.multithread"] = True  # wsgiref does not know, and the server would hold no poll
        self.accepts.append(environ["HTTP_ACCEPT"])
        return self.proxy(self.server, environ, start)

    def new_server(self, store, **options):
        server = simpleio.Server(
            store, authenticate=lambda request: request.headers.get("X-User"), max_held=50, **options
        )
        server.on("echo")(lambda message: message.body)
        for name in ["number", "push", "outcome", "reject", "retry", "drop"]:
            server.on(name)(getattr(self, name))
        return server

    def number(self, message):
        self.log.append(["handled", "ann", "server", message.body, message.id, 0, 0])
        if message.body % 97 == 0:
            raise simpleio.Reject("a multiple of 97")
        return -message.body

    def push(self, message):
        asked = message.body
        delivery = self.server.send("ann", asked.get("body"), event=asked["event"], ttl=asked.get("ttl"))
        self.deliveries.append(delivery)
        return len(self.deliveries) - 1

    def outcome(self, message):
        error = self.deliveries[message.body].exception(20)
        return error and [type(error).__name__, str(error), getattr(error, "data", None)]

    def drop(self, message):
        return self.server.mailbox("ann").drop(self.deliveries[message.body].id)

    def reject(self, message):
        raise simpleio.Reject("no", data=[1])

    def retry(self, message):
        if message.body == "for ever" or message.attempt == 1:
            raise simpleio.Retry(after=0.05)
        return message.attempt

    def close(self):
        self.server.close()
        self.http.shutdown()
        self.http.server_close()


@pytest.fixture
def site(tmp_path):
    site = Site(f"sqlite:///{tmp_path}/store.db")
    yield site
    site.close()


def node(scenario, url, exit_code=0, **options):
    command = ["node", SCENARIOS, scenario, url, json.dumps(options)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=40)
    assert result.returncode == exit_code, result.stderr
    return result.stdout.splitlines()


def judge(site, lines, senders):
    """``senders`` are those whose deliveries were watched to the end."""
    for sender, receiver in [("ann", "server"), ("server", "ann")]:
        site.log.append(["offered", sender, receiver, 0, COUNT, 0, 0])
        if sender in senders:
            site.log.append(["sent", sender, receiver, 0, COUNT, 0, 0])
    broken, counts = check([*lines, *map(json.dumps, site.log)])
    assert broken == []
    assert (counts["handled"], counts["settled"]) == (2 * COUNT, len(senders) * COUNT)


def test_the_served_module_stands_alone_and_has_the_names_of_its_source(site, tmp_path):
    served = tmp_path / "served.mjs"
    served.write_bytes(requests.get(site.url + "?simpleio.js", timeout=PATIENCE).content)
    assert len(gzip.compress(served.read_bytes())) < 15_000
    node("served", site.url, module=served.as_uri())


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.slow
def test_once_and_in_order_through_a_faulty_link(site, stream):
    deliveries = site.server.send_many("ann", range(COUNT), event="number")
    with FaultyLink(site.url, cut_after=(500, 150_000), late_copies=0.2, seed=1) as link:
        lines = node("flow", link.url, count=COUNT, stream=stream)
        assert link.cuts and link.copies
    for number, delivery in enumerate(deliveries):
        error = delivery.exception(10)
        outcome = type(error).__name__ if error else delivery.result()
        site.log.append(["settled", "server", "ann", number, outcome, 0, 0])
    judge(site, lines, ["ann", "server"])


@pytest.mark.slow
def test_once_and_in_order_across_a_restart(site, tmp_path):
    site.server.close()
    # With so long a slice, `close` waits for the running batch.
    site.server = site.new_server(f"sqlite:///{tmp_path}/store.db", timings=Timings(slice=PATIENCE))
    old = site.server._runtime()
    site.server.send_many("ann", range(COUNT), event="number")
    handled_at_restart = []

    def restart():
        site.server.close()
        handled_at_restart.append(len(site.log))
        site.server = site.new_server(f"sqlite:///{tmp_path}/store.db")

    restarting = threading.Thread(target=restart)

    @site.server.on("number")
    def number(message):
        if message.body == COUNT // 5:
            restarting.start()
            eventually(lambda: old.closed)
        return site.number(message)

    lines = node("flow", site.url, count=COUNT)
    restarting.join()
    assert handled_at_restart[0] < COUNT
    judge(site, lines, ["ann"])


def test_small_messages_with_long_replies_pass_a_link_that_cuts(site):
    site.server.on("long")(lambda message: "x" * message.body)
    with FaultyLink(site.url, cut_after=(300_000, 300_000)) as link:
        node("longReplies", link.url)
        assert link.cuts


@pytest.mark.slow
def test_a_lone_large_message_gets_more_time_once_the_link_has_slowed(site):
    """The client's timers run ten times too fast, so an ordinary request has a second."""

    def link(application, environ, start):
        body = environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
        if b'"slow"' in body:
            time.sleep(1.5)
        return application({**environ, "wsgi.input": io.BytesIO(body)}, start)

    site.server.on()(lambda message: None)
    site.proxy = link
    node("largeOnALinkThatSlows", site.url, stream=False)


def test_long_replies_pass_a_gateway_that_cuts_them_without_a_length(site):
    def gateway(application, environ, start):
        body = b"".join(application(environ, lambda status, headers: start(status, [])))
        yield body[:300_000]

    site.server.on("long")(lambda message: "x" * message.body)
    site.proxy = gateway
    node("longReplies", site.url, stream=False)


@pytest.mark.slow
def test_long_replies_pass_a_gateway_while_acks_keep_passing(site):
    def gateway(application, environ, start):
        head = []
        body = application(environ, lambda *arguments: head.extend(arguments))
        if "text/event-stream" not in environ["HTTP_ACCEPT"] and len(b"".join(body)) > 120_000:
            start("502 Bad Gateway", [])
            return []
        start(*head)
        return body

    def keep_sending(_=None):
        with contextlib.suppress(simpleio.Closed):
            site.server.send("ann", event="tick").add_done_callback(keep_sending)

    site.server.on("long")(lambda message: "x" * message.body)
    site.proxy = gateway
    keep_sending()
    node("longReplies", site.url)


@pytest.mark.parametrize("status", ["408 Request Timeout", "504 Gateway Timeout"])
def test_a_backlog_passes_a_gateway_that_gives_long_requests_up(site, status):
    def gateway(application, environ, start):
        if (length := int(environ["CONTENT_LENGTH"])) < 20_000:
            return application(environ, start)
        environ["wsgi.input"].read(length)
        start(status, [])
        return []

    site.proxy = gateway
    node("backlog", site.url)


def streams(site):
    return sum("text/event-stream" in accept for accept in site.accepts)


@pytest.mark.parametrize(("stream", "expected"), [(True, 1), (False, 0)])
def test_one_stream_carries_a_trickle(site, stream, expected):
    node("trickle", site.url, stream=stream)
    assert streams(site) == expected


@pytest.mark.slow
def test_it_polls_behind_a_buffering_proxy(site):
    site.proxy = lambda application, environ, start: [b"".join(application(environ, start))]
    node("trickle", site.url)
    assert streams(site) == 1


@pytest.mark.parametrize(
    "scenario",
    [
        "badBodies",
        "lossyValues",
        "failingHandlers",
        "passing",
        "logins",
        "removedHandlers",
        "retry",
        "dropped",
        "ttl",
        "clockStep",
        "queueFull",
    ],
)
def test_scenario(site, scenario):
    node(scenario, site.url)


def test_large_integers_stay_exact(site):
    id = 1234567890123456789

    @site.server.on("refuse")
    def refuse(message):
        raise simpleio.Reject("no", data=id)

    node("largeIntegers", site.url)
    assert site.deliveries[0].result(PATIENCE) == id + 1


def test_an_event_target_or_a_response_is_no_reply_unless_it_may_be_data(site):
    node("incidentalReplies", site.url)
    replies = [each.result() for each in site.deliveries if not each.exception(PATIENCE)]
    assert replies == [None, None, None, None, {"dispatchEvent": 1}, 2]


@pytest.mark.slow
def test_published_messages_that_expire_in_the_inbox_are_missed_once(site):
    @site.server.on("publish")
    def publish(message):
        for body, ttl in [("brief", 1), ("brief", 1), ("last", None)]:
            site.server.publish("all", body, ttl=ttl)

    site.server.join("ann", "all")
    site.server.send("ann", "slow")
    node("expiredInTheInbox", site.url)


@pytest.mark.slow
def test_a_waiting_message_that_the_link_cannot_carry_does_not_stop_sending(site):
    site.server.send("ann", "x" * 700_000)
    with FaultyLink(site.url, cut_after=(100_000, 100_000)) as link:
        node("sendingWhileNothingCanBeReceived", link.url)


def test_time_spent_asleep_counts_towards_a_ttl(site, tmp_path, monkeypatch):
    slept, now = tmp_path / "slept", time.time
    monkeypatch.setattr(time, "time", lambda: now() + 30 * slept.exists())
    node("asleep", site.url, slept=str(slept))


@pytest.mark.parametrize(
    ("status", "headers", "body", "message"),
    [
        (401, [], b'{"error": "log in first"}', "HTTP 401: log in first"),
        (302, [("Location", "/login")], b"", "redirected to /login"),
        (200, [("Content-Type", "text/html")], b"<h1>Hotel</h1>", "captive portal"),
        (503, [("Retry-After", "1")], b"", "HTTP 503"),
    ],
)
def test_a_refusal_is_explained_and_outlived(site, status, headers, body, message):
    def refuse_once(application, environ, start):
        if len(site.accepts) > 1:
            return application(environ, start)
        environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
        start(f"{status} Refused", headers)
        return [body]

    site.proxy = refuse_once
    node("refused", site.url, status=status, message=message)


def test_close_tries_at_once_inside_a_backoff(site):
    def refuse_once(application, environ, start):
        if len(site.accepts) > 1:
            return application(environ, start)
        environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
        start("503 Away", [("Retry-After", "300")])
        return [b""]

    site.proxy = refuse_once
    node("closeInABackoff", site.url)


def test_topics_try_at_once_when_the_mailbox_is_back(site):
    site.server.may_subscribe(lambda user, topic: True)
    site.server.topic("news").publish("back")
    node("recoveryEndsABackoff", site.url)


@pytest.mark.slow
def test_a_poll_that_was_dropped_in_silence_is_replaced_once_it_is_behind(site):
    dropped, ended = threading.Event(), threading.Event()

    def drop_the_first_poll(application, environ, start):
        if environ["HTTP_PREFER"] == "wait=0" or dropped.is_set():
            return application(environ, start)
        dropped.set()
        ended.wait(60)
        return []

    site.server.on("held")(lambda message: dropped.wait(PATIENCE))
    site.server.on("outcome")(lambda message: site.deliveries[0].result(PATIENCE))
    site.proxy = drop_the_first_poll
    try:
        node("droppedPoll", site.url, stream=False)  # the poll's own time limit is beyond our patience
    finally:
        ended.set()


def test_a_busy_server_is_asked_with_one_message(site):
    sizes = []

    def busy_twice(application, environ, start):
        body = environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
        request = json.loads(body)
        if request["messages"]:
            sizes.append(len(request["messages"]))
            body = json.dumps({**request, "messages": []}).encode() if len(sizes) <= 2 else body
        return application(
            {**environ, "wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}, start
        )

    site.server.on("slow")(lambda message: None)
    site.proxy = busy_twice
    node("busyServer", site.url)
    assert sizes == [2, 1, 1, 1]


def test_it_connects_through_a_mount_that_redirects(site):
    def mount(application, environ, start):
        if environ["PATH_INFO"] == "/messages/":
            return application(environ, start)
        environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
        start("307 Temporary Redirect", [("Location", "/messages/")])
        return [b""]

    site.proxy = mount
    node("mounted", site.url + "messages")


def test_a_413_fails_only_what_cannot_pass_alone(site):
    def limit(application, environ, start):
        if (size := int(environ["CONTENT_LENGTH"])) < 10_000:
            return application(environ, start)
        environ["wsgi.input"].read(size)
        start("413 Too Large", [])
        return [b""]

    site.proxy = limit
    node("tooLargeForAProxy", site.url)


def firewall(refuses, status=403):
    """A proxy that answers ``status`` if ``refuses(body)``."""

    def proxy(application, environ, start):
        body = environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
        if refuses(body):
            start(f"{status} Refused", [])
            return [b""]
        return application({**environ, "wsgi.input": io.BytesIO(body)}, start)

    return proxy


@pytest.mark.parametrize(
    ("scenario", "status"),
    [
        ("filteredMessages", 403),
        pytest.param("filteredMessages", 406, marks=pytest.mark.slow),
        ("filteredReplies", 403),
        ("filteredInARow", 403),
    ],
)
def test_a_content_filter_fails_only_what_it_refuses(site, scenario, status):
    site.proxy = firewall(lambda body: b"DROP TABLE" in body, status)
    node(scenario, site.url, status=status)


def test_an_expired_login_fails_no_message_and_no_reply(site):
    tries = {"user": 0, "ack": 0}

    def is_expired(body):
        """From the first try of the message or the reply, until each has had five."""
        for each in json.loads(body)["messages"]:
            if each.get("body") == "expire":
                tries[each["type"]] += 1
        return any(tries.values()) and min(tries.values()) < 5

    site.proxy = firewall(is_expired)
    node("expiredLogin", site.url)
    assert min(tries.values()) >= 5
    assert site.deliveries[0].result(10) == "expire"


def test_headers_travel_both_ways(site):
    site.server.on("headers")(lambda message: dict(message.headers))
    delivery = site.server.send("ann", 1, event="any", headers={"tenant": "é😀"})
    node("headers", site.url)
    assert delivery.result(10) == {"tenant": "é😀"}
    assert site.deliveries[0].result(10) == {}


def test_a_message_never_runs_without_its_headers(site):
    def hide_the_offer(application, environ, start):
        return (part.replace(b'"headers"', b'"unknown"') for part in application(environ, start))

    site.proxy = hide_the_offer
    node("headersNotOffered", site.url)


def test_a_wiped_store_is_reported_as_missed(site):
    old = site.server

    @old.on("wipe")
    def wipe(message):
        site.server = site.new_server("memory://")
        threading.Thread(target=old.close).start()

    node("missed", site.url)


def test_close_says_goodbye(site):
    node("closing", site.url)
    assert site.server.online() == []


def test_a_newer_client_with_the_same_id_wins(site):
    node("displaced", site.url, clientId="desk")


@pytest.mark.slow
def test_a_message_that_kills_its_process_is_given_up(site):
    for run in range(4):  # the first death is not counted, since nothing had marked the message
        node("suspect", site.url, exit_code=7, clientId="desk", first=run == 0)
    node("suspect", site.url, clientId="desk", last=True)
