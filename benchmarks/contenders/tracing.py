"""OpenTelemetry's SDK with the sampled spans batched and then thrown away."""

from functools import cache
from typing import Any

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

import simpleio.otel


class _Nowhere(SpanExporter):
    def export(self, spans: Any) -> SpanExportResult:
        return SpanExportResult.SUCCESS


_in_use: list[TracerProvider] = []


@cache
def _providers(sample: float) -> tuple[TracerProvider, MeterProvider]:
    tracers = TracerProvider(ParentBasedTraceIdRatio(sample))
    tracers.add_span_processor(BatchSpanProcessor(_Nowhere(), max_queue_size=100_000))
    return tracers, MeterProvider([InMemoryMetricReader()])


def switch(sample: float | None) -> None:
    simpleio.otel.uninstrument()
    while _in_use:
        _in_use.pop().force_flush()
    if sample is not None:
        tracers, meters = _providers(sample)
        _in_use.append(tracers)
        simpleio.otel.instrument(tracer_provider=tracers, meter_provider=meters)
