"""Argument checks that the ops share. All but the overlap test work on symbolic sizes too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral

import torch
from torch import Tensor

from gemm_dispatch.formats import FORMATS
from gemm_dispatch.problem import dtype_name
from gemm_dispatch.quant.checks import FLOAT_DTYPES
from gemm_dispatch.quant.tensor import QuantizedTensor

AnyTensor = Tensor | QuantizedTensor

QUANTIZABLE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_SIZE = 2**31 - 2**16
"""Kernels hold sizes in 32 bits, and round them up to whole tiles."""


def require_tensors(
    required: Mapping[str, object], optional: Mapping[str, object], quantizable: Sequence[str] = ()
) -> None:
    for name, value in {**required, **optional}.items():
        if value is None and name in optional:
            continue
        if isinstance(value, QuantizedTensor):
            if name in quantizable:
                continue
            raise TypeError(
                f"{name} must be a plain tensor, got a QuantizedTensor: only the weights of "
                "the grouped GEMMs, linear and the layers, and the rows that they multiply, "
                "may be quantised"
            )
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
        if value.layout != torch.strided or value.is_nested:
            raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")


def require_size_types(**sizes: object) -> None:
    for name, size in sizes.items():
        if size is not None:
            require_int(name, size)


def require_int(name: str, value: object) -> None:
    if not isinstance(value, (int, torch.SymInt, Integral)) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be a bool, got {type(value).__name__}")


def require_backend_name(backend: object) -> None:
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend must be a name, got {type(backend).__name__}")


def require_rank(name: str, tensor: AnyTensor, dims: Sequence[str]) -> None:
    if len(tensor.shape) != len(dims):
        raise ValueError(f"{name} must have shape [{', '.join(dims)}], got {list(tensor.shape)}")


def require_last_dimension(name: str, tensor: AnyTensor) -> None:
    if len(tensor.shape) == 0:
        raise ValueError(f"{name} must have shape [..., K], got []")


def require_shape(
    name: str, tensor: AnyTensor | None, dims: Sequence[str], sizes: Sequence[int]
) -> None:
    if tensor is not None and tuple(tensor.shape) != tuple(sizes):
        raise ValueError(
            f"{name} must have shape [{', '.join(dims)}] = {list(sizes)}, got {list(tensor.shape)}"
        )


def require_dtype(name: str, tensor: AnyTensor, dtypes: Sequence[torch.dtype]) -> None:
    if tensor.dtype not in dtypes:
        expected = ", ".join(map(dtype_name, dtypes))
        raise TypeError(f"{name} must have one of the dtypes {expected}, got {tensor.dtype}")


def require_quantizable(name: str, tensor: AnyTensor) -> None:
    require_dtype(name, tensor, QUANTIZABLE_DTYPES)


def require_alike(name: str, first: AnyTensor, **others: AnyTensor | None) -> None:
    """All have the device of `first` and, unless they are quantised, its floating-point dtype."""
    require_dtype(name, first, FLOAT_DTYPES)
    for other, tensor in others.items():
        if isinstance(tensor, Tensor) and tensor.dtype != first.dtype:
            raise TypeError(f"{other} must have {name}'s dtype {first.dtype}, got {tensor.dtype}")
    require_same_device(name, first, **others)


def require_same_device(name: str, first: AnyTensor, **others: AnyTensor | None) -> None:
    for other, tensor in others.items():
        if tensor is not None and tensor.device != first.device:
            raise ValueError(
                f"{other} must be on {name}'s device {first.device}, got {tensor.device}"
            )
    for other, tensor in ((name, first), *others.items()):
        if isinstance(tensor, QuantizedTensor):
            require_same_device(other, tensor.values, **_side_parts(other, tensor))


def _side_parts(name: str, tensor: QuantizedTensor) -> dict[str, Tensor]:
    named = {f"{name}.scales": tensor.scales}
    for at, extra in enumerate(tensor.extras):
        named[f"{name}.extras[{at}]"] = extra
    return named


def require_well_formed(
    x: AnyTensor | None = None, hidden: AnyTensor | None = None, **weights: AnyTensor
) -> None:
    """A `QuantizedTensor`'s parts can be replaced, and kernels would read past the wrong ones."""
    for name, tensor in {"x": x, "hidden": hidden, **weights}.items():
        if not isinstance(tensor, QuantizedTensor):
            continue
        format = FORMATS[tensor.format]
        if tensor.group_size not in format.group_sizes:
            raise ValueError(
                f"{name}.group_size must be one of {format.group_sizes}, got {tensor.group_size}"
            )
        if len(tensor.parts) != len(format.parts):
            raise ValueError(f"{name} must have {len(format.parts)} parts, got {len(tensor.parts)}")
        shapes = format.shapes(tensor.shape, tensor.group_size, tensor.block_rows)
        for part, stored, shape in zip(format.parts, tensor.parts, shapes, strict=True):
            # Activations are only ever as `quantize_activations` makes them.
            require_dtype(
                f"{name}.{part.name}", stored, part.dtypes if name in weights else part.dtypes[:1]
            )
            if tuple(stored.shape) != shape:
                raise ValueError(
                    f"{name}.{part.name} must have shape {list(shape)}, got {list(stored.shape)}"
                )
        if format.is_packed and tensor.values.numel() and tensor.values.stride(-1) != 1:
            raise ValueError(f"{name}.values must have a unit stride in their last dimension")


def require_small_sizes(**tensors: AnyTensor) -> None:
    for name, tensor in tensors.items():
        if max(tensor.shape) > MAX_SIZE:
            raise ValueError(
                f"{name} must have sizes of at most {MAX_SIZE}, got {list(tensor.shape)}"
            )


def require_distinct_elements(out: Tensor, out_name: str = "out") -> None:
    reach = 1
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride < reach and out.numel():
            raise ValueError(
                f"{out_name} must not overlap itself, got shape {list(out.shape)} "
                f"with strides {list(out.stride())}"
            )
        reach += stride * (size - 1)


def require_no_overlap(
    out: Tensor, out_name: str = "out", in_place: str = "", /, **inputs: AnyTensor | None
) -> None:
    """But it may be the very input that `in_place` names."""
    storage = out.untyped_storage()
    start, size = storage.data_ptr(), storage.nbytes()
    for name, tensor in inputs.items():
        if tensor is None:
            continue
        if isinstance(tensor, QuantizedTensor):
            require_no_overlap(out, out_name, **{name: tensor.values}, **_side_parts(name, tensor))
            continue
        other = tensor.untyped_storage()  # nearly always elsewhere, which is quick to see
        if -other.nbytes() < other.data_ptr() - start < size and _may_overlap(out, tensor):
            if name == in_place and tensor.is_set_to(out):
                continue
            raise ValueError(
                f"{out_name} must not overlap an input, but it shares memory with {name}"
            )


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    if not a.numel() or not b.numel() or a.is_meta:
        return False
    gap = b.data_ptr() - a.data_ptr()
    if gap >= _extent(a) or -gap >= _extent(b):
        return False
    # Column slices of one buffer interleave without touching: compare them within one pitch.
    pitches = {stride * t.element_size() for t in (a, b) for stride in t.stride() if stride}
    return not any(_extent(a, p) <= gap % p <= p - _extent(b, p) for p in pitches)


def _extent(tensor: Tensor, pitch: int = 0) -> int:
    """The bytes from its first element to the end of its last, less whole steps of `pitch`."""
    item = tensor.element_size()
    steps = zip(tensor.shape, (stride * item for stride in tensor.stride()), strict=True)
    return item + sum((size - 1) * step for size, step in steps if not pitch or step % pitch)
