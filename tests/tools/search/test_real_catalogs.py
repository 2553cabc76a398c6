from statistics import fmean

import pytest

from warmloop.tools.catalog import Catalog
from warmloop.tools.tool import Tool

QUERY_SETS = {
    "livemcp": ["livemcp-agent", "livemcp-tasks"],
    "large": ["livemcp-agent", "livemcp-tasks"],
    "metatool": ["metatool-single", "metatool-multi"],
    "bfcl-live": ["bfcl-live"],
    "acebench-zh": ["acebench-zh"],
}


def load(dataset, name, semantic=False):
    tools = [
        Tool(row["name"], row["description"], row["input_schema"], str, server=row["server"], third_party=True)
        for row in dataset(f"catalogs/{name}")
    ]
    catalog = Catalog(tools, semantic=semantic)
    catalog.wait()
    return catalog


def recall(catalog, labelled):
    found = {f"{tool.server}/{tool.name}" for tool in catalog.search(labelled["query"])[:5]}
    return 100 * len(found.intersection(labelled["gold"])) / len(labelled["gold"])


@pytest.mark.parametrize(("semantic", "floor"), [(False, 66), pytest.param(True, 71, marks=pytest.mark.integration)])
def test_mean_recall_at_five_holds(dataset, semantic, floor):
    recalls = []
    for name, query_sets in QUERY_SETS.items():
        catalog = load(dataset, name, semantic)
        recalls += [fmean(recall(catalog, row) for row in dataset(f"dev/{each}")) for each in query_sets]
    assert fmean(recalls) >= floor


def test_each_of_nine_thousand_tools_is_first_for_its_wire_name(dataset):
    catalog = load(dataset, "large")
    assert len(catalog) == 9099
    assert [tool.id for tool in catalog if catalog.search(tool.wire_name, 1)[0] is not tool] == []
