"""Export for programs that own their process, set up from the `OTEL_*` variables. It never fails or holds up a run."""

import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points, version
from typing import Any

from warmloop.telemetry.logs import get_logger

log = get_logger(__name__)

FLUSH_SECONDS = 2.0
"""The longest that an exit waits for a collector."""

_PLACEHOLDER = re.compile(r"%[\d.]*[a-z]")
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


@contextmanager
def exporting() -> Iterator[None]:
    """Export spans and metrics as the environment asks, and flush at the end. Enter it once in a process."""
    shutdowns = _install_providers()
    try:
        yield
    finally:
        # An exporter retries a dead collector for many seconds, and a daemon thread can be left to it.
        threads = [threading.Thread(target=shutdown, daemon=True) for shutdown in shutdowns]
        deadline = time.monotonic() + FLUSH_SECONDS
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        if any(thread.is_alive() for thread in threads):
            log.warning("The collector did not answer in %g s, so some telemetry is lost.", FLUSH_SECONDS)


def _install_providers() -> list[Callable[[], object]]:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    shutdowns = []
    for signal, install in (("traces", _install_tracing), ("metrics", _install_metrics)):
        try:
            if names := _exporter_names(signal):
                _relay_sdk_logs()
                shutdowns.append(install([_exporter(signal, name) for name in names]))
        except Exception as error:
            # The SDK's own messages can quote a variable, and so a collector's key.
            why = error if isinstance(error, _NoExporterError) else f"an OTEL_ variable raised {type(error).__name__}"
            log.warning("No %s are exported: %s", signal, why)
    return shutdowns


class _NoExporterError(Exception):
    pass


class _Relay(logging.Handler):
    """The SDK's warnings quote headers, URLs and replies. Each is passed on once, with only its numbers and names."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (template := str(record.msg)) not in self._said:
            self._said.add(template)
            values = map(_harmless, record.args or ())
            log.warning("OpenTelemetry: %s", _PLACEHOLDER.sub(lambda _: next(values, ""), template))


def _harmless(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:g}"
    if isinstance(value, Exception):
        return type(value).__name__
    return str(value) if str(value) in (*os.environ, "spans", "metrics") else "[hidden]"


def _relay_sdk_logs() -> None:
    sdk = logging.getLogger("opentelemetry")
    if sdk.propagate:
        sdk.addHandler(_Relay())
        sdk.propagate = False


def _otlp_setting(signal: str, name: str) -> str:
    general = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return (os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}") or general).strip()


def _exporter_names(signal: str) -> list[str]:
    """Unlike the standard's default, nothing goes to localhost unless a variable asks for export."""
    names = os.environ.get(f"OTEL_{signal.upper()}_EXPORTER") or ("otlp" if _otlp_setting(signal, "ENDPOINT") else "")
    return [name for name in names.lower().replace(",", " ").split() if name != "none"]


def _exporter(signal: str, name: str) -> Any:
    if name == "otlp":
        protocol = _otlp_setting(signal, "PROTOCOL") or "http/protobuf"
        if protocol not in _OTLP_EXPORTERS:
            raise _NoExporterError(f"the OTLP protocol must be {' or '.join(_OTLP_EXPORTERS)}, not {protocol!r}")
        name = _OTLP_EXPORTERS[protocol]
    for entry in entry_points(group=f"opentelemetry_{signal}_exporter", name=name):
        return entry.load()(out=sys.stderr) if name == "console" else entry.load()()
    if name == "otlp_proto_http":
        raise _NoExporterError('OTLP needs the `otlp` extra: pip install ".[otlp]"')
    package = f"opentelemetry-exporter-{name.replace('_', '-')}"
    raise _NoExporterError(f"the exporter {name!r} is not installed; it comes with {package}")


def _resource() -> Any:
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    ours = Resource.create({"service.name": "warmloop", "service.version": version("warmloop")})
    return ours.merge(OTELResourceDetector().detect())


def _install_tracing(exporters: list[Any]) -> Callable[[], object]:
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return provider.shutdown


def _install_metrics(exporters: list[Any]) -> Callable[[], object]:
    from opentelemetry import metrics
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

    readers = [PeriodicExportingMetricReader(exporter) for exporter in exporters]
    provider = MeterProvider(readers, resource=_resource(), shutdown_on_exit=False)
    metrics.set_meter_provider(provider)
    return provider.shutdown
