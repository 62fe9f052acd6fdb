"""Decides what to tune."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from gemm_dispatch.dispatch.table_key import SCHEMES, AnyKey, Key, LayerKey, aligned_inputs, bucket
from gemm_dispatch.formats import DECODE_ROWS, activation_format
from gemm_dispatch.problem import VECTOR_BYTES, Device
from gemm_dispatch.tune.presets import Model

_GPU_MODELS = ("granite-1b", "qwen3-30b", "dsv3-tp8", "qwen3-next", "mixtral", "wide-128")
_CPU_MODELS = ("granite-1b",)


class Job(NamedTuple):
    """One entry to make."""

    key: AnyKey
    rows: int
    top_k: int = 1


def default_models(device: Device) -> Sequence[str]:
    return _GPU_MODELS if device.is_cuda else _CPU_MODELS


def default_tokens(device: Device) -> list[int]:
    return [1 << power for power in range(14 if device.is_cuda else 7)]


def model_jobs(
    model: Model, tokens: Sequence[int], dtype: str, tp: int = 1, ep: int = 1
) -> list[Job]:
    """One rank's GEMMs and layer, when `tp` ranks split each expert and `ep` share them out."""
    if model.intermediate % tp:
        raise ValueError(
            f"--tp {tp} does not divide {model.name}'s intermediate size, {model.intermediate}"
        )
    if model.experts % ep:
        raise ValueError(f"--ep {ep} does not divide {model.name}'s {model.experts} expert(s)")
    shard = replace(model, intermediate=model.intermediate // tp)
    jobs = []
    for n, k in shard.projections.values():
        for rows in (math.ceil(count * model.top_k / ep) for count in tokens):
            key = _gemm_key(shard, dtype, ep, rows, n, k)
            jobs.append(Job(key, rows, max(model.top_k // ep, 1)))
    if model.experts > 1:
        layer = _layer_key(shard, dtype, ep)
        jobs += [Job(layer, count * model.top_k, model.top_k) for count in tokens]
    return jobs


def _gemm_key(model: Model, dtype: str, ep: int, rows: int, n: int, k: int) -> Key:
    itemsize = getattr(torch, dtype).itemsize
    x_scheme = activation_format(model.scheme, is_decode=rows <= DECODE_ROWS) or ""
    x_alignment = math.gcd(VECTOR_BYTES, k if x_scheme else k * itemsize)
    w_alignment = _row_alignment(model, dtype, k)
    alignment = math.gcd(n * itemsize, x_alignment, w_alignment)
    return Key(
        "group_gemm" if model.experts > 1 else "batched_gemm",
        dtype,
        model.experts // ep,
        n,
        k,
        alignment=alignment,
        bias=model.bias,
        x_scheme=x_scheme,
        w_scheme=model.scheme,
        aligned=aligned_inputs(x_alignment, w_alignment, alignment),
    )


def _row_alignment(model: Model, dtype: str, size: int) -> int:
    """That of weights with `size` values to a row. 4-bit rows are whole vectors."""
    if not model.scheme:
        return math.gcd(VECTOR_BYTES, size * getattr(torch, dtype).itemsize)
    return math.gcd(VECTOR_BYTES, size) if SCHEMES[model.scheme][0].bits == 8 else VECTOR_BYTES


def _layer_key(model: Model, dtype: str, ep: int) -> LayerKey:
    up, hidden = model.projections["w13"]
    transposed = model.transposed and not model.scheme  # `quantize` stores `[N, K]`
    layout, bias = "col" if transposed else "row", model.bias or model.layer_bias
    pitches = (up, hidden) if transposed else (hidden, model.intermediate)
    itemsize = getattr(torch, dtype).itemsize
    return LayerKey(
        dtype,
        model.experts // ep,
        model.top_k,
        hidden,
        model.intermediate,
        "interleaved" if model.interleaved else "halves" if model.gated else "none",
        w13_layout=layout,
        w2_layout=layout,
        alignment=math.gcd(hidden * itemsize, *(_row_alignment(model, dtype, p) for p in pitches)),
        w13_bias=bias,
        w2_bias=bias,
        map_size=model.experts if ep > 1 else 0,
        w13_scheme=model.scheme,
        w2_scheme=model.scheme,
    )


def in_order(jobs: Iterable[Job]) -> list[Job]:
    """The first job of each bucket, with each key's together so that they share its weights."""
    by_key: dict[AnyKey, dict[int, Job]] = {}
    for job in jobs:
        by_key.setdefault(job.key, {}).setdefault(bucket(job.rows), job)
    return [buckets[rows] for buckets in by_key.values() for rows in sorted(buckets)]
