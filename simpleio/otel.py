"""Traces and metrics for OpenTelemetry. It needs the ``otel`` extra, and nothing else here imports it.

A message's ``send`` span ends when the call returns. Its ``settle`` span is made afterwards, from a small
note, so that no span stays open for as long as a message may wait. Deliveries are settled under locks and an
exporter may block, so those notes are written out by a thread of their own, apart from users' callbacks.
That thread also adds up the counts of a burst, because one measurement costs the SDK as much as a message.

Invariant: nothing that a peer chooses becomes a label or a span's name, and no body, user, id, channel or
error text is recorded at all.
"""

import atexit
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any, TypeVar

try:
    from opentelemetry import context, metrics, propagate, trace
except ImportError as error:
    raise ImportError("simpleio.otel needs OpenTelemetry: install simpleio-messaging[otel]") from error

from . import observer
from ._system.process import PerProcess
from ._system.threads import Dispatcher
from .delivery import Delivery
from .errors import Retry
from .observer import Follower, Headers, Side
from .protocol.headers import TRACING, checked
from .protocol.messages import PASSED, Ack, Failure

__all__ = ["instrument", "uninstrument"]

T = TypeVar("T")

MAX_EVENTS = 100  # names that get a label of their own, among those sent and among those handled
TRACEPARENT_LENGTH = 55
NO_EVENT, OTHER_EVENT = "(none)", "(other)"
EVENT, OPERATION, OUTCOME = "messaging.destination.name", "messaging.operation.name", "simpleio.outcome"
BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 3600, 86_400)
GAUGES = {
    "client.queue": ("{message}", "Messages that clients have queued, and that are not yet confirmed."),
    "client.inbox": ("{message}", "Messages that clients have received, and not yet handled."),
    "server.unsettled": ("{message}", "Unsettled deliveries that the program holds or waits for."),
    "server.held": ("{request}", "Requests that are being held until there is news."),
}

_NO_CONTEXT = context.Context()


def instrument(
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> None:
    """Trace and measure every client and server of this process, whether made before or after the call.

    The providers default to OpenTelemetry's global ones. It does not block, and forked children inherit
    it. A second call does nothing: to change providers, call `uninstrument` first.
    """
    if observer.current is None:
        observer.current = _Telemetry(tracer_provider, meter_provider)
        atexit.unregister(_write_notes)
        atexit.register(_write_notes)  # after the providers' own hooks, so that it runs before them


def uninstrument() -> None:
    """Stop tracing and measuring. It blocks while the outcomes that are known are given to the providers.

    Messages that are under way still report theirs. Without `instrument`, it does nothing.
    """
    observer.current = None
    _write_notes()


class _About:
    """The labels of a measurement, and the name and attributes of a span. Get one from `_about`."""

    def __init__(self, side: Side, event: str, operation: str, outcome: str = "", error: str = "") -> None:
        self.labels = {"messaging.system": "simpleio", "simpleio.side": side, EVENT: event}
        if outcome:
            self.labels[OUTCOME] = outcome
        if error:
            self.labels["error.type"] = error
        self.name = operation if event in (NO_EVENT, OTHER_EVENT) else f"{operation} {event}"
        self.attributes = {**self.labels, OPERATION: operation, "messaging.operation.type": operation}
        if operation not in ("", "settle"):
            self.labels[OPERATION] = operation


_about = lru_cache(maxsize=1024)(_About)


class _Notes:
    """Work that was noted under a lock, and is done outside it."""

    def __init__(self) -> None:
        self._actions: deque[Callable[[], None]] = deque()
        self._counts: deque[tuple[metrics.Counter, _About, int]] = deque()
        self._dispatcher = Dispatcher()
        self._writing = threading.RLock()
        self._scheduled = False

    def add(self, action: Callable[[], None]) -> None:
        self._actions.append(action)
        self._schedule()

    def count(self, counter: metrics.Counter, about: "_About", amount: int = 1) -> None:
        self._counts.append((counter, about, amount))
        self._schedule()

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            try:
                self._dispatcher.submit(self.write)
            except BaseException as error:
                self._scheduled = False
                if not isinstance(error, RuntimeError):  # no thread can start, which must not fail a send
                    raise

    def write(self) -> None:
        with self._writing:
            self._scheduled = False
            totals = Counter[tuple[metrics.Counter, _About]]()
            for counter, about, amount in _drain(self._counts):
                totals[counter, about] += amount
            for (counter, about), total in totals.items():
                counter.add(total, about.labels)
            for action in _drain(self._actions):
                action()


def _drain(queue: deque[T]) -> Iterator[T]:
    """What is in it now. Whatever comes later has scheduled a write of its own."""
    for _ in range(len(queue)):
        if queue:
            yield queue.popleft()


_notes = PerProcess(_Notes)


def _write_notes() -> None:
    _notes.get().write()


class _Events:
    """Gives the first `MAX_EVENTS` names a label each, and the rest one between them."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    def label(self, event: str | None, trusted: bool = True) -> str:
        if event is None:
            return NO_EVENT
        if trusted and len(self._known) < MAX_EVENTS:
            self._known.add(event)
        return event if trusted and event in self._known else OTHER_EVENT


class _Telemetry:
    """The `observer.Observer`."""

    def __init__(self, tracers: trace.TracerProvider | None, meters: metrics.MeterProvider | None) -> None:
        self.meter_provider = meters
        self._tracer = trace.get_tracer("simpleio", tracer_provider=tracers)
        self._sent_events, self._handled_events = _Events(), _Events()
        meter = metrics.get_meter("simpleio", meter_provider=meters)
        histogram = partial(meter.create_histogram, unit="s", explicit_bucket_boundaries_advisory=BUCKETS)
        counter = partial(meter.create_counter, unit="{message}")
        self._sent = counter("messaging.client.sent.messages", description="Messages sent or published.")
        self._settled = counter("simpleio.settled.messages", description="Sent messages, by how they ended.")
        self._consumed = counter("messaging.client.consumed.messages", description="Messages that came in.")
        self._delivering = histogram("simpleio.delivery.duration", description="From a send to its outcome.")
        self._handling = histogram("messaging.process.duration", description="Time spent in a handler.")
        self._waiting = histogram("simpleio.job.wait", description="From when a job is due to its claim.")
        depths = partial(self._observe_depths, meters)
        meter.create_observable_gauge("simpleio.jobs.waiting", [depths], "{job}", "Due jobs in a queue.")
        self._store_errors = meter.create_counter("simpleio.store.errors", "{error}", "Failures of a store.")
        for level, (unit, description) in GAUGES.items():
            callback = partial(_observe, level, meters)
            meter.create_observable_gauge(f"simpleio.{level}", [callback], unit, description)

    def send(self, side: Side, event: str | None, headers: Headers, send: Callable[[Headers], T]) -> T:
        made: T = self._send(side, event, headers, send, _deliveries_in)
        return made

    def publish(self, event: str | None, headers: Headers, publish: Callable[[Headers], T], count: int) -> T:
        return self._send("server", event, headers, publish, lambda _: [None] * count)

    def _send(
        self,
        side: Side,
        event: str | None,
        headers: Headers,
        send: Callable[[Headers], T],
        messages_in: Callable[[T], list[Delivery | None]],
    ) -> T:
        label = self._sent_events.label(event)
        about, parent = _about(side, label, "send"), context.get_current()
        if headers and "traceparent" in headers:  # as when a message is relayed
            parent = propagate.extract(headers, parent)
        began = time.time_ns()
        span = self._start(about, trace.SpanKind.PRODUCER, parent, began)
        try:
            result = send(_with_context(headers, trace.set_span_in_context(span, parent)))
        except BaseException as error:
            _mark_failed(span, type(error).__name__)
            self._sent.add(1, _about(side, label, "send", "", type(error).__name__).labels)
            raise
        else:
            made = messages_in(result)  # None stands for a published message, which has no delivery
            if len(made) != 1:
                span.set_attribute("messaging.batch.message_count", len(made))
            _notes.get().count(self._sent, about, len(made))
            follower = partial(self._note_outcome, side, label, _if_traced(span.get_span_context()), began)
            for each in made:
                if each is not None:
                    each._follow(follower)
            return result
        finally:
            span.end()

    def restored(self, event: str | None, headers: Headers) -> Follower:
        sender = trace.get_current_span(_context_of(headers)).get_span_context()
        return partial(self._note_outcome, "client", self._sent_events.label(event), _if_traced(sender), None)

    def _note_outcome(
        self, side: Side, label: str, sender: trace.SpanContext | None, began: int | None, outcome: str
    ) -> None:
        notes, about = _notes.get(), _about(side, label, "settle", outcome)
        notes.count(self._settled, about)
        notes.add(partial(self._write_outcome, about, sender, began, time.time_ns()))

    def _write_outcome(
        self, about: _About, sender: trace.SpanContext | None, began: int | None, ended: int
    ) -> None:
        parent = _NO_CONTEXT
        if sender is not None:
            parent = trace.set_span_in_context(trace.NonRecordingSpan(sender), parent)
        start = ended if began is None else min(began, ended)
        if began is not None:
            self._delivering.record((ended - start) / 1e9, about.labels, parent)
        if sender is not None:
            span = self._start(about, trace.SpanKind.CLIENT, parent, start)
            if (outcome := about.labels[OUTCOME]) not in ("succeeded", "cancelled"):
                _mark_failed(span, outcome)
            span.end(ended)

    def handle(self, side: Side, event: str | None, has_handler: bool, headers: Headers) -> "_ObservedRun":
        label, parent = self._handled_events.label(event, has_handler), _context_of(headers)
        request = trace.get_current_span().get_span_context()  # the web framework's span, if there is one
        links = [trace.Link(request)] if request.is_valid else []
        about = _about(side, label, "process")
        span = self._start(about, trace.SpanKind.CONSUMER, parent, time.time_ns(), links)
        inside = trace.set_span_in_context(span, parent)
        return _ObservedRun(inside, partial(self._handled, span, inside, side, label))

    def work(self, queue: str, headers: Headers, waited: float) -> "_ObservedRun":
        self._waiting.record(waited, _about("client", self._handled_events.label(queue), "").labels)
        return self.handle("client", queue, True, headers)

    @staticmethod
    def _observe_depths(provider: object, _: metrics.CallbackOptions) -> list[metrics.Observation]:
        depths = observer.waiting() if _is_in_use(provider) else {}
        return [
            metrics.Observation(depth, _about("client", name, "").labels) for name, depth in depths.items()
        ]

    def _handled(
        self,
        span: trace.Span,
        inside: context.Context,
        side: Side,
        label: str,
        result: Ack | Retry | None,
        seconds: float,
    ) -> None:
        outcome, error_type = _outcome_of(result), _error_type_of(result)
        about = _about(side, label, "process", outcome, error_type or "")
        if error_type is not None:
            _mark_failed(span, error_type)
        if outcome != "passed":  # those are all reported to `passed`
            _notes.get().count(self._consumed, about)
        self._handling.record(seconds, about.labels, inside)
        span.set_attribute(OUTCOME, outcome)
        span.end()

    def passed(self, count: int) -> None:
        _notes.get().count(self._consumed, _about("client", OTHER_EVENT, "process", "passed"), count)

    def received(self, event: str | None, headers: Headers) -> None:
        label = self._handled_events.label(event, trusted=False)
        _notes.get().count(self._consumed, _about("client", label, "receive", "handled"))
        about = _about("client", label, "receive")
        self._start(about, trace.SpanKind.CLIENT, _context_of(headers), time.time_ns()).end()

    def store_failed(self, damaged: bool) -> None:
        self._store_errors.add(1, {"error.type": "damaged" if damaged else "failing"})

    def _start(
        self,
        about: _About,
        kind: trace.SpanKind,
        parent: context.Context,
        start: int,
        links: list[trace.Link] | None = None,
    ) -> trace.Span:
        return self._tracer.start_span(about.name, parent, kind, about.attributes, links, start)


class _ObservedRun:
    """The `observer.ObservedRun`."""

    def __init__(self, inside: context.Context, report: Callable[[Ack | Retry | None, float], None]) -> None:
        self._inside = inside
        self._report = report
        self._began = time.perf_counter()

    @contextmanager
    def active(self) -> Iterator[None]:
        token = context.attach(self._inside)
        try:
            yield
        finally:
            context.detach(token)

    def end(self, result: Ack | Retry | None) -> None:
        self._report(result, time.perf_counter() - self._began)


def _if_traced(sender: trace.SpanContext) -> trace.SpanContext | None:
    """None if the sampler has turned this send down. Its outcome is then only measured."""
    return sender if sender.trace_flags.sampled or not sender.is_valid else None


def _deliveries_in(result: Any) -> list[Delivery | None]:
    return result if isinstance(result, list) else [result]


def _outcome_of(result: Ack | Retry | None) -> str:
    if result is None:
        return "interrupted"
    if isinstance(result, Retry):
        return "retried"
    if result.outcome == PASSED:
        return "passed"
    return "handled" if result.error is None else "refused"


def _error_type_of(result: Ack | Retry | None) -> str | None:
    """None unless the attempt failed. A `Retry` is a failure only if an exception caused it."""
    if result is None:
        return "interrupted"
    if isinstance(result, Retry):
        return None if result.__cause__ is None else type(result.__cause__).__name__
    return result.cause.__name__ if isinstance(result, Failure) else None


def _is_in_use(provider: object) -> bool:
    """A gauge cannot be removed, so it is silent while its provider is not the one in use."""
    telemetry = observer.current
    return isinstance(telemetry, _Telemetry) and telemetry.meter_provider is provider


def _observe(level: str, provider: object, _: metrics.CallbackOptions) -> list[metrics.Observation]:
    total = observer.total(level) if _is_in_use(provider) else None
    return [] if total is None else [metrics.Observation(total)]


def _mark_failed(span: trace.Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR)


def _context_of(headers: Headers) -> context.Context:
    return propagate.extract(headers or {}, _NO_CONTEXT)


def _with_context(headers: Headers, inside: context.Context) -> Headers:
    """Adds only the headers that every peer tolerates, and only if they fit: tracing must not fail a send."""
    carrier: dict[str, str] = {}
    propagate.inject(carrier, inside)
    if not headers and len(carrier) == 1 and len(carrier.get("traceparent", "")) == TRACEPARENT_LENGTH:
        return carrier
    for name in sorted(TRACING.intersection(carrier), key=lambda name: name != "traceparent"):
        with suppress(ValueError):
            headers = checked({**(headers or {}), name: carrier[name]})
    return headers
