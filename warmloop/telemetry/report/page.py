"""One conversation as one page, which loads nothing. All that the conversation wrote passes the template's escaping."""

from importlib.util import find_spec
from pathlib import Path

from warmloop.conversation.errors import ConfigError
from warmloop.conversation.log import Conversation
from warmloop.conversation.usage import total_lost
from warmloop.telemetry.legible import clean, dollars
from warmloop.telemetry.report.chart import figure
from warmloop.telemetry.report.estimate import with_everything_loaded
from warmloop.telemetry.report.ledger import misses_by_cause, read_ledger

NEEDS_EXTRA = 'An HTML report needs the `report` extra: pip install ".[report]"'


def has_extra() -> bool:
    """Whether the libraries that the page needs are installed."""
    return all(map(find_spec, ("jinja2", "plotly")))


def write_report(conversation: Conversation, path: str | Path, note: str = "") -> None:
    """Write the page. `note` goes under its title, such as "emulated figures"."""
    if not has_extra():
        raise ConfigError(NEEDS_EXTRA)
    from jinja2 import Environment, PackageLoader, StrictUndefined
    from plotly.offline import get_plotlyjs

    ledger, prefix, usage = read_ledger(conversation), conversation.state.prefix, conversation.usage
    diagnoses = [request.bill.cache for request in ledger.requests]
    loads_everything = prefix is not None and prefix.delivery == "eager"
    read, total = usage.cache_read_input_tokens, usage.total_input_tokens
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, finalize=_cleaned
    )
    environment.filters |= {"dollars": dollars, "thousands": "{:,}".format}
    page = environment.get_template("page.html.jinja").render(
        conversation=conversation,
        prefix=prefix,
        note=note,
        ledger=ledger,
        read_share=read / total if read is not None and total else None,
        misses=sum(each.is_miss for each in diagnoses),
        lost=total_lost(diagnoses),
        causes=misses_by_cause(diagnoses),
        loads_everything=loads_everything,
        estimate=None if loads_everything else with_everything_loaded(ledger.requests),
        figure=figure(ledger) if ledger.requests else None,
        plotly=get_plotlyjs(),
    )
    try:
        Path(path).write_text(page, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"{path} can't be written: {error.strerror}") from error


def _cleaned(value: object) -> object:
    """HTML escaping leaves control characters in. `Markup`, a subclass of `str`, is the template's own output."""
    return clean(value) if type(value) is str else value
