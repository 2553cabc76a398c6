"""The command line in a process of its own, with a receiver that decodes real OTLP."""

import gzip
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from warmloop.telemetry import export
from warmloop.telemetry.export import exporting
from warmloop.testing import Say

MESSAGES = {"/v1/traces": ExportTraceServiceRequest, "/v1/metrics": ExportMetricsServiceRequest}


@pytest.fixture
def collector():
    received = {}

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = gzip.decompress(self.rfile.read(int(self.headers["Content-Length"])))
            received[self.path] = self.headers, MESSAGES[self.path].FromString(body)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}", received
        server.shutdown()


@pytest.fixture
def run_cli(api, tmp_path):
    def run(**variables):
        api.script = [Say("Done")]
        command = [sys.executable, "-m", "warmloop", "run", "Hello"]
        environment = os.environ | {"ANTHROPIC_BASE_URL": api.url, "ANTHROPIC_API_KEY": "dummy"} | variables
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, input="", capture_output=True, text=True, timeout=60
        )
        assert (done.returncode, done.stdout.strip()) == (0, "Done"), done.stderr
        return done

    return run


def test_spans_and_metrics_are_flushed_on_exit_as_otlp_and_to_stderr(api, run_cli, collector):
    url, received = collector
    done = run_cli(
        OTEL_TRACES_EXPORTER="otlp,console",
        OTEL_EXPORTER_OTLP_ENDPOINT=url,
        OTEL_EXPORTER_OTLP_HEADERS="x-team=support",
        OTEL_EXPORTER_OTLP_COMPRESSION="gzip",
        OTEL_SERVICE_NAME="helpdesk",
    )

    assert '"name": "invoke_agent agent"' in done.stderr
    headers, traces = received["/v1/traces"]
    [batch] = traces.resource_spans
    assert headers["x-team"] == "support"
    assert {each.key: each.value.string_value for each in batch.resource.attributes}["service.name"] == "helpdesk"
    chat, run = batch.scope_spans[0].spans
    assert (chat.name, run.name, chat.parent_span_id) == ("chat claude-sonnet-5-6", "invoke_agent agent", run.span_id)
    metrics = {each.name: each for each in received["/v1/metrics"][1].resource_metrics[0].scope_metrics[0].metrics}
    [point] = metrics["gen_ai.client.inference.usage.output_tokens"].sum.data_points
    assert point.as_int == api.requests[0].usage["output_tokens"]


def test_a_silent_collector_and_bad_settings_cost_only_warnings_that_quote_no_key(run_cli):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        # The exporter alone would wait for longer than the process is given.
        done = run_cli(
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{silent.getsockname()[1]}",
            OTEL_EXPORTER_OTLP_TIMEOUT="600000",
            OTEL_EXPORTER_OTLP_HEADERS="Authorization: Bearer hunter2",
            OTEL_BSP_MAX_QUEUE_SIZE="many",
        )
    header, queue, _tokens, flush = done.stderr.splitlines()
    assert header.startswith("warning: OpenTelemetry: Header format invalid")
    assert "hunter2" not in header
    assert "OTEL_BSP_MAX_QUEUE_SIZE" in queue
    assert "did not answer" in flush


def test_a_missing_exporter_names_the_extra(monkeypatch, caplog):
    monkeypatch.setattr(export, "entry_points", lambda **_: ())
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    with exporting():
        assert caplog.messages == ['No traces are exported: OTLP needs the `otlp` extra: pip install ".[otlp]"']


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        ({"OTEL_TRACES_EXPORTER": "pigeon"}, "'pigeon' is not installed"),
        ({"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "http/xml"}, "not 'http/xml'"),
        ({"OTEL_TRACES_EXPORTER": "pigeon", "OTEL_SDK_DISABLED": "true"}, None),
        ({"OTEL_TRACES_EXPORTER": "none"}, None),
        ({}, None),
    ],
)
def test_a_setting_that_cannot_work_only_warns(monkeypatch, caplog, variables, warning):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with exporting():
        assert [warning in message for message in caplog.messages] == ([True] if warning else [])
