"""Describes problems in the extension's own types, by position: keywords take thrice as long."""

from __future__ import annotations

import functools
from typing import Any

import torch

from gemm_dispatch.activations import Activation
from gemm_dispatch.backends import cost
from gemm_dispatch.backends.native.extension import kernels
from gemm_dispatch.formats import FORMATS
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import VECTOR_BYTES, Counts, Operand, Problem, Quantization, dtype_name

_NO_COUNTS = Counts()


@functools.cache
def native_dtype(dtype: torch.dtype) -> Any:
    return getattr(kernels().DType, dtype_name(dtype))


def native_shape(
    problem: Problem, *, streams_weights: bool | None = None, spared_percent: int = 0
) -> Any:
    counts = problem.counts or _NO_COUNTS
    return kernels().GemmShape(
        problem.device.handle.index,
        native_dtype(problem.dtype),
        problem.groups,
        problem.stored_rows,
        problem.n,
        problem.k,
        problem.x.strides,
        problem.w.strides,
        problem.out.strides,
        problem.bias.strides if problem.bias else None,
        problem.alignment,
        _native_grouping(problem.counts),
        counts.dtype == torch.int64,
        counts.stride,
        native_quantization(problem.x.quantization),
        native_quantization(problem.w.quantization),
        cost.streams_weights(problem) if streams_weights is None else streams_weights,
        counts.are_settled,
        counts.zeroes_tail,
        spared_percent,
    )


@functools.lru_cache(maxsize=256)
def _native_grouping(counts: Counts | None) -> Any:
    kinds = kernels().Grouping
    if counts is None:
        return kinds.uniform
    if counts.capacity is not None:
        return kinds.masked
    return kinds.offsets if counts.cumulative else kinds.counts


@functools.lru_cache(maxsize=256)
def native_quantization(quantization: Quantization | None) -> Any:
    if quantization is None:
        return kernels().Quantization()
    format = FORMATS[quantization.format]
    return kernels().Quantization(
        getattr(kernels().Format, format.runs_as or format.name),
        quantization.group_size,
        quantization.scales.strides if quantization.scales else (0, 0, 0),
        quantization.extras[0].strides if quantization.extras else (0, 0, 0),
        native_dtype(quantization.scales_dtype),
        format.has_power_scales,
    )


@functools.lru_cache(maxsize=256)
def native_layout(tokens: Operand) -> Any:
    return kernels().TokenLayout(tokens.row, tokens.col, tokens.alignment == VECTOR_BYTES)


@functools.lru_cache(maxsize=256)
def native_activation(activation: Activation) -> Any:
    module = kernels()
    return module.Activation(
        getattr(module.Function, activation.function),
        getattr(module.Gating, activation.gating),
        activation.alpha,
        activation.limit,
        activation.offset,
        activation.up_limit,
    )


def native_choices(problem: LayerProblem) -> Any:
    choices = problem.choices
    return kernels().ChoicesShape(
        problem.tokens,
        problem.top_k,
        problem.experts,
        choices.ids_strides,
        choices.weights_strides,
        choices.ids_dtype == torch.int64,
        native_dtype(choices.weights_dtype),
        choices.map_dtype is not None,
        choices.map_dtype == torch.int64,
        choices.map_size,
        choices.map_stride,
    )
