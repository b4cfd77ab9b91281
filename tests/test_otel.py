"""Traces and metrics, as OpenTelemetry's SDK sees them."""

import asyncio
import gc
import re
import subprocess
import sys
import textwrap
import weakref
from pathlib import Path

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased
from support import eventually

import simpleio
from simpleio import delivery, otel
from simpleio.testing import pair

SETTLED, CONSUMED = "simpleio.settled.messages", "messaging.client.consumed.messages"
NOWHERE = "http://127.0.0.1:9/"  # for clients that never connect


class Seen:
    def __init__(self, sampler=None):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        tracers = TracerProvider(sampler, shutdown_on_exit=False)
        tracers.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = tracers.get_tracer("test")
        meters = MeterProvider([self.reader], shutdown_on_exit=False)
        self.providers = {"tracer_provider": tracers, "meter_provider": meters}

    def spans(self, name, count=1):
        def named():
            return [span for span in self.exporter.get_finished_spans() if span.name == name]

        eventually(lambda: len(named()) >= count)
        assert len(named()) == count
        return named()

    def points(self, name):
        data = self.reader.get_metrics_data()
        scopes = [scope for each in (data.resource_metrics if data else ()) for scope in each.scope_metrics]
        return [
            p for s in scopes for metric in s.metrics if metric.name == name for p in metric.data.data_points
        ]

    def total(self, name, outcome=None):
        return sum(p.value for p in self.points(name) if outcome in (None, p.attributes.get(otel.OUTCOME)))

    def assert_chain(self, *names):
        spans = [self.spans(name)[0] for name in names]
        assert [span.parent.span_id for span in spans[1:]] == [span.context.span_id for span in spans[:-1]]


@pytest.fixture
def seen():
    seen = Seen()
    otel.instrument(**seen.providers)
    yield seen
    otel.uninstrument()


def run(code, **options):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("store", ["memory", "sqlite"], indirect=True)
@pytest.mark.parametrize("way", ["up", "down"])
def test_a_trace_follows_a_message_and_holds_no_secret(seen, new_server, way):
    with pair(new_server(), user="secret-user", client_id="secret-id") as (server, client):

        @(server if way == "up" else client).on("order")
        def order(message):
            with seen.tracer.start_as_current_span("inside"):
                return "secret-reply"

        with seen.tracer.start_as_current_span("root"):
            args = "secret-body", "order"
            sent = client.send(*args) if way == "up" else server.send("secret-user", *args)
        assert sent.result(10) == "secret-reply"
        seen.assert_chain("root", "send order", "process order", "inside")
        seen.assert_chain("send order", "settle order")
    otel.uninstrument()  # which waits for the counts
    assert seen.total("messaging.client.sent.messages") == 1
    assert seen.total(SETTLED, "succeeded") == seen.total(CONSUMED, "handled") == 1
    assert [point.count for point in seen.points("simpleio.delivery.duration")] == [1]
    assert not [span for span in seen.exporter.get_finished_spans() if "secret" in span.to_json()]


@pytest.mark.parametrize("driver", ["asgi"], indirect=True)
def test_an_async_handler_and_what_it_sends_are_in_the_trace(seen, running, new_client):
    @running.server.on("ask")
    async def ask(message):
        await asyncio.sleep(0)
        await running.server.asend(message.user, event="tell")

    client = new_client(running.url).connect()
    client.send(event="ask").result(10)
    assert client.receive(10).event == "tell"
    seen.assert_chain("send ask", "process ask", "send tell", "receive")


def test_batches_and_publishes(seen):
    with pair(user="ann") as (server, client):
        client.on("news")(lambda message: None)
        server.on("many")(lambda message: None)
        server.join("ann", "all")
        assert server.publish("all", event="news") == []
        client.send_many([1, 2, 3], "many")
        server.send_many("ann", [1, 2])
        seen.assert_chain("send news", "process news")
        (batch,) = seen.spans("send many")
        children = seen.spans("process many", 3) + seen.spans("settle many", 3)
    assert {span.parent.span_id for span in children} == {batch.context.span_id}
    eventually(lambda: seen.total("messaging.client.sent.messages") == 6)


def test_a_trace_survives_in_the_outbox(seen, running, new_client, tmp_path):
    running.server.on("kept")(lambda message: None)
    first = new_client(running.url, outbox=tmp_path / "outbox")
    first.send(event="kept")
    first.close(0)
    assert new_client(running.url, outbox=tmp_path / "outbox").connect().flush(10)
    seen.assert_chain("send kept", "process kept")
    settled = seen.spans("settle kept", 2)
    assert [span.attributes[otel.OUTCOME] for span in settled] == ["closed", "succeeded"]
    assert settled[0].parent.span_id == settled[1].parent.span_id


def test_a_peer_without_headers_still_gets_the_message(seen):
    with pair(protocol="simpleio") as (server, client):
        server.on()(lambda message: None)
        client.send(1).result(10)
        seen.spans("process")


def test_outcomes(seen, new_client):
    idle = new_client(NOWHERE)
    assert idle.send().cancel()
    assert isinstance(idle.send(ttl=0.01).exception(10), simpleio.Expired)
    with pair(user="ann") as (server, client):

        @client.on("fussy")
        def fussy(message):
            raise simpleio.Retry(0.01) if message.attempt == 1 else simpleio.Reject("secret")

        assert isinstance(server.send("ann", event="fussy").exception(10), simpleio.RemoteError)
        server.send("ann", event="unknown")
        expected = {SETTLED: ["cancelled", "expired", "refused"], CONSUMED: ["retried", "refused", "passed"]}
        eventually(lambda: all(seen.total(name, each) == 1 for name in expected for each in expected[name]))
    (span,) = seen.spans("settle fussy")
    assert not span.status.is_ok
    assert "secret" not in span.to_json()


def test_a_failed_attempt_has_the_type_of_its_error(seen):
    with pair() as (server, client):

        @server.on("divide", body=int, retry_on=OSError)
        def divide(message):
            if message.body == 2 and message.attempt == 1:
                raise ConnectionError
            return 1 / message.body

        for sent in client.send_many([0, 1, 2, "three"], "divide"):
            sent.exception(10)
    otel.uninstrument()
    expected = {
        ("handled", None),
        ("refused", "ZeroDivisionError"),
        ("refused", "ProtocolError"),
        ("retried", "ConnectionError"),
    }
    for found in (
        seen.points("messaging.process.duration"),
        seen.points(CONSUMED),
        seen.spans("process divide", 5),
    ):
        assert {
            (each.attributes[otel.OUTCOME], each.attributes.get("error.type")) for each in found
        } == expected


def test_labels_are_bounded(seen):
    events = [f"e{number}" for number in range(otel.MAX_EVENTS + 3)]
    with pair() as (server, client):
        server.on()(lambda message: None)
        for event in events:
            client.send(event=event)
        assert client.flush(10)
    eventually(lambda: seen.total(SETTLED) == seen.total(CONSUMED) == len(events))
    assert {point.attributes[otel.EVENT] for point in seen.points(SETTLED)} == {*events[:-3], "(other)"}
    assert {point.attributes[otel.EVENT] for point in seen.points(CONSUMED)} == {"(other)"}


def test_a_dropped_delivery_is_freed_and_its_failure_is_counted_and_logged(seen, caplog, monkeypatch):
    monkeypatch.setattr(delivery, "MAX_FOLLOWED", 2)
    with pair(user="ann") as (server, client):
        dropped = [weakref.ref(server.send("ann", event="job")) for _ in range(3)]
        assert [each() for each in dropped] == [None] * 3
        client.on("job")(lambda message: 1 / 0)
        eventually(lambda: seen.total(SETTLED, "refused") == 2)
        eventually(lambda: "nobody read why" in caplog.text)


def test_a_clients_unread_failure_is_logged_and_callbacks_keep_their_order(seen, caplog):
    with pair() as (server, client):
        client.send(event="unknown")
        eventually(lambda: "nobody read why" in caplog.text)
        server.on()(lambda message: message.body)
        order = []
        for number in range(50):
            client.send(number, callback=lambda sent: order.append(sent.result()))
        eventually(lambda: len(order) == 50)
    assert order == list(range(50))


def test_gauges_cover_what_was_made_earlier_and_follow_the_latest_call(new_client, stack, monkeypatch):
    monkeypatch.setattr("simpleio.observer._gauged", set())  # what earlier tests left may go at any moment
    seen, client = Seen(), new_client(NOWHERE)
    stack.callback(otel.uninstrument)
    server, _ = stack.enter_context(pair())
    held = server.send("nobody")
    client.send_many([1, 2])
    otel.instrument(**seen.providers)
    otel.uninstrument()
    assert seen.points("simpleio.client.queue") == []
    otel.instrument(**seen.providers)
    otel.instrument(**Seen().providers)
    eventually(lambda: seen.total("simpleio.server.held") >= 1)
    queued, unsettled = seen.total("simpleio.client.queue"), seen.total("simpleio.server.unsettled")
    client.close(0)
    server.close()
    assert held.exception(10)
    assert seen.total("simpleio.client.queue") == queued - 2
    assert seen.total("simpleio.server.unsettled") == unsettled - 1


def test_gauges_do_not_hold_a_client(seen):
    runtime = weakref.ref(simpleio.Client(NOWHERE)._runtime())
    eventually(lambda: gc.collect() >= 0 and runtime() is None)


def test_a_store_error_is_counted(seen, new_server, monkeypatch):
    def fail(*_):
        raise simpleio.StoreError("the disk is full")

    server = new_server()
    monkeypatch.setattr(type(server._runtime().store), "update", fail)
    with pytest.raises(simpleio.StoreError):
        server.send("ann")
    assert seen.total("simpleio.store.errors") == 1
    assert seen.spans("send")[0].attributes["error.type"] == "StoreError"


def test_nothing_is_imported_unasked_and_a_forked_child_has_its_own_levels():
    run(f"""
        import os, sys, simpleio, simpleio.testing
        from simpleio import observer
        with simpleio.testing.pair() as (server, client):
            server.on()(lambda message: 1)
            client.send().result(10)
        assert not [name for name in sys.modules if "opentelemetry" in name]
        simpleio.otel.instrument()
        client = simpleio.Client({NOWHERE!r})
        client.send_many([1, 2])
        if os.fork() == 0:
            client.send()
            os._exit(observer.total("client.queue"))
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 1
        client.close(0)
    """)


def test_the_example_in_the_docs_serves_prometheus():
    page = (Path(__file__).parents[1] / "docs/monitoring.rst").read_text()
    example = textwrap.dedent(re.search(r"python\n\n(.*?)\n\n(?=\S)", page, re.DOTALL)[1])
    scrape = """
        def input(_):
            import http.client
            simpleio.otel.uninstrument()
            connection = http.client.HTTPConnection("127.0.0.1", httpd.server_port)
            connection.request("GET", "/metrics")
            print(connection.getresponse().read().decode())
    """
    shown = run(
        textwrap.dedent(scrape) + example.replace("start_http_server(9464", "httpd, _ = start_http_server(0")
    )
    assert re.search(r'simpleio_settled_messages_total\{.*simpleio_outcome="succeeded".*\} 1', shown)
    assert "simpleio_delivery_duration_seconds_bucket" in shown


def test_a_topics_handler_is_traced_and_counted(seen):
    with pair() as (server, client):
        server.may_subscribe(lambda user, topic: True)
        server.topic("t").publish_many([1, 0], "tick")
        client.subscribe("t", lambda message: 1 / message.body, history=2)
        good, bad = seen.spans("process", 2)
    assert good.parent.span_id == seen.spans("send tick")[0].context.span_id
    assert bad.attributes["error.type"] == "ZeroDivisionError"
    eventually(lambda: (seen.total(CONSUMED, "handled"), seen.total(CONSUMED, "refused")) == (1, 1))


def test_a_trace_follows_a_job_and_its_worker_measures_it(seen):
    with pair() as (server, client):
        server.may_work(lambda user, queue: True)
        queue = server.queue("gpu")
        with seen.tracer.start_as_current_span("root"):
            jobs = queue.submit_many(["done", "fails", "retries", "lasts", "waits", "waits"])

        @client.work("gpu")
        def run(job):
            if job.body == "lasts":
                with seen.tracer.start_as_current_span("inside"):
                    job.sleep(60)
            elif job.body != "done":
                raise KeyError if job.body == "fails" else simpleio.Retry(60)

        eventually(lambda: jobs[3].status().state == "running" and server.stats()["held"] == 2)
        (depth,) = seen.points("simpleio.jobs.waiting")
        assert (depth.value, depth.attributes[otel.EVENT]) == (2, "gpu")
        client.close(0.2)
        runs = seen.spans("process gpu", 4)
        assert [run.attributes[otel.OUTCOME] for run in runs] == [
            "handled",
            "refused",
            "retried",
            "interrupted",
        ]
        assert runs[1].attributes["error.type"] == "KeyError"
        seen.assert_chain("root", "send gpu")
        assert {run.parent.span_id for run in runs} == {seen.spans("send gpu")[0].context.span_id}
        assert seen.spans("inside")[0].parent.span_id == runs[3].context.span_id
        (wait,) = seen.points("simpleio.job.wait")
        assert wait.count == sum(each.count for each in seen.points("messaging.process.duration")) == 4
        assert wait.sum > 0 and not seen.points("simpleio.jobs.waiting")


def test_messages_that_are_not_sampled_have_no_spans_and_are_all_measured():
    seen = Seen(ParentBased(ALWAYS_OFF))
    otel.instrument(**seen.providers)
    try:
        with pair() as (server, client):
            server.on("order")(lambda message: None)
            for sent in [client.send(number, "order") for number in range(300)]:
                sent.result(10)
    finally:
        otel.uninstrument()
    assert [seen.total(name) for name in ("messaging.client.sent.messages", SETTLED, CONSUMED)] == [300] * 3
    for name in "simpleio.delivery.duration", "messaging.process.duration":
        assert [point.count for point in seen.points(name)] == [300]
    assert not seen.exporter.get_finished_spans()
