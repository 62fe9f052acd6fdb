"""Random tensors, plain and quantised, in a given layout and alignment."""

from __future__ import annotations

import copy
import functools
import math

import torch
from torch import Tensor

from gemm_dispatch.dispatch.table_key import schemes
from gemm_dispatch.formats import Format, blocks
from gemm_dispatch.ops.arrays import as_array
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.problem import VECTOR_BYTES, Array, Scaled
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.quant.weights import quantize

SCALE_SPREAD = 1.6
"""Scales differ from the typical one by up to this factor, so that a wrong one shows."""
_RANDOM_PERIOD = 4_194_301  # prime, so no tile or stride lines up with it
_SAMPLE_ROWS, _SAMPLE_K = 32, 2048


def plain(tensor: AnyTensor) -> Tensor:
    if isinstance(tensor, QuantizedTensor):
        raise ValueError(f"takes no {tensor.format} operand")
    return tensor


def format_of(tensor: AnyTensor) -> str | None:
    return tensor.format if isinstance(tensor, QuantizedTensor) else None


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
        block = torch.empty(min(place.size, _RANDOM_PERIOD), device=self._device)
        return place.fill(block.normal_(std=std, generator=self.generator).to(self._dtype))

    def weights(self, shape: tuple[int, ...], layout: str, scheme: str) -> AnyTensor:
        """They keep the variance of what they multiply."""
        std = shape[-1] ** -0.5
        if not scheme:
            return self.normal(shape, layout, std)
        return self._quantized(shape, layout, scheme, std, schemes()[scheme][0].block_rows)

    def activations(self, shape: tuple[int, ...], layout: str, scheme: str) -> AnyTensor:
        return (
            self._quantized(shape, layout, scheme, 1, 1) if scheme else self.normal(shape, layout)
        )

    def _quantized(
        self, shape: tuple[int, ...], layout: str, scheme: str, std: float, block_rows: int
    ) -> AnyTensor:
        """For `int_matmul`, which has no scales, a plain int8 tensor."""
        (format, group_size), k = schemes()[scheme], shape[-1]
        values_shape, scales_shape, *extra_shapes = format.shapes(shape, group_size, block_rows)
        # A power of two leaves the values as they are, and gives other parts about the right size.
        sample, unscaled_std = _sample(format, group_size, _SAMPLE_K, round(math.log2(std)))
        place = _Placement(values_shape, layout, 1, self._alignment)
        packs = sample.values.view(torch.uint8).view(-1, format.stored_size(1))
        values = place.fill(self._picks(packs, place.size))
        if self._dtype == torch.int32:
            return values.view(format.values_dtype)
        if format.stored_size(k + 1) == format.stored_size(k):
            _zero_padding(values, format, group_size, k)

        middle, spread = math.log2(std / unscaled_std), math.log2(SCALE_SPREAD)
        exponents = torch.empty(min(math.prod(scales_shape), _RANDOM_PERIOD), device=self._device)
        exponents.uniform_(middle - spread, middle + spread, generator=self.generator)
        parts = [_repeated(format.as_scales(exponents.exp2(), self._dtype), scales_shape)]
        for extra, sizes in zip(sample.extras, extra_shapes, strict=True):
            parts.append(_repeated(self._picks(extra.reshape(-1, 1), math.prod(sizes)), sizes))
        parts = [part.laid_out(own) for part, own in zip(format.parts[1:], parts, strict=True)]
        parts.insert(0, values.view(format.values_dtype))
        return QuantizedTensor.of_parts(format.name, parts, k, self._dtype, group_size, block_rows)

    def _picks(self, sample: Tensor, count: int) -> Tensor:
        """Whole rows of it, end to end: the bytes of a pack need not be alike."""
        rows = min(blocks(count, sample.shape[1]), _RANDOM_PERIOD)
        picks = torch.empty(rows, dtype=torch.int64, device=self._device)
        picks.random_(len(sample), generator=self.generator)
        return sample.to(self._device)[picks].flatten()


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
        self.size = self._offset + math.prod(groups) * outer * pitch

    def fill(self, block: Tensor) -> Tensor:
        storage = _repeated(block, (self.size,))
        return storage.as_strided(self._shape, self._strides[-len(self._shape) :], self._offset)


def _repeated(block: Tensor, shape: tuple[int, ...]) -> Tensor:
    size = math.prod(shape)
    return block.repeat(-(-size // len(block)))[:size].view(shape)


@functools.lru_cache(64)
def _sample(format: Format, group_size: int, k: int, log_std: int) -> tuple[QuantizedTensor, float]:
    """Some normal weights, and their standard deviation if every scale were 1."""
    weights = torch.randn(_SAMPLE_ROWS, k, generator=torch.Generator().manual_seed(0))
    sample = quantize(weights * 2.0**log_std, format.name, group_size=group_size or None)
    ones = format.as_scales(torch.ones(sample.scales.shape), weights.dtype)
    return sample, float(
        sample.with_parts([sample.values, ones, *sample.extras]).dequantize().std()
    )


def _zero_padding(values: Tensor, format: Format, group_size: int, k: int) -> None:
    """Kernels read each row's last pack whole. Its padding is the bits that no weights set."""
    last, zero = slice(-format.stored_size(1), None), format.zero_byte
    packs = _sample(format, group_size, k, 0)[0].values.view(torch.uint8)[:, last]
    used = functools.reduce(torch.bitwise_or, packs ^ zero).to(values.device)
    values[..., last] = (values[..., last] ^ zero) & used ^ zero
