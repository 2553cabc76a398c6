"""Reports on saved conversations. They read the log alone, so they need no agent, key or network."""

from warmloop.telemetry.report.page import write_report

__all__ = ["write_report"]
