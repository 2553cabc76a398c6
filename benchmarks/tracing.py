"""What tracing adds to a request, in CPU time and in attributes, as the catalog grows.

    python benchmarks/tracing.py

The emulator runs in another process, so only the runtime's CPU is counted. Providers can't be unset, so one process
runs with none and one with the SDK's, and they take turns.
Encoding as OTLP, which the exporter does on its own thread, is timed apart.
"""

import json
import multiprocessing
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from statistics import median

import anyio
from anthropic import AsyncAnthropic
from opentelemetry import metrics, trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider

from warmloop import Agent, Tool
from warmloop.testing import Emulator, Say, Use

SIZES = (100, 1_000, 10_000)
ROUNDS = 60
USED = 4


class Kept(SpanProcessor):
    """Only queues each span, as the SDK's batching processor does."""

    def __init__(self) -> None:
        self.spans: list[ReadableSpan] = []

    def on_end(self, span: ReadableSpan) -> None:
        self.spans.append(span)


async def reply(arguments: object) -> str:
    return "ok"


def catalog(size: int) -> list[Tool]:
    schema = {"type": "object", "properties": {"id": {"type": "string", "description": "The record's id. " * 20}}}
    return [Tool(f"get_record_{n}", f"Fetch a record of topic{n % (size // 5)}.", schema, reply) for n in range(size)]


def emulate(pipe: Connection) -> None:
    uses = [Use(f"get_record_{n}", {}, query=f"topic{n}") for n in range(USED)]
    with Emulator([*uses, *uses, Say("Done")]) as api:
        pipe.send(api.url)
        pipe.recv()


def attribute_bytes(spans: Sequence[ReadableSpan]) -> int:
    return sum(len(json.dumps(dict(span.attributes or {}))) for span in spans)


async def converse(pipe: Connection, url: str, size: int, is_traced: bool) -> None:
    """Run one conversation for each message, and answer with its figures per request."""
    kept = Kept()
    if is_traced:
        provider = TracerProvider()
        provider.add_span_processor(kept)
        trace.set_tracer_provider(provider)
        metrics.set_meter_provider(MeterProvider([InMemoryMetricReader()]))
    async with Agent(tools=catalog(size), client=AsyncAnthropic(base_url=url, api_key="dummy")) as agent:
        while pipe.recv():
            kept.spans.clear()
            start = time.process_time()
            requests = len((await agent.run("Fetch the records")).cache)
            ran = time.process_time()
            encode_spans(kept.spans).SerializeToString()
            encoded = time.process_time()
            totals = (1000 * (ran - start), 1000 * (encoded - ran), attribute_bytes(kept.spans), len(kept.spans))
            pipe.send([each / requests for each in totals])


def start(target: object, *arguments: object) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=target, args=(theirs, *arguments), daemon=True).start()
    return ours


def agent_process(*arguments: object) -> None:
    anyio.run(converse, *arguments)


def measure(size: int) -> None:
    emulator = start(emulate)
    url = emulator.recv()
    pipes = [start(agent_process, url, size, is_traced) for is_traced in (False, True)]

    def play(pipe: Connection) -> list[float]:
        pipe.send(True)
        return pipe.recv()

    rounds = [[play(pipe) for pipe in pipes] for _ in range(ROUNDS + 3)][3:]  # the first ones probe and index
    for pipe in (*pipes, emulator):
        pipe.send(False)
    plain = median(off[0] for off, _ in rounds)
    added = median(on[0] - off[0] for off, on in rounds)
    encoding, size_bytes, spans = (median(on[index] for _, on in rounds) for index in (1, 2, 3))
    print(
        f"{size:6} {plain:12.2f} {added:9.2f} {1 + added / plain:6.2f} {encoding:12.2f} {spans:6.1f} {size_bytes:16.0f}"
    )


if __name__ == "__main__":
    print(" tools  untraced ms  added ms  ratio  encoding ms  spans  attribute bytes   (each per request)")
    for each in SIZES:
        measure(each)
