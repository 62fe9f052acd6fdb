"""Decides what to tune."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from gemm_dispatch.dispatch.table_key import SCHEMES, AnyKey, Key, LayerKey, aligned_inputs, bucket
from gemm_dispatch.formats import activation_format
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
    for projection in shard.projections:
        key = _gemm_key(shard, dtype, ep, projection)
        for rows in (math.ceil(count * model.top_k / ep) for count in tokens):
            jobs.append(Job(key, rows, max(model.top_k // ep, 1)))
    if model.experts > 1:
        layer = _layer_key(shard, dtype, ep)
        jobs += [Job(layer, count * model.top_k, model.top_k) for count in tokens]
    return jobs


def _gemm_key(model: Model, dtype: str, ep: int, projection: str) -> Key:
    (n, k), scheme = model.projections[projection], model.schemes[projection]
    itemsize = getattr(torch, dtype).itemsize
    x_scheme = activation_format(scheme) or ""
    x_alignment = math.gcd(VECTOR_BYTES, k if x_scheme else k * itemsize)
    layout, w_alignment = _storage(model, dtype, projection, model.gemms_transposed)
    alignment = math.gcd(n * itemsize, x_alignment, w_alignment)
    return Key(
        "group_gemm" if model.experts > 1 else "batched_gemm",
        dtype,
        model.experts // ep,
        n,
        k,
        w_layout=layout,
        alignment=alignment,
        bias=model.bias,
        x_scheme=x_scheme,
        w_scheme=scheme,
        aligned=aligned_inputs(x_alignment, w_alignment, alignment),
    )


def _storage(model: Model, dtype: str, projection: str, transposed: bool) -> tuple[str, int]:
    """Layout and alignment. `quantize` stores `[N, K]`, 4-bit rows in whole vectors."""
    (n, k), scheme = model.projections[projection], model.schemes[projection]
    if scheme:
        return "row", math.gcd(VECTOR_BYTES, k) if SCHEMES[scheme][0].bits == 8 else VECTOR_BYTES
    layout, pitch = ("col", n) if transposed and model.experts > 1 else ("row", k)
    return layout, math.gcd(VECTOR_BYTES, pitch * getattr(torch, dtype).itemsize)


def _layer_key(model: Model, dtype: str, ep: int) -> LayerKey:
    (w13_layout, w13_alignment), (w2_layout, w2_alignment) = (
        _storage(model, dtype, projection, model.transposed) for projection in model.projections
    )
    bias = model.bias or model.layer_bias
    row_bytes = model.hidden * getattr(torch, dtype).itemsize
    return LayerKey(
        dtype,
        model.experts // ep,
        model.top_k,
        model.hidden,
        model.intermediate,
        "interleaved" if model.interleaved else "halves" if model.gated else "none",
        w13_layout=w13_layout,
        w2_layout=w2_layout,
        alignment=math.gcd(row_bytes, w13_alignment, w2_alignment),
        w13_bias=bias,
        w2_bias=bias,
        map_size=model.experts if ep > 1 else 0,
        w13_scheme=model.schemes["w13"],
        w2_scheme=model.schemes["w2"],
    )


def in_order(jobs: Iterable[Job]) -> list[Job]:
    """The first job of each bucket, with each key's together so that they share its weights."""
    by_key: dict[AnyKey, dict[int, Job]] = {}
    for job in jobs:
        by_key.setdefault(job.key, {}).setdefault(bucket(job.rows), job)
    return [buckets[rows] for buckets in by_key.values() for rows in sorted(buckets)]
