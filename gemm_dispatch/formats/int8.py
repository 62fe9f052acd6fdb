"""`int8`: a scale for each row."""

from __future__ import annotations

import torch

from gemm_dispatch.formats.bytes import ByteFormat
from gemm_dispatch.formats.format import FLOAT_SCALES, Part, Parts, Published, require_shape


class Int8(ByteFormat):
    name = input_format = "int8"
    parts = Part("values", (torch.int8,)), Part("scales", FLOAT_SCALES)
    group_sizes, largest_value = (0,), 127

    def read(
        self, parts: Parts, stated: tuple[int, ...] | None, group_size: int | None
    ) -> Published:
        values, scales = parts
        rows = values.shape[:-1]
        require_shape("scales", scales, "[..., N] or [..., N, 1]", rows, (*rows, 1))
        return Published((values, scales.view(*rows, 1)), tuple(values.shape), 0)
