"""Checks of the arguments from which quantised tensors are made."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gemm_dispatch.formats import FORMATS, Format, with_inputs
from gemm_dispatch.formats.format import one_of
from gemm_dispatch.problem import HALF_DTYPES, dtype_name

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def format_named(format: object, input_format: object = None) -> Format:
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, got {format!r}")
    if input_format is None:
        return FORMATS[format]
    if isinstance(input_format, str) and (found := with_inputs(format, input_format)):
        return FORMATS[found]
    choices = [repr(name) for name in (*FORMATS, "plain") if with_inputs(format, name)]
    raise ValueError(
        f"input_format must be {one_of(['None', *choices])} for {format}, got {input_format!r}"
    )


def group_size_for(format: Format, group_size: object) -> int:
    """The one given, if the format has it, or for None its usual one."""
    if group_size is None:
        return format.group_sizes[0]
    if type(group_size) is int and group_size in format.group_sizes:
        return group_size
    if format.group_sizes == (0,):
        raise ValueError(f"group_size must be None, as {format.name} has none, got {group_size!r}")
    expected = one_of([str(size) for size in format.group_sizes])
    raise ValueError(f"group_size must be {expected} for {format.name}, got {group_size!r}")


def require_model_dtype(format: str, dtype: torch.dtype) -> None:
    """A model in the wrong 16 bits would lose both precision and the tuned kernels."""
    if dtype in HALF_DTYPES and dtype not in (taken := FORMATS[format].half_dtypes):
        raise ValueError(
            f"{format} is for a model in {_one_of_dtypes(taken)}, not {dtype_name(dtype)}"
        )


def require_float_dtype(dtype: object) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be {_one_of_dtypes(FLOAT_DTYPES)}, got {dtype!r}")


def require_tensor(name: str, tensor: object, dtypes: Sequence[torch.dtype]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {_one_of_dtypes(dtypes)}, got {tensor.dtype}")


def require_matrices(name: str, tensor: Tensor) -> None:
    if tensor.dim() < 2:
        raise ValueError(f"{name} must have shape [..., N, K], got {list(tensor.shape)}")


def _one_of_dtypes(dtypes: Sequence[torch.dtype]) -> str:
    return one_of([dtype_name(dtype) for dtype in dtypes])
