"""The figure, as plain data for Plotly. It reads markup in its labels, so no query or tool name goes into one."""

from warmloop.conversation.encoding import Json
from warmloop.telemetry.legible import dollars
from warmloop.telemetry.report.ledger import Ledger, Request

_SERIES = (
    ("Read from the cache", "cache_read_input_tokens", "#9cc3e0"),
    ("Written to the cache", "cache_creation_input_tokens", "#e8912d"),
    ("Uncached", "input_tokens", "#4a4f57"),
)
_MARKS = {
    "discovery": ("circle", "#1a7f5a"),
    "clearing": ("diamond", "#0b7285"),
    "compaction": ("square", "#7a4fc0"),
    "step down": ("triangle-down", "#8a6500"),
    "miss": ("x", "#c62f2f"),
}
_MANY = 150
_FEWEST_SLOTS = 6


def figure(ledger: Ledger) -> Json:
    count = len(ledger.requests)
    lanes = [kind for kind in reversed(_MARKS) if any(event.kind == kind for event in ledger.timeline)]
    split = 1 - 0.06 * len(lanes)
    margin = max(_FEWEST_SLOTS - count, 0) / 2 + 0.5 + count / 200
    return {
        "data": [*(_bars(ledger.requests, *each) for each in _SERIES), *(_marks(ledger, kind) for kind in lanes)],
        "layout": {
            "barmode": "stack",
            "bargap": 0 if count > _MANY else 0.25,
            "hovermode": "closest",
            "font": {"family": "system-ui, sans-serif", "size": 13, "color": "#24292f"},
            "margin": {"l": 90, "r": 10, "t": 10, "b": 50},
            "legend": {"orientation": "h", "traceorder": "normal", "x": 0, "y": 1.01, "yanchor": "bottom"},
            "xaxis": {
                "title": {"text": "Request"},
                "range": [1 - margin, count + margin],
                "zeroline": False,
                "showgrid": False,
                **({"tickvals": list(range(1, count + 1))} if count <= 30 else {}),
            },
            "yaxis": {
                "title": {"text": "Input tokens", "standoff": 16},
                "domain": [0, split - 0.02],
                "fixedrange": True,
            },
            "yaxis2": {
                "domain": [min(split, 0.99), 1],
                "type": "category",
                "range": [-0.5, len(lanes) - 0.5],
                "fixedrange": True,
                "visible": bool(lanes),
            },
        },
        "config": {"displayModeBar": False, "responsive": True},
    }


def _bars(requests: list[Request], name: str, field: str, colour: str) -> Json:
    return {
        "type": "bar",
        "name": name,
        "x": [each.number for each in requests],
        "y": [getattr(each.bill.usage, field) for each in requests],
        "customdata": list(map(_caption, requests)),
        "hovertemplate": f"Request %{{x}}: %{{customdata}}<br>{name}: %{{y:,}}<extra></extra>",
        "marker": {"color": colour},
    }


def _caption(request: Request) -> str:
    cache = request.bill.cache
    return f"{request.kind}, {dollars(request.bill.cost)}, {cache.outcome}{f' ({cache.cause})' if cache.cause else ''}"


def _marks(ledger: Ledger, kind: str) -> Json:
    symbol, colour = _MARKS[kind]
    places = sorted({event.request for event in ledger.timeline if event.kind == kind})
    return {
        "type": "scatter",
        "mode": "markers",
        "name": kind,
        "showlegend": False,
        "yaxis": "y2",
        "x": places,
        "y": [kind.capitalize()] * len(places),
        "customdata": [_caption(ledger.requests[number - 1]) for number in places],
        "hovertemplate": "%{y} at request %{x}: %{customdata}<extra></extra>",
        "marker": {"symbol": symbol, "color": colour, "size": 6 if len(places) > 50 else 10},
    }
