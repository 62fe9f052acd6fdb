"""The entries that a model needs, as one rank runs it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from gemm_dispatch.dispatch.table_key import Key, LayerKey, aligned_inputs, schemes
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.ops.layer_weights import shard_experts
from gemm_dispatch.problem import VECTOR_BYTES, Device
from gemm_dispatch.quant.weights import quantize
from gemm_dispatch.tune.jobs import Job
from gemm_dispatch.tune.jobs.presets import Model
from gemm_dispatch.tune.workloads.layer import BY_GATING

_GPU_MODELS = ("granite-1b", "qwen3-30b", "dsv3-tp8", "qwen3-next", "mixtral", "wide-128")
_CPU_MODELS = ("granite-1b",)


def default_models(device: Device) -> Sequence[str]:
    return _GPU_MODELS if device.is_cuda else _CPU_MODELS


def default_tokens(device: Device) -> list[int]:
    return [1 << power for power in range(14 if device.is_cuda else 7)]


def model_jobs(
    model: Model, tokens: Sequence[int], dtype: str, tp: int = 1, ep: int = 1
) -> list[Job]:
    """The ranks' GEMMs and layers, when `tp` ranks split each expert and `ep` share them out."""
    if model.experts % ep:
        raise ValueError(f"--ep {ep} does not divide {model.name}'s {model.experts} expert(s)")
    jobs = []
    for width in _shard_widths(model, dtype, tp):
        shard = replace(model, intermediate=width)
        for projection in shard.projections:
            key = _gemm_key(shard, dtype, ep, projection)
            for rows in (math.ceil(count * model.top_k / ep) for count in tokens):
                jobs.append(Job(key, rows, max(model.top_k // ep, 1)))
        if model.experts > 1:
            layer = _layer_key(shard, dtype, ep)
            jobs += [Job(layer, count * model.top_k, model.top_k) for count in tokens]
    return jobs


def _shard_widths(model: Model, dtype: str, tp: int) -> list[int]:
    """The intermediate sizes that `shard_experts` deals out, asked of a layer with no experts."""

    def weights(projection: str) -> AnyTensor:
        plain = torch.empty(0, *model.projections[projection], dtype=getattr(torch, dtype))
        if not (scheme := model.schemes[projection]):
            return plain
        format, group_size = schemes()[scheme]
        return quantize(plain, format.name, group_size=group_size or None)

    layer, activation = (weights("w13"), weights("w2")), BY_GATING[model.gating].name
    ranks = min(tp, model.intermediate)  # any more get nothing
    shards = (shard_experts(*layer, rank, ranks, activation=activation) for rank in range(ranks))
    return sorted({w2.shape[2] for _, w2, *_ in shards} - {0}, reverse=True)


def _gemm_key(model: Model, dtype: str, ep: int, projection: str) -> Key:
    (n, k), scheme = model.projections[projection], model.schemes[projection]
    itemsize = getattr(torch, dtype).itemsize
    x_scheme = (scheme and schemes()[scheme][0].input_format) or ""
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
    """Layout and alignment. `quantize` stores `[N, K]`."""
    (n, k), scheme = model.projections[projection], model.schemes[projection]
    if scheme:
        return "row", math.gcd(VECTOR_BYTES, schemes()[scheme][0].stored_size(k))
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
        model.gating,
        w13_layout=w13_layout,
        w2_layout=w2_layout,
        alignment=math.gcd(row_bytes, w13_alignment, w2_alignment),
        w13_bias=bias,
        w2_bias=bias,
        map_size=model.experts if ep > 1 else 0,
        w13_scheme=model.schemes["w13"],
        w2_scheme=model.schemes["w2"],
    )
