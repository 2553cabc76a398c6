import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import Counter, Histogram, MeterProvider
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from telemetry_shop import SYSTEM, TOOLS


class Recorded:
    """What the SDK has received. A process can set its providers only once, so all tests share these."""

    def __init__(self):
        self.exporter = InMemorySpanExporter()
        self.tracer_provider = TracerProvider(ALWAYS_ON)  # it records what the default sampler would, and more
        self.tracer_provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.reader = InMemoryMetricReader(dict.fromkeys((Counter, Histogram), AggregationTemporality.DELTA))
        self._points = []

    def clear(self):
        self.exporter.clear()
        self.reader.get_metrics_data()
        self._points = []

    def spans(self, start=""):
        return [span for span in self.exporter.get_finished_spans() if span.name.startswith(start)]

    def parent(self, span):
        return next(each for each in self.spans() if each.context.span_id == span.parent.span_id)

    def points(self, name=None):
        if data := self.reader.get_metrics_data():
            found = (m for r in data.resource_metrics for scope in r.scope_metrics for m in scope.metrics)
            self._points += [(metric.name, point) for metric in found for point in metric.data.data_points]
        return [point for metric, point in self._points if name in (None, metric)]

    def total(self, name):
        return sum(point.value if hasattr(point, "value") else point.sum for point in self.points(name))

    def text(self):
        return "\n".join([*(span.to_json() for span in self.spans()), *map(repr, self.points())])


@pytest.fixture(scope="session")
def providers():
    recorded = Recorded()
    trace.set_tracer_provider(recorded.tracer_provider)
    metrics.set_meter_provider(MeterProvider([recorded.reader]))
    return recorded


@pytest.fixture
def otel(providers):
    providers.clear()
    return providers


@pytest.fixture
def shop(make_agent):
    return lambda **settings: make_agent(**{"system": SYSTEM, "tools": TOOLS, "cache_ttl": "5m", **settings})
