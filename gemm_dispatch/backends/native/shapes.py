"""Describes problems in the extension's own types."""

from __future__ import annotations

import functools
from typing import Any

import torch

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.native.extension import kernels
from gemm_dispatch.layer_problem import Activation, LayerProblem
from gemm_dispatch.problem import VECTOR_BYTES, Counts, Operand, Problem, Quantization, dtype_name

_NO_COUNTS = Counts()


@functools.cache
def native_dtype(dtype: torch.dtype) -> Any:
    return getattr(kernels().DType, dtype_name(dtype))


def native_shape(problem: Problem, *, streams_weights: bool = False) -> Any:
    counts = problem.counts or _NO_COUNTS
    grouping = "uniform" if not problem.counts else "offsets" if counts.cumulative else "counts"
    return kernels().GemmShape(
        device=problem.device.handle.index,
        dtype=native_dtype(problem.dtype),
        groups=problem.groups,
        rows=problem.stored_rows,
        n=problem.n,
        k=problem.k,
        x=problem.x.strides,
        w=problem.w.strides,
        out=problem.out.strides,
        bias=problem.bias.strides if problem.bias else None,
        alignment=problem.alignment,
        grouping=getattr(kernels().Grouping, "masked" if problem.is_masked else grouping),
        counts_are_int64=counts.dtype == torch.int64,
        counts_stride=counts.stride,
        x_quantization=_native_quantization(problem.x.quantization),
        w_quantization=_native_quantization(problem.w.quantization),
        streams_weights=streams_weights or cost.streams_weights(problem),
    )


@functools.lru_cache(maxsize=256)
def _native_quantization(quantization: Quantization | None) -> Any:
    if quantization is None:
        return kernels().Quantization()
    return kernels().Quantization(
        getattr(kernels().Format, quantization.format),
        quantization.group_size,
        quantization.scales.strides if quantization.scales else (0, 0, 0),
        native_dtype(quantization.scales_dtype),
    )


def native_layout(tokens: Operand) -> Any:
    return kernels().TokenLayout(tokens.row, tokens.col, tokens.alignment == VECTOR_BYTES)


@functools.cache
def native_activation(activation: Activation) -> Any:
    module = kernels()
    return module.Activation(
        getattr(module.Function, activation.function),
        getattr(module.Gating, activation.gating),
        activation.alpha,
        activation.limit,
        activation.offset,
    )


def native_choices(problem: LayerProblem) -> Any:
    choices = problem.choices
    return kernels().ChoicesShape(
        tokens=problem.tokens,
        top_k=problem.top_k,
        experts=problem.experts,
        ids=choices.ids_strides,
        weights=choices.weights_strides,
        ids_are_int64=choices.ids_dtype == torch.int64,
        weights_dtype=native_dtype(choices.weights_dtype),
        has_map=choices.map_dtype is not None,
        map_is_int64=choices.map_dtype == torch.int64,
        map_size=choices.map_size,
        map_stride=choices.map_stride,
    )
