"""The lanes, the transport, the backoff and the fallback from streams serve a core that is no mailbox's."""

import threading
from enum import Enum

import pytest
from support import PATIENCE, Seen, eventually

import simpleio
from simpleio.client.http.endpoint import Endpoint
from simpleio.client.http.lanes import Hooks, Lanes
from simpleio.client.http.transport import Transport
from simpleio.client.link.calls import NEVER, HttpCall
from simpleio.client.link.polling import Polling
from simpleio.client.link.retry import RetryState
from simpleio.client.timings import Timings
from simpleio.protocol.wire import Encoded

Lane = Enum("Lane", {"LISTEN": "listen", "WATCH": "watch"})
STREAM_HEAD = b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"


class Listener:
    """Holds one request open, and reports each body or error."""

    def __init__(self, timings):
        self.flying = {}
        self.retry, self.polling = RetryState(simpleio.Backoff(min=0.2), 5), Polling(35, timings)

    def ready_at(self, lane):
        return NEVER if lane is Lane.WATCH or self.flying else max(self.retry.retry_at, self.polling.next_at)

    def abort_at(self):
        return self.polling.late_at

    def begin(self, lane, now):
        streams = self.polling.fallback.allows(now)
        call = self.flying[lane] = HttpCall(now, self.retry.round, 35, self.polling.hold(now), streams, 0)
        self.polling.begin(call)
        return call

    def _end(self, call, now):
        if was_flying := call in self.flying.values():
            self.flying.clear()
            self.polling.end(now)
        return was_flying

    def succeeded(self, call, body, now):
        if self._end(call, now):
            self.retry.succeed()
            self.polling.answered(call, now, had_cause=True, is_ours=True)
            return body

    def streamed(self, call, body, now):
        self.retry.succeed()
        self.polling.event(now, has_news=True)
        return body

    def stream_ended(self, call, now):
        if self._end(call, now):
            self.polling.stream_ended(call, now)

    def failed(self, call, error, now, left=True):
        if self._end(call, now):
            self.polling.failed(call, error, now, left=left)
            self.retry.fail(error, call.round, now)
            return error

    timed_out = failed

    def abort(self, call, now):
        self.polling.abort(now)
        self._end(call, now)


@pytest.fixture
def listen(scripted, stack):
    def listen(**timings):
        options = dict.fromkeys(["headers", "params", "auth", "cookies", "cert", "proxies"])
        endpoint, timings = Endpoint(scripted.url, verify=True, **options), Timings(**timings)
        lock, got = threading.RLock(), Seen()

        def report(news):
            if news is not None:
                got.add(news)
            lanes.kick()

        def stop():
            with lock:
                lanes.stop()
            for thread in lanes.threads:
                thread.join(PATIENCE)
                assert not thread.is_alive()

        hooks = Hooks(
            connect=lambda: Transport(endpoint, endpoint.new_jar(), 35, 1000, timings),
            prepare=lambda now: False,
            began=lambda call: None,
            report=report,
            encode=lambda call: Encoded(None, "feed=news"),
            decode=lambda call, data: data,
            after_report=lambda: None,
            recover=got.add,
        )
        lanes = Lanes(Listener(timings), lock, hooks, list(Lane))
        stack.callback(stop)
        with lock:
            lanes.start()
        return got

    return listen


def test_events_come_one_by_one_and_a_cut_is_retried_after_the_backoff(scripted, listen):
    got, first = listen(first_event=PATIENCE), scripted.next()
    first.socket.sendall(STREAM_HEAD + b"data: one\n\n")
    assert got.wait(1) == [b"one"] and first.path.endswith("?feed=news")
    first.socket.sendall(b"data: tw")
    first.hang_up()
    second = scripted.next()
    assert isinstance(got[1], simpleio.TransportError) and second.at - first.at >= 0.2
    assert "text/event-stream" in second.headers["Accept"]


def test_a_stream_that_is_held_back_gives_way_to_plain_polls(scripted, listen):
    got = listen(first_event=0.3)
    plain = scripted.next(lambda request: request.headers["Accept"] == "application/json")
    plain.raw(200, b"one")
    assert got.wait(1) == [b"one"] and "text/event-stream" in scripted.requests[0].headers["Accept"]
    eventually(lambda: scripted.requests[0].abandoned)
