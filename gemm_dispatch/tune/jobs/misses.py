"""Reads the log of problems that a run met without a table entry."""

from __future__ import annotations

import dataclasses
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from gemm_dispatch.dispatch.misses import misses_path
from gemm_dispatch.dispatch.table_key import AnyKey, Key, aligned_inputs, bucket
from gemm_dispatch.formats import quantized_rows
from gemm_dispatch.problem import VECTOR_BYTES, Device
from gemm_dispatch.tune.jobs import Job
from gemm_dispatch.tune.workloads import BY_OP, workload_for
from gemm_dispatch.tune.workloads.base import require

_MAX_DAMAGED = 100
_MAX_LINE_BYTES = 1 << 16


def missed_jobs(device: Device) -> list[Job]:
    """Says what it leaves out."""
    path, jobs = misses_path(device), []
    misses, damaged = read_misses(path)
    for line in damaged:
        print(f"{path}, line {line}: damaged, or written by a later version", file=sys.stderr)
    if len(damaged) == _MAX_DAMAGED:
        print(f"{path}: any later damaged lines are skipped too", file=sys.stderr)
    if not misses:
        print(f"No misses in {path}: run your program with GEMM_DISPATCH_RECORD_MISSES=1 first.")
    for key, rows in misses:
        try:
            workload_for(key, device.handle)
            require(0 < rows < 2**31, "it has no rows, or too many")
            jobs.append(Job(key, rows))
        except ValueError as why:
            print(f"{path}: cannot make operands for {key}, {rows} rows: {why}", file=sys.stderr)
    return jobs


def read_misses(path: Path) -> tuple[list[tuple[AnyKey, int]], list[int]]:
    """The first key and rows of each bucket, and the numbers of the first damaged lines."""
    if not path.exists():
        return [], []
    misses: dict[tuple[AnyKey, int], tuple[AnyKey, int]] = {}
    damaged: list[int] = []
    with path.open("rb") as file:
        for number, line in enumerate(_lines(file), 1):
            if miss := _parse(line):
                misses.setdefault((miss[0], bucket(miss[1])), miss)
            elif line.strip() and len(damaged) < _MAX_DAMAGED:
                damaged.append(number)
    return list(misses.values()), damaged


def _lines(file: BinaryIO) -> Iterator[bytes]:
    """Of a line too long to be a miss, only the start."""
    while line := file.readline(_MAX_LINE_BYTES):
        yield line
        while line and not line.endswith(b"\n"):
            line = file.readline(_MAX_LINE_BYTES)


def _parse(line: bytes) -> tuple[AnyKey, int] | None:
    try:
        fields = dict(json.loads(line))
        rows = fields.pop("rows")
        key: Any = BY_OP[fields["op"]].key_from(**fields)
        stated = [(rows, "int"), *((vars(key)[f.name], f.type) for f in dataclasses.fields(key))]
        if any(type(v).__name__ != kind or (kind == "int" and v < 0) for v, kind in stated):
            return None
        is_old = fields.get("w_scheme") == "fp8_block" and not fields.get("x_scheme")
        return _with_fresh_x(key, rows) if is_old else key, rows
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


def _with_fresh_x(key: Key, rows: int) -> Key:
    """Version 0.1 logged the caller's `x`, where kernels now meet a quantised copy of it."""
    x = quantized_rows(key.w_scheme, rows, key.k).alignment
    w, least = key.alignment_of("w"), key.alignment
    if least < VECTOR_BYTES and not key.aligned:  # `x` hid the others', so take the usual ones
        w = math.gcd(VECTOR_BYTES, key.n if key.w_layout == "col" else key.k)
        least = math.gcd(w, key.n * getattr(torch, key.dtype).itemsize)
    least = min(x, least)
    fresh = dataclasses.replace(key, x_scheme=key.w_scheme, x_layout="row")
    return dataclasses.replace(fresh, alignment=least, aligned=aligned_inputs(x, w, least))
