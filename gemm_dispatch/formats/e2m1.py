"""The 4-bit float."""

from __future__ import annotations

import torch
from torch import Tensor

LARGEST = 6


def encode(weights: Tensor, scales: Tensor) -> Tensor:
    """The nibbles nearest to their quotients, ties to even."""
    sizes = weights.abs().div_(scales).nan_to_num_()
    # It counts in halves up to 2, in ones up to 4, and in twos up to 6.
    codes = torch.minimum((sizes * 2).round_(), sizes.round().add_(2))
    codes = torch.minimum(codes, sizes.mul_(0.5).round_().add_(4)).clamp_(max=7)
    return codes.to(torch.uint8) | weights.signbit().to(torch.uint8) << 3


def decode(nibbles: Tensor, dtype: torch.dtype) -> Tensor:
    # With its sign on top and its exponent at the foot of an fp16's, only the bias is wrong.
    bits = (nibbles.to(torch.int16) << 12 >> 3) & ~0x71FF
    return bits.view(torch.float16).to(dtype) * 2**14
