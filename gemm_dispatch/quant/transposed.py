"""GPTQ's and AWQ's tensors, which run along N, as compressed-tensors would publish them."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from gemm_dispatch.formats.format import one_of, require_shape
from gemm_dispatch.formats.groups import blocks
from gemm_dispatch.formats.int4 import NIBBLES_PER_WORD
from gemm_dispatch.formats.nibbles import nibbles_of
from gemm_dispatch.quant import checks

LAYOUTS = "gptq", "gptq_v2", "awq"
_ONE_IN_EACH_NIBBLE = 0x11111111


def by_row(format: str, layout: object, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be None, {one_of(LAYOUTS)}, got {layout!r}")
    if format not in ("int4", "int4_zp"):
        raise ValueError(f"layout {layout} is for int4 and int4_zp, not {format}")
    for name, tensor in given.items():
        checks.require_matrices(name, tensor)
    values, scales = given["values"], given["scales"]
    *leading, groups, n = scales.shape
    words = blocks(n, NIBBLES_PER_WORD)
    if layout == "awq":
        require_shape("values", values, "[..., K, N / 8]", (*leading, values.shape[-2], words))
    else:
        require_shape("values", values, "[..., K / 8, N]", (*leading, values.shape[-2], n))
    parts = {
        "values": _awq_values(values, n) if layout == "awq" else values.mT,
        "scales": scales.mT,
    }

    if (zeros := given.get("zero_points")) is not None:
        checks.require_tensor("zero_points", zeros, [torch.int32])
        require_shape("zero_points", zeros, "[..., groups, N / 8]", (*leading, groups, words))
        if layout == "gptq":  # its packer takes one from each, with borrows
            zeros = zeros + _ONE_IN_EACH_NIBBLE
        columns = _awq_columns(zeros) if layout == "awq" else nibbles_of(zeros)
        parts["zero_points"] = columns[..., :n].mT
    return parts


def _awq_columns(words: Tensor) -> Tensor:
    """A word holds its even columns, and then its odd ones."""
    return torch.unflatten(nibbles_of(words), -1, (words.shape[-1], 2, 4)).mT.flatten(-3)


def _awq_values(values: Tensor, n: int) -> Tensor:
    """A matrix at a time, which bounds the temporaries."""
    *leading, k, _ = values.shape
    rows = values.new_empty((*leading, n, blocks(k, NIBBLES_PER_WORD)))
    if not rows.numel():
        return rows
    for row_words, matrix in zip(
        rows[None].flatten(0, -3), values[None].flatten(0, -3), strict=True
    ):
        nibbles = pad(_awq_columns(matrix)[:, :n].T, (0, -k % NIBBLES_PER_WORD))
        row_words.view(torch.uint8).copy_(nibbles[:, 0::2] | nibbles[:, 1::2] << 4)
    return rows
