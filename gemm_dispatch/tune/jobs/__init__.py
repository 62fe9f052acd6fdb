"""What to tune: presets, models' configs, shape lists and a run's misses."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from gemm_dispatch.dispatch.table_key import AnyKey, bucket


class Job(NamedTuple):
    """One entry to make."""

    key: AnyKey
    rows: int
    top_k: int = 1


def in_order(jobs: Iterable[Job]) -> list[Job]:
    """The first job of each bucket, with each key's together so that they share its weights."""
    by_key: dict[AnyKey, dict[int, Job]] = {}
    for job in jobs:
        by_key.setdefault(job.key, {}).setdefault(bucket(job.rows), job)
    return [buckets[rows] for buckets in by_key.values() for rows in sorted(buckets)]
