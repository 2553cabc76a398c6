"""The AG-UI protocol, which chat frontends speak. This package needs the `ag-ui` extra."""

from importlib.util import find_spec

from warmloop.conversation.errors import ConfigError

if not find_spec("ag_ui"):
    raise ConfigError('this needs the ag-ui extra: pip install ".[ag-ui]"')

from warmloop.ag_ui.app import AgUi

__all__ = ["AgUi"]
