"""SGLang reloads straight into a layer's parameters, which we may have repacked."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from gemm_dispatch.integrations.engines.weights import PROJECTIONS, Weights

writes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""Calls of each layer's loaders since its last load."""
_ONLY_WHOLE = "gemm_dispatch repacks these experts, so they reload only whole and from disk"


class Reloads:
    """An update from tensors has no `begin` and no `finish`."""

    def __init__(self, layer: Any, weights: Weights) -> None:
        self._layer, self._weights = layer, weights
        self._is_repacked, self._writes_of_a_load = False, 0
        parts = (part for name in PROJECTIONS for part in weights.parts(name))
        self._as_loaded = [(part, part.shape, part.dtype) for part in parts]

    def begin(self) -> None:
        for part, shape, dtype in self._as_loaded if self._is_repacked else ():
            memory = part.data.new_empty(0, dtype=dtype).set_(part.untyped_storage())
            if len(memory) < shape.numel():  # packing freed it
                memory = memory.new_empty(shape.numel())
            part.data = memory[: shape.numel()].view(shape).zero_()  # loaders skip any padding
        self._is_repacked = False

    def admits(self, parameter: Tensor) -> bool:
        """Whether a loader is to write to it."""
        if self._is_repacked:
            raise RuntimeError(_ONLY_WHOLE)
        return parameter.numel() > 0

    def finish(self) -> None:
        if self._is_repacked:
            return
        if (count := writes.pop(self._layer, 0)) < self._writes_of_a_load:
            raise RuntimeError(f"{_ONLY_WHOLE}; got {count} of {self._writes_of_a_load} tensors")
        self._weights.prepare(self._layer.with_bias)
        self._is_repacked = self._weights.is_repacked
        self._writes_of_a_load = count if self._is_repacked else 0
