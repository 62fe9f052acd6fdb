"""The log of problems that a run met without a table entry, for `tune --from-misses`."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import torch

from gemm_dispatch import settings
from gemm_dispatch.dispatch.shared_folder import share_like_folder
from gemm_dispatch.dispatch.table import file_stem, user_folder
from gemm_dispatch.dispatch.table_key import (
    schemes,
    AnyKey,
    Key,
    LayerKey,
    aligned_inputs,
    bucket,
    key_of,
)
from gemm_dispatch.formats import activation_format, quantized_rows
from gemm_dispatch.layer_problem import ACTIVATIONS, AnyProblem
from gemm_dispatch.prenorm_problem import PRENORM_OP
from gemm_dispatch.problem import VECTOR_BYTES, Device

MAX_DAMAGED = 100
_MAX_LINE_BYTES = 1 << 16
_RECENT_BYTES = 1 << 20
"""An op reads no more of the log than this, its last few thousand lines."""

_logged: dict[Path, set[tuple[AnyKey, int]]] = {}
_unwritable: set[Path] = set()


def misses_path(device: Device) -> Path:
    return user_folder() / f"{file_stem(device)}.misses.jsonl"


def record_miss(problem: AnyProblem) -> None:
    """Notes a problem that no table has, if the user asked for that."""
    if not settings.records_misses():
        return
    path, key = misses_path(problem.device), key_of(problem)
    if path in _unwritable or not _is_sound(key):
        return
    try:
        if path not in _logged:
            _logged[path] = _recent(path)
        if (key, bucket(problem.rows)) not in _logged[path]:
            _logged[path].add((key, bucket(problem.rows)))
            _append(
                path, json.dumps({"op": key.op, **dataclasses.asdict(key), "rows": problem.rows})
            )
    except OSError as error:
        _unwritable.add(path)
        warnings.warn(
            f"gemm_dispatch cannot record misses in {path}: {error.strerror}; "
            "make it writable, or point GEMM_DISPATCH_CACHE_DIR at another folder",
            RuntimeWarning,
            stacklevel=2,
        )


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
            elif line.strip() and len(damaged) < MAX_DAMAGED:
                damaged.append(number)
    return list(misses.values()), damaged


def _lines(file: BinaryIO) -> Iterator[bytes]:
    """Of a line too long to be a miss, only the start."""
    while line := file.readline(_MAX_LINE_BYTES):
        yield line
        while line and not line.endswith(b"\n"):
            line = file.readline(_MAX_LINE_BYTES)


def _recent(path: Path) -> set[tuple[AnyKey, int]]:
    if not path.exists():
        return set()
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _RECENT_BYTES, 0))
        lines = set(file.read(_RECENT_BYTES).splitlines())
    return {(key, bucket(rows)) for key, rows in filter(None, map(_parse, lines))}


def _append(path: Path, line: str) -> None:
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        share_like_folder(path)
    # One unbuffered append, so that the ranks of a job need no lock. In a sticky folder, Linux
    # refuses `O_CREAT` on another user's file.
    with open(path, "a+b", 0, opener=lambda p, flags: os.open(p, flags & ~os.O_CREAT)) as file:
        file.seek(max(file.tell() - 1, 0))
        was_cut_short = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * was_cut_short + line.encode() + b"\n")


def _parse(line: bytes) -> tuple[AnyKey, int] | None:
    try:
        fields = dict(json.loads(line))
        rows, op = fields.pop("rows"), fields.pop("op")
        key = LayerKey(**fields) if op == LayerKey.op else Key(op, **fields)
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    if not _is_size(rows):
        return None
    if isinstance(key, Key) and (key.x_scheme, key.w_scheme) == ("", "fp8_block"):
        key = dataclasses.replace(key, x_scheme="fp8_block")
        return (_with_fresh_x(key, rows), rows) if _is_sound(key) else None
    return (key, rows) if _is_sound(key) else None


def _with_fresh_x(key: Key, rows: int) -> Key:
    """A log may describe the caller's `x`, where kernels now meet a quantised copy of it."""
    x = quantized_rows(key.x_scheme, rows, key.k).alignment
    w, least = key.alignment_of("w"), key.alignment
    if least < VECTOR_BYTES and not key.aligned:  # `x` hid the others', so take the usual ones
        w = math.gcd(VECTOR_BYTES, key.n if key.w_layout == "col" else key.k)
        least = math.gcd(w, key.n * getattr(torch, key.dtype).itemsize)
    least = min(x, least)
    return dataclasses.replace(
        key, x_layout="row", alignment=least, aligned=aligned_inputs(x, w, least)
    )


def _is_sound(key: AnyKey) -> bool:
    """Whether the tuner can make operands for it."""
    if key.dtype not in ("float16", "bfloat16", "float32", "float64", "int32"):
        return False
    narrowest = getattr(torch, "bfloat16" if key.op == PRENORM_OP else key.dtype).itemsize
    return (
        all(layout in ("row", "col", "strided") for layout in key.layouts.values())
        and all(_is_sound_scheme(key, operand) for operand in key.schemes)
        and type(key.alignment) is int
        and key.alignment in (1, 2, 4, 8, 16)
        and (key.alignment >= narrowest or any(key.schemes.values()))
        and (_is_sound_layer(key) if isinstance(key, LayerKey) else _is_sound_gemm(key))
    )


def _is_sound_scheme(key: AnyKey, operand: str) -> bool:
    scheme = key.schemes[operand]
    return scheme == "" or (
        scheme in list(schemes())
        and key.dtype != "float64"
        and (schemes()[scheme][0].bits == 8 or key.layouts[operand] == "row")
    )


def _is_sound_gemm(key: Key) -> bool:
    return (
        (key.op in ("group_gemm", "batched_gemm") or _is_sound_prenorm(key))
        and all(map(_is_size, (key.groups, key.n, key.k)))
        and key.aligned in (("",) if key.alignment == 16 else ("", "x", "x,w"))
        and type(key.bias) is type(key.host_counts) is bool
        and _some_op_has_formats(key)
    )


def _is_sound_prenorm(key: Key) -> bool:
    extras = key.bias, key.host_counts, key.x_scheme, key.w_scheme
    return (key.op, key.dtype) == (PRENORM_OP, "float32") and not any(extras)


def _some_op_has_formats(key: Key) -> bool:
    if key.dtype == "int32":
        is_lone = (key.op, key.groups, key.bias) == ("batched_gemm", 1, False)
        return is_lone and key.x_scheme == key.w_scheme == "int8"
    is_paired = (key.x_scheme or None) == activation_format(key.w_scheme)
    return is_paired and (not key.w_scheme or key.is_ragged or key.groups == 1)


def _is_sound_layer(key: LayerKey) -> bool:
    return (
        key.dtype != "int32"
        and key.gating in [activation.gating for activation in ACTIVATIONS.values()]
        and all(map(_is_size, (key.experts, key.top_k, key.hidden, key.intermediate)))
        and _is_size(key.map_size, least=0)
        and type(key.w13_bias) is type(key.w2_bias) is bool
    )


def _is_size(size: object, least: int = 1) -> bool:
    return type(size) is int and least <= size < 2**31
