"""Answering the calls in a reply."""
