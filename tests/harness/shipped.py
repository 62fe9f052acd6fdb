"""The problem that each entry of a shipped table was tuned for, made from meta tensors."""

import dataclasses

import torch

from gemm_dispatch import QuantizedTensor
from gemm_dispatch.dispatch.table_key import key_of, schemes
from gemm_dispatch.ops.explain import PROBLEM_OF
from gemm_dispatch.problem import Counts

_GATINGS = {"halves": "silu", "interleaved": "swiglu_oai", "none": "relu2"}


def _empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def _weights(shape, dtype, scheme, layout):
    if scheme is None:
        *lead, n, k = shape
        return _empty(*lead, k, n, dtype=dtype).mT if layout else _empty(*shape, dtype=dtype)
    format, size = schemes()[scheme]
    dtypes = [part.dtypes[0] for part in format.parts]
    dtypes[1] = format.scales_dtype(dtype)
    described = zip(
        format.parts, format.shapes(shape, size, format.block_rows), dtypes, strict=True
    )
    parts = [part.new(sizes, own, torch.device("meta")) for part, sizes, own in described]
    return QuantizedTensor.of_parts(format.name, parts, shape[-1], dtype, size, format.block_rows)


def _layer(dtype, said, rows):
    experts, top_k, hidden, inner = (int(said[name]) for name in ("E", "top", "H", "I"))
    gating, tokens = said.get("gating", "halves"), rows // top_k
    sizes = {"w13": (inner * (1 if gating == "none" else 2), hidden), "w2": (hidden, inner)}
    return PROBLEM_OF["fused_moe"](
        _empty(tokens, hidden, dtype=dtype),
        *(_weights((experts, *sizes[w]), dtype, said.get(f"{w}:"), said.get(w)) for w in sizes),
        _empty(tokens, top_k, dtype=torch.float32),
        _empty(tokens, top_k, dtype=torch.int32),
        activation=_GATINGS[gating],
        expert_map=_empty(int(said["map"]), dtype=torch.int32) if "map" in said else None,
        **{
            f"{w}_bias": _empty(experts, sizes[w][0], dtype=dtype)
            for w in sizes
            if f"{w}_bias" in said
        },
    )


def _grouped(dtype, said, rows):
    experts, n, k = (int(said[name]) for name in "ENK")
    weights = _weights((experts, n, k), dtype, said.get("w:"), said.get("w"))
    x, counts = _empty(rows, k, dtype=dtype), _empty(experts, dtype=torch.int32)
    return dataclasses.replace(PROBLEM_OF["group_gemm"](x, weights, counts), counts=Counts())


def problem_for(key, rows, card):
    """None for a dense GEMM's key, since only a card can list cuBLASLt's kernels."""
    op, dtype, *words = key.split()
    said = dict(word.replace(":", ":=").partition("=")[::2] for word in words)
    if (make := {"fused_moe": _layer, "group_gemm": _grouped}.get(op)) is None:
        return None
    problem = dataclasses.replace(make(getattr(torch, dtype), said, rows), device=card)
    assert str(key_of(problem)) == key
    return problem
