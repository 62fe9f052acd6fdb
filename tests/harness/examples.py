"""Hypothesis's settings. The examples are the same on every run."""

from hypothesis import settings

seeded = settings(derandomize=True, database=None, deadline=None)
