"""OpenTelemetry's SDK with every span sampled, batched and then thrown away."""

from functools import cache
from typing import Any

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

import simpleio.otel


class _Nowhere(SpanExporter):
    def export(self, spans: Any) -> SpanExportResult:
        return SpanExportResult.SUCCESS


@cache
def _providers() -> tuple[TracerProvider, MeterProvider]:
    tracers = TracerProvider()
    tracers.add_span_processor(BatchSpanProcessor(_Nowhere(), max_queue_size=100_000))
    return tracers, MeterProvider([InMemoryMetricReader()])


def switch(on: bool) -> None:
    tracers, meters = _providers()
    if on:
        simpleio.otel.instrument(tracer_provider=tracers, meter_provider=meters)
    else:
        simpleio.otel.uninstrument()
        tracers.force_flush()
