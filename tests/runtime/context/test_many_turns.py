import runpy
from pathlib import Path

import pytest
from long_kit import DELIVERIES

from warmloop import Compaction

converse = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "long_log.py"))["converse"]


@pytest.mark.parametrize("delivery", DELIVERIES)
@pytest.mark.parametrize(
    ("turns", "compaction", "at_least"),
    [
        pytest.param(80, Compaction(trigger_tokens=12_000), 5, id="short"),
        pytest.param(1_000, Compaction(trigger_tokens=30_000), 20, id="full", marks=pytest.mark.integration),
        pytest.param(
            1_400, Compaction(trigger_tokens=50_000, server=True), 20, id="api", marks=pytest.mark.integration
        ),
    ],
)
async def test_a_long_conversation_keeps_its_tools_and_its_prefix(delivery, turns, compaction, at_least):
    report = await converse(delivery, turns, compaction)
    assert report.compactions + report.clearings >= at_least
    assert report.prefix_misses == 0
    assert report.searches <= report.tools_used
