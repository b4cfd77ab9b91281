"""A message does not wait for the batch before it, when the server is far away."""

import threading
import time
from types import SimpleNamespace

import pytest
from support import PATIENCE, PATIENT_GREETING, QUICK, Seen, our_threads

import simpleio
from simpleio.client.mailbox.copies import Copies

ROUND_TRIP = 0.05


class FarServer:
    """Holds each answer to a batch back: for a round trip or, while ``answers`` is clear, until it is set."""

    def __init__(self, server):
        self.server, self.answers = server, threading.Event()
        self.answers.set()
        self.batches = Seen()

    def __call__(self, environ, start_response):
        handled = self.server.stats()["handled"]
        body = self.server(environ, start_response)
        if isinstance(body, list) and self.server.stats()["handled"] > handled:
            self.batches.add(body)
            time.sleep(ROUND_TRIP)
            self.answers.wait(PATIENCE)
        return body


def far_client(stack, on_werkzeug, **options):
    server = simpleio.Server("memory://", authenticate=simpleio.server.anonymous, hold=1)
    far = FarServer(server)
    http = on_werkzeug(far)
    stack.callback(server.close)
    client = simpleio.Client(f"http://127.0.0.1:{http.port}/", backoff=QUICK, **options)
    stack.enter_context(client)
    stack.callback(far.answers.set)
    return far, server, client


def test_later_messages_run_while_the_first_is_unanswered(stack, on_werkzeug):
    # A greeting that ends late would count as a batch.
    far, server, client = far_client(stack, on_werkzeug, timings=PATIENT_GREETING)
    got = Seen()
    server.on()(lambda message: got.body(message) or message.body * 2)
    took = 1
    while took > 0.4:  # a busy machine must not make the link look overloaded
        began = time.monotonic()
        client.send(0).result(PATIENCE)
        took = time.monotonic() - began
    got.clear()
    far.answers.clear()
    deliveries = []
    for number in range(1, 4):
        count = len(far.batches)
        deliveries.append(client.send(number))
        far.batches.wait(count + 1)
    assert got == [1, 2, 3] and not any(each.done() for each in deliveries)
    far.answers.set()
    assert [each.result(PATIENCE) for each in deliveries] == [2, 4, 6]
    assert got == [1, 2, 3]


def test_the_lanes_for_copies_end_with_the_client(stack, on_werkzeug):
    before = our_threads()
    _, server, client = far_client(stack, on_werkzeug)
    server.on()(lambda message: None)
    deadline = time.monotonic() + PATIENCE
    while not (lanes := {each for each in our_threads() - before if "copy" in each.name}):
        assert time.monotonic() < deadline
        client.send()
        time.sleep(0.01)
    assert client.close() == []
    for lane in lanes:
        lane.join(PATIENCE)
        assert not lane.is_alive()


@pytest.mark.slow
def test_slow_handlers_draw_few_copies(running, server, new_client):
    got = Seen()
    server.on()(lambda message: time.sleep(0.04) or got.body(message))
    client = new_client(running.url).connect()
    began = time.monotonic()
    for number in range(60):  # on a timetable: a sender that is slower than the handler needs a request each
        time.sleep(max(0, began + 0.03 * number - time.monotonic()))
        client.send(number)
    assert client.flush(PATIENCE)
    assert got == list(range(60))
    assert client.stats()["requests"] < 60


def test_each_copy_that_falls_short_earns_a_longer_rest():
    sender = SimpleNamespace(size=100, has_unsent=True, streams=SimpleNamespace(replaying=False))
    copies = Copies()
    copies.batch_answered(SimpleNamespace(started=0), ROUND_TRIP)

    def rest_after(all_confirmed, now):
        copies.departed(now)
        copies.ended(all_confirmed, now)
        return copies.ready_at(sender) - now

    assert [rest_after(False, now) for now in (10, 20, 30)] == pytest.approx([0.1, 0.4, 1.6])
    assert [rest_after(True, now) for now in (40, 50)] == pytest.approx([ROUND_TRIP / 5] * 2)
    assert rest_after(False, 60) == pytest.approx(1.6)
