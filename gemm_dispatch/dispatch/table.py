"""Finds the stored timings that apply to a problem."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from gemm_dispatch.problem import Problem


@dataclass(frozen=True)
class Timing:
    kernel: str
    """`backend/candidate`"""
    revision: int
    microseconds: float


@dataclass(frozen=True)
class Match:
    source: str
    """`user table` or `shipped table`"""
    path: Path
    rows: int
    """The bucket that was tuned."""
    exact: bool
    """False when `rows` is a neighbour of the problem's own bucket."""
    timings: tuple[Timing, ...]
    """The kernel to use first, then its stand-ins."""


def matches(problem: Problem) -> list[Match]:
    """The entries that apply to `problem`, the one to prefer first."""
    return []
