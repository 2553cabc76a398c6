"""Spans, metrics, logs and reports. They only observe, and nothing here configures the host."""
