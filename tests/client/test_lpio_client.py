"""The published lpio rules, against a server that has none of our additions."""

import itertools
import threading
import time

import pytest
import responses
from support import PATIENCE, PATIENT_GREETING, Seen, eventually, user, watch

import simpleio
from simpleio.client.timings import Timings


@pytest.fixture
def greeted(scripted, new_client):
    """Makes a connected client. Returns it with its idle poll."""

    def greeted(**options):
        client = new_client(scripted.url, **options).connect()
        scripted.next().reply()
        return client, scripted.next()

    return greeted


def test_headers_and_body(scripted, new_client):
    client = new_client(scripted.url, client_id="abc", params={"a": "b c"}, timings=PATIENT_GREETING)
    delivery = client.send({"n": 1})
    client.connect()
    first = scripted.next()
    first.reply()
    second = scripted.next()
    stream = delivery.id.rpartition(".")[0]
    run = first.json["run"]
    fields = {"client": "abc", "stream": stream, "run": run, "chosen": True}
    assert first.json == {**fields, "window": 0, "messages": []}
    assert second.json == {**fields, "messages": [user(delivery.id, {"n": 1})]}
    for request, wait in [(first, 0), (second, 25)]:
        assert (request.method, request.path) == ("POST", "/messages?a=b+c")
        assert request.headers["Accept"] == "application/json"
        assert request.headers["Content-Type"] == "application/json;charset=UTF-8"
        assert request.headers["Prefer"] == f"wait={wait}"


def test_a_send_aborts_the_idle_poll_and_only_an_ack_confirms_it(scripted, greeted):
    client, poll = greeted()
    called = Seen()
    delivery = client.send("a", callback=called.add)
    carrier = scripted.next()
    assert poll.abandoned and carrier.bodies == ["a"]
    carrier.reply()
    poll = scripted.next()
    assert poll.bodies == [] and not delivery.done()
    client.send("b")
    later = scripted.next()
    assert later.bodies == ["b"]
    later.reply({"type": "ack", "id": delivery.id, "unknown": 1}, unknown=2)
    assert called.wait(1) == [delivery] and delivery.result(0) is None
    assert client.stats()["errors"] == 0


def test_a_server_that_holds_even_the_first_request(scripted, new_client):
    client = new_client(scripted.url).connect()
    first = scripted.next()
    delivery = client.send("a")
    scripted.next().ack()
    assert delivery.result(PATIENCE) is None and first.abandoned


def test_every_message_is_acked_and_a_repeat_is_not_handled_again(scripted, greeted):
    client, poll = greeted()
    got = Seen()
    client.on()(got.body)
    poll.reply(user("x", 1), {"type": "user", "id": "y"})
    scripted.next(lambda request: request.acked == ["x", "y"]).reply(user("x", 1), user("z", 3))
    request = scripted.next(lambda request: "z" in request.acked)
    assert request.json["messages"] == [{"type": "ack", "id": "x"}, {"type": "ack", "id": "z"}]
    assert got == [1, None, 3]


def test_messages_and_acks_return_to_the_front_after_a_failure_or_an_abort(scripted, greeted):
    # A poll that the ack aborts could turn up at any step.
    client, poll = greeted(timings=Timings(linger=PATIENCE))
    client.on()(lambda message: None)
    poll.reply(user("x"))
    scripted.next(lambda request: request.acked)
    client.send("a")
    failing = scripted.next()
    assert (failing.acked, failing.bodies) == (["x"], ["a"])
    client.send("b")
    failing.raw(500)
    retry = scripted.next()
    assert (retry.acked, retry.bodies, retry.headers["Prefer"]) == (["x"], ["a", "b"], "wait=0")
    retry.ack()
    assert scripted.next().json["messages"] == []


def test_an_unacked_message_is_sent_again_less_often_each_time(scripted, greeted):
    client, _ = greeted(ack_timeout=0.1)
    start = time.monotonic()
    delivery = client.send("a")
    times = []
    for _ in range(4):
        request = scripted.next(lambda request: request.bodies)
        assert request.of_type("user") == [user(delivery.id, "a")]
        times.append(request.at - start)
        request.reply()
    times.sort()  # a request that has timed out may be overtaken by the next
    assert all(at >= least for at, least in zip(times, (0, 0.1, 0.3, 0.7), strict=True))
    assert client.stats()["errors"] == 0


def test_a_steady_sender_is_not_starved_by_late_acks_and_never_overlaps(scripted, greeted):
    client, poll = greeted()
    got, overlaps, last, answered = [], [], [poll], set()

    def ack_late(request):
        if request.bodies:
            overlaps.extend(old for old in last if old not in answered and not old.abandoned)
            last[:] = [request]
            time.sleep(0.2)
            got.extend([] if request.abandoned else request.bodies)
            answered.add(request)  # first, since the next request may come before `ack` returns
            request.ack()

    scripted.script = ack_late
    deliveries = []
    while len(deliveries) < 100 or not deliveries[20].done():
        deliveries.append(client.send(len(deliveries)))
        assert len(deliveries) < 1000
        time.sleep(0.01)
    assert client.flush(PATIENCE)
    assert got == list(range(len(deliveries))) and not overlaps


def test_the_delays_and_their_reset(scripted, new_client):
    assert [simpleio.Backoff().delay(n) for n in range(9)] == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10, 10]
    asked = []

    class Noted(simpleio.Backoff):
        def delay(self, attempts):
            asked.append(super().delay(attempts))
            return asked[-1]

    new_client(scripted.url, backoff=Noted()).connect()
    for status in (500, 404, 502, 200, 500):
        scripted.next().raw(status, b'{"messages": []}')
    scripted.next()
    gaps = [b.at - a.at for a, b in itertools.pairwise(scripted.requests)]
    assert asked == [0.1, 0.2, 0.4, 0.1]
    assert all(gap >= delay for gap, delay in zip(gaps, [0.1, 0.2, 0.4, 0, 0.1], strict=True))


@pytest.mark.slow
def test_an_outage_of_thousands_of_attempts(new_client, protocol):
    assert simpleio.Backoff().delay(10**9) == 10
    assert all(5 <= simpleio.Backoff(jitter=0.5).delay(5000) <= 10 for _ in range(100))
    with responses.RequestsMock() as mock:
        method = "POST" if protocol == "lpio" else "GET"
        mock.add(method, "http://127.0.0.1:9/", status=502)
        client = new_client(
            "http://127.0.0.1:9/", protocol=protocol, backoff=simpleio.Backoff(min=1e-6, max=1e-5)
        )
        watch(client.connect(), "error").wait(2000, 60)
        mock.replace(method, "http://127.0.0.1:9/", json={"messages": []})
        client.wait_connected(PATIENCE)
        client.disconnect()


def test_disconnected_after_five_failures_and_never_twice_running(scripted, new_client):
    client = new_client(scripted.url)
    changes = watch(client, "connected", "disconnected")
    client.connect()
    states = []
    request = scripted.next()
    for step in "xxxxxx..xxxx.xxxxxxx.":
        request.reply() if step == "." else request.hang_up()
        request = scripted.next()
        states.append("+" if client.connected else "-")
    assert "".join(states) == "------+++++++++++---+"
    assert changes.wait(3) == ["connected", "disconnected", "connected"]


@pytest.mark.parametrize(
    "body",
    ["<html>Sign in</html>", "", "null", "[]", "{}", '{"messages": [1]}', '{"messages": [{"type": "ack"}]}'],
)
def test_a_200_that_is_not_the_protocol_is_a_failed_attempt(new_client, body):
    with responses.RequestsMock() as mock:
        mock.post("http://127.0.0.1:9/", body=body)
        client = new_client("http://127.0.0.1:9/")
        delivery, seen = client.send(1), watch(client, "connected", "error")
        client.connect()
        assert all(isinstance(error, simpleio.ProtocolError) for error in seen.wait(3))
        assert not delivery.done()
        client.disconnect()


def test_a_malformed_response_loses_nothing(scripted, greeted):
    client, _ = greeted()
    delivery = client.send("a")
    scripted.next().reply({"type": "ack", "id": delivery.id}, {"type": "user", "id": 5})
    retry = scripted.next()
    assert retry.bodies == ["a"] and "messages[1].id" in str(client.stats()["last_error"])


def test_a_413_halves_the_batch_until_one_message_fails_alone(scripted, greeted):
    got = []

    def limit(request):
        if len(request.data) > 5000:
            request.raw(413)
        elif request.bodies:
            got.extend(request.bodies)
            request.ack()

    client, _ = greeted()
    scripted.script = limit
    deliveries = client.send_many([*range(100), "x" * 6000, *range(100, 200)])
    deliveries[-1].result(PATIENCE)
    assert isinstance(deliveries[100].exception(0), simpleio.MessageTooLarge)
    assert got == list(range(200)) and client.connected


def test_a_server_that_never_holds_is_polled_at_a_pace(scripted, new_client):
    # A busy machine must not make them look held.
    scripted.script = lambda request: request.ack()
    client = new_client(scripted.url, timings=Timings(quick=PATIENCE)).connect()
    requests = scripted.requests.wait(7)
    assert requests[6].at - requests[0].at > 1
    assert client.send(1).result(PATIENCE) is None


def test_open_and_reopen_replace_the_idle_request(scripted, greeted):
    client, poll = greeted(backoff=simpleio.Backoff(min=0.2))
    client.open()
    second = scripted.next()
    start = time.monotonic()
    client.reopen()
    assert scripted.next().at - start >= 0.2
    eventually(lambda: poll.abandoned and second.abandoned)
    assert client.stats()["errors"] == 0


def test_a_slow_handler_does_not_hold_back_earlier_acks(scripted, greeted):
    client, poll = greeted()
    finish = threading.Event()
    client.on()(lambda message: message.body and finish.wait(PATIENCE) and None)
    poll.reply(user("quick"), user("slow", True))
    assert scripted.next(lambda request: request.acked).acked == ["quick"]
    finish.set()
