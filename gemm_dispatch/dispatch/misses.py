"""The log of problems that a run met without a table entry, for `tune --from-misses`."""

from __future__ import annotations

import dataclasses
import json
import warnings
from pathlib import Path

import torch

from gemm_dispatch import settings
from gemm_dispatch.dispatch.table import file_stem, user_folder
from gemm_dispatch.dispatch.table_key import SCHEMES, AnyKey, Key, LayerKey, bucket, key_of
from gemm_dispatch.formats import DECODE_ROWS, activation_format
from gemm_dispatch.layer_problem import ACTIVATIONS, AnyProblem
from gemm_dispatch.prenorm_problem import PRENORM_OP
from gemm_dispatch.problem import Device

_logged: dict[Path, set[tuple[AnyKey, int]]] = {}
_unwritable: set[Path] = set()


def misses_path(device: Device) -> Path:
    return user_folder() / f"{file_stem(device)}.misses.jsonl"


def record_miss(problem: AnyProblem) -> None:
    """Notes a problem that no table has, if the user asked for that."""
    if not settings.records_misses():
        return
    path, key = misses_path(problem.device), key_of(problem)
    if path in _unwritable or not _is_sound(key, problem.rows):
        return
    try:
        if path not in _logged:
            _logged[path] = {(known, bucket(rows)) for known, rows in read_misses(path)[0]}
        if (key, bucket(problem.rows)) not in _logged[path]:
            _logged[path].add((key, bucket(problem.rows)))
            _append(
                path, json.dumps({"op": key.op, **dataclasses.asdict(key), "rows": problem.rows})
            )
    except OSError as error:
        _unwritable.add(path)
        warnings.warn(
            f"gemm_dispatch cannot record misses in {path}: {error.strerror}; "
            "point GEMM_DISPATCH_CACHE_DIR at a folder that you can write to",
            RuntimeWarning,
            stacklevel=2,
        )


def read_misses(path: Path) -> tuple[list[tuple[AnyKey, int]], list[int]]:
    """Each key and its rows, and the numbers of the lines that are damaged."""
    misses, damaged = [], []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
        if miss := _parse(line):
            misses.append(miss)
        elif line.strip():
            damaged.append(number)
    return misses, damaged


def _append(path: Path, line: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # One unbuffered append, so that the ranks of a job need no lock.
    with path.open("a+b", buffering=0) as file:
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
    return (key, rows) if _is_size(rows) and _is_sound(key, rows) else None


def _is_sound(key: AnyKey, rows: int) -> bool:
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
        and (_is_sound_layer(key) if isinstance(key, LayerKey) else _is_sound_gemm(key, rows))
    )


def _is_sound_scheme(key: AnyKey, operand: str) -> bool:
    scheme = key.schemes[operand]
    return scheme == "" or (
        scheme in list(SCHEMES)
        and key.dtype != "float64"
        and (SCHEMES[scheme][0].bits == 8 or key.layouts[operand] == "row")
    )


def _is_sound_gemm(key: Key, rows: int) -> bool:
    return (
        (key.op in ("group_gemm", "batched_gemm") or _is_sound_prenorm(key))
        and all(map(_is_size, (key.groups, key.n, key.k)))
        and key.aligned in (("",) if key.alignment == 16 else ("", "x", "x,w"))
        and type(key.bias) is type(key.host_counts) is bool
        and _some_op_has_formats(key, rows)
    )


def _is_sound_prenorm(key: Key) -> bool:
    extras = key.bias, key.host_counts, key.x_scheme, key.w_scheme
    return (key.op, key.dtype) == (PRENORM_OP, "float32") and not any(extras)


def _some_op_has_formats(key: Key, rows: int) -> bool:
    if key.dtype == "int32":
        is_lone = (key.op, key.groups, key.bias) == ("batched_gemm", 1, False)
        return is_lone and key.x_scheme == key.w_scheme == "int8"
    if not key.w_scheme:
        return not key.x_scheme
    # The caller may have quantised `x` already, however few its rows are.
    x_formats = (activation_format(key.w_scheme, is_decode=d) for d in (rows <= DECODE_ROWS, False))
    return (key.x_scheme or None) in x_formats and (key.is_ragged or key.groups == 1)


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
