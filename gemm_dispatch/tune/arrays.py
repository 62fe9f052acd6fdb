"""Random tensors, plain and quantised, in a given layout and alignment."""

from __future__ import annotations

import copy
import functools
import math

import torch
from torch import Tensor

from gemm_dispatch.dispatch.table_key import SCHEMES
from gemm_dispatch.formats import blocks
from gemm_dispatch.ops.arrays import as_array
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.problem import VECTOR_BYTES, Array, Scaled
from gemm_dispatch.quant import codec
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.quant.weights import quantize

SCALE_SPREAD = 1.6
"""Scales differ from the typical one by up to this factor, so that a wrong one shows."""
_RANDOM_PERIOD = 4_194_301  # prime, so no tile or stride lines up with it
_E8M0_BIAS = 127


def plain(tensor: AnyTensor) -> Tensor:
    if isinstance(tensor, QuantizedTensor):
        raise ValueError(f"takes no {tensor.format} operand")
    return tensor


def for_kernels(tensor: AnyTensor) -> Array:
    is_unscaled = isinstance(tensor, Tensor) and tensor.dtype == torch.int8
    return Scaled(plain(tensor), None) if is_unscaled else as_array(tensor)


class RandomArrays:
    """Each repeats one random block, which is far quicker than drawing gigabytes."""

    def __init__(self, dtype: torch.dtype, alignment: int, device: torch.device, seed: int) -> None:
        self._dtype, self._alignment, self._device = dtype, alignment, device
        self.generator = torch.Generator(device).manual_seed(seed)

    def aligned_to(self, alignment: int) -> RandomArrays:
        """Arrays of another alignment, from the same generator."""
        other = copy.copy(self)
        other._alignment = alignment
        return other

    def normal(self, shape: tuple[int, ...], layout: str, std: float = 1.0) -> Tensor:
        """In the alignment's class, and with its last two dimensions in `layout`."""
        place = _Placement(shape, layout, self._dtype.itemsize, self._alignment)
        block = torch.empty(place.period, device=self._device)
        return place.fill(block.normal_(std=std, generator=self.generator).to(self._dtype))

    def weights(self, shape: tuple[int, ...], layout: str, scheme: str) -> AnyTensor:
        """They keep the variance of what they multiply."""
        std = shape[-1] ** -0.5
        if not scheme:
            return self.normal(shape, layout, std)
        return self._quantized(shape, layout, scheme, std, SCHEMES[scheme][0].block_rows)

    def activations(self, shape: tuple[int, ...], layout: str, scheme: str) -> AnyTensor:
        return (
            self._quantized(shape, layout, scheme, 1, 1) if scheme else self.normal(shape, layout)
        )

    def _quantized(
        self, shape: tuple[int, ...], layout: str, scheme: str, std: float, block_rows: int
    ) -> AnyTensor:
        """For `int_matmul`, which has no scales, a plain int8 tensor."""
        (format, group_size), (*groups, rows, k) = SCHEMES[scheme], shape
        sample, sample_std = _sample(scheme)
        row_bytes = k if format.bits == 8 else codec.packed_size(k)
        place = _Placement((*groups, rows, row_bytes), layout, 1, self._alignment)
        picks = torch.empty(place.period, dtype=torch.int64, device=self._device)
        picks.random_(len(sample), generator=self.generator)
        values = place.fill(sample.to(self._device)[picks]).view(format.values_dtype)
        if self._dtype == torch.int32:
            return values
        if format.bits == 4 and k % codec.PACK:
            last = values[..., -codec.PACK_BYTES :]
            zero = codec.INT4_ZERO if format.name == "int4" else 0
            last.copy_(codec.pack_nibbles(codec.unpack_nibbles(last, k % codec.PACK), zero))
        scales_shape = (*groups, blocks(rows, block_rows), blocks(k, group_size))
        scales = self._scales(scales_shape, format.name, std / sample_std)
        return QuantizedTensor(
            format.name, values, scales, shape, self._dtype, group_size, block_rows
        )

    def _scales(self, shape: tuple[int, ...], format: str, typical: float) -> Tensor:
        half = torch.float16 if self._dtype == torch.float16 else torch.bfloat16
        if dtype := {"int4": half, "mxfp4": torch.uint8}.get(format):
            place = _Placement(shape, "col", dtype.itemsize, VECTOR_BYTES)
        else:  # contiguous
            dtype, place = torch.float32, _Placement(shape, "row", VECTOR_BYTES, VECTOR_BYTES)
        middle, spread = math.log2(typical), math.log2(SCALE_SPREAD)
        exponents = torch.empty(place.period, device=self._device)
        exponents.uniform_(middle - spread, middle + spread, generator=self.generator)
        block = exponents.round() + _E8M0_BIAS if format == "mxfp4" else exponents.exp2()
        return place.fill(block.to(dtype))


class _Placement:
    """Where an array's elements lie in its storage."""

    def __init__(self, shape: tuple[int, ...], layout: str, itemsize: int, alignment: int) -> None:
        *groups, rows, cols = self._shape = shape
        unit = max(alignment // itemsize, 1)
        outer, inner = (cols, rows) if layout == "col" else (rows, cols)
        step = 2 * unit if layout == "strided" else 1
        pitch = -(-inner * step // unit) * unit
        if layout != "row":
            pitch = max(pitch, 2 * unit)  # a pitch of 1 would make it a row layout
        self._strides = (outer * pitch, *((step, pitch) if layout == "col" else (pitch, step)))
        self._offset = unit if alignment < VECTOR_BYTES else 0
        self._size = self._offset + math.prod(groups) * outer * pitch
        self.period = min(self._size, _RANDOM_PERIOD)

    def fill(self, block: Tensor) -> Tensor:
        storage = block.repeat(-(-self._size // len(block)))
        return storage.as_strided(self._shape, self._strides[-len(self._shape) :], self._offset)


@functools.cache
def _sample(scheme: str) -> tuple[Tensor, float]:
    """The bytes of some normal weights, and their values' size before scaling."""
    format, group_size = SCHEMES[scheme]
    weights = torch.randn(32, 2048, generator=torch.Generator().manual_seed(0))
    values = quantize(weights, format.name, group_size=group_size or None).values
    raw = codec.raw_values(format.name, values, weights.shape[1], torch.float32)
    return values.view(torch.uint8).flatten(), float(raw.std())
