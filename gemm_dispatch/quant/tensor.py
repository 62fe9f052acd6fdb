"""`QuantizedTensor`: values, their scales, and what they stand for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, final

import torch
from torch import Tensor

from gemm_dispatch.formats import FORMATS
from gemm_dispatch.problem import dtype_name
from gemm_dispatch.quant import checkpoint, checks
from gemm_dispatch.torch_versions import register_container


@final
class QuantizedTensor:
    """Weights `[..., N, K]` or activations `[..., T, K]` in a quantised format.

    `quantize`, `quantize_activations` and `from_checkpoint` make one. The constructor checks
    nothing, and takes its parts as the kernels read them.
    """

    extras: tuple[Tensor, ...] = ()
    """The format's parts after the scales."""

    def __init__(
        self,
        format: str,
        values: Tensor,
        scales: Tensor,
        shape: Sequence[int],
        dtype: torch.dtype,
        group_size: int,
        block_rows: int,
        extras: tuple[Tensor, ...] = (),
    ) -> None:
        self.format = format
        self.values = values
        self.scales = scales
        self.extras = extras
        self.dtype = dtype
        """The float dtype that it stands for: a result's when it is `x`. Weights suit any."""
        self.group_size = group_size
        """How many values along K share a scale; 0 for all."""
        self.block_rows = block_rows
        """How many rows share a scale."""
        # Other sizes are read off the values, so that they can be symbolic under torch.compile.
        self._packed_k = shape[-1] if FORMATS[format].is_packed else None

    @classmethod
    def of_parts(
        cls,
        format: str,
        parts: Sequence[Tensor],
        k: int,
        dtype: torch.dtype,
        group_size: int,
        block_rows: int,
    ) -> QuantizedTensor:
        return cls(
            format, parts[0], parts[1], (k,), dtype, group_size, block_rows, tuple(parts[2:])
        )

    @classmethod
    def from_checkpoint(
        cls,
        format: str,
        values: Tensor,
        scales: Tensor,
        *,
        weight_shape: Tensor | Sequence[int] | None = None,
        group_size: int | None = None,
        dtype: torch.dtype | None = None,
        layout: str | None = None,
        input_format: str | None = None,
        **extras: Tensor,
    ) -> QuantizedTensor:
        """Weights as published. 8-bit values and scales are used in place; 4-bit ones are copied.

        - `"fp8_block"`: DeepSeek's and Qwen's `weight` and `weight_scale_inv`.
          `"fp8_block_ue8m0"` takes the same.
        - `"fp8"`, `"int8"`: `[..., N, K]`, with a scale for each row, for each half of a matrix,
          for each matrix, or for all. Scales that rows share are copied.
        - `"int4"`: compressed-tensors' `weight_packed` and `weight_scale`. `weight_shape` is needed
          if K is no multiple of 8, and `group_size` if the shapes leave it in doubt. With a
          `layout` of `"gptq"`, `"gptq_v2"` or `"awq"`, their `qweight` and `scales`.
        - `"int4_zp"`: the same, and as `zero_points` the `weight_zero_point` or `qzeros`.
        - `"mxfp4"`: gpt-oss's `*_blocks`, or those flattened to `[..., N, K / 2]`, and `*_scales`.
        - `"nvfp4"`: ModelOpt's `weight` and `weight_scale`, and as `global_scales` its
          `weight_scale_2`, in any shape that `fp8`'s scales may have.

        `dtype` is by default that of `int4`'s scales, and bf16 for the other formats.
        `input_format` is as for `quantize`.
        """
        format = checks.format_named(format, input_format).name
        given = {"values": values, "scales": scales, **extras}
        parts, shape, size = checkpoint.read(format, given, weight_shape, group_size, layout)
        if dtype is None:
            dtype = scales.dtype if FORMATS[format].casts_scales else torch.bfloat16
        checks.require_float_dtype(dtype)
        return cls.of_parts(format, parts, shape[-1], dtype, size, FORMATS[format].block_rows)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.values, self.scales, *self.extras

    @property
    def input_format(self) -> str | None:
        """What activations are quantised to before they meet it; None if they stay plain."""
        return FORMATS[self.format].input_format

    @property
    def shape(self) -> torch.Size:
        if self._packed_k is None:
            return self.values.shape
        return torch.Size((*self.values.shape[:-1], self._packed_k))

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The plain tensor that it stands for, by default in its own `dtype`."""
        dtype = self.dtype if dtype is None else dtype
        checks.require_float_dtype(dtype)
        blocking = self.shape[-1], self.group_size, self.block_rows
        return FORMATS[self.format].decode(self.parts, *blocking, dtype)

    def to(
        self,
        device: torch.device | str | int | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
    ) -> QuantizedTensor:
        """Moves it. A dtype changes `dtype` and casts `int4` scales, never the values."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        scales = self.scales
        if dtype is not None:
            checks.require_float_dtype(dtype)
            if FORMATS[self.format].casts_scales:
                scales = scales.to(torch.float32 if dtype == torch.float64 else dtype)
        values = self.values.to(device=device, non_blocking=non_blocking)
        # The host must wait for scales that it may have to lay out again.
        non_blocking = non_blocking and not (values.is_cpu and self._packed_k is not None)
        others = (
            part.to(device=device, non_blocking=non_blocking) for part in (scales, *self.extras)
        )
        return self.with_parts([values, *others], dtype)

    def cuda(self, device: torch.device | str | int | None = None) -> QuantizedTensor:
        return self.with_parts([part.cuda(device) for part in self.parts])

    def cpu(self) -> QuantizedTensor:
        return self.to("cpu")

    def clone(self) -> QuantizedTensor:
        return self.with_parts([part.clone() for part in self.parts])

    def __len__(self) -> int:
        return self.values.shape[0]

    def __iter__(self) -> Iterator[QuantizedTensor]:
        """Without this, Python would take a matrix's refusal to be indexed for its end."""
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int | slice | list[int] | Tensor | None) -> QuantizedTensor:
        """Some of the experts, or of a matrix's rows. `None` makes a matrix one expert."""
        if isinstance(index, tuple) or (isinstance(index, Tensor) and index.dim() > 1):
            raise IndexError("a QuantizedTensor is indexed along its first dimension only")
        if isinstance(index, (list, Tensor)):  # old versions of torch gather no fp8
            values = self.values.view(torch.uint8)[index].view(self.values.dtype)
        else:
            values = self.values[index]
        if values.dim() < 2:
            raise IndexError(f"indexing {self} must leave a matrix, got the index {index!r}")
        if self.values.dim() == 2 and self.block_rows > 1 and index is not None:
            raise IndexError(f"the rows of {self} share their scales, and cannot be indexed")
        return self.with_parts([values, *(part[index] for part in self.parts[1:])])

    def __repr__(self) -> str:
        groups = f", group_size={self.group_size}" * (len(FORMATS[self.format].group_sizes) > 1)
        return (
            f"QuantizedTensor({self.format}, shape={list(self.shape)}{groups}, "
            f"dtype={dtype_name(self.dtype)}, device={self.device})"
        )

    # torch cannot unpickle an fp8 tensor, so the values travel as bytes.
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"values": self.values.view(torch.uint8)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, values=state["values"].view(FORMATS[state["format"]].values_dtype))

    def with_parts(
        self, parts: Sequence[Tensor], dtype: torch.dtype | None = None, k: int | None = None
    ) -> QuantizedTensor:
        """Another in this format, whose parts are laid out as the kernels need."""
        described = zip(FORMATS[self.format].parts, parts, strict=True)
        parts, k = (
            [part.laid_out(tensor) for part, tensor in described],
            self.shape[-1] if k is None else k,
        )
        return self.of_parts(
            self.format, parts, k, dtype or self.dtype, self.group_size, self.block_rows
        )


def _flatten(tensor: QuantizedTensor) -> tuple[list[Any], Any]:
    context = tensor.format, tensor._packed_k, tensor.dtype, tensor.group_size, tensor.block_rows
    return [tensor.values, tensor.scales, tensor.extras], context


def _unflatten(leaves: Iterable[Any], context: Any) -> QuantizedTensor:
    (values, scales, extras), (format, k, dtype, group_size, block_rows) = leaves, context
    return QuantizedTensor(format, values, scales, (k,), dtype, group_size, block_rows, extras)


def _to_json(context: Any) -> list[Any]:
    format, k, dtype, *blocking = context
    return [format, k, dtype_name(dtype), *blocking]


def _from_json(saved: list[Any]) -> Any:
    format, k, dtype, *blocking = saved
    return format, k, getattr(torch, dtype), *blocking


register_container(
    QuantizedTensor, ("values", "scales", "extras"), _flatten, _unflatten, _to_json, _from_json
)
