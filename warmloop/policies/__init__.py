"""Decisions. Policies take facts and return what to do; they do no I/O and read no clock."""
