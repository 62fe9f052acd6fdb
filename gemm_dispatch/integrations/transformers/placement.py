"""Finds where in a model each of a checkpoint's matrices belongs, and in what format it is."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from gemm_dispatch.integrations.transformers.checkpoint import Matrix
from gemm_dispatch.integrations.transformers.layer import plain_weights, projection_names
from gemm_dispatch.integrations.transformers.packed import experts_in
from gemm_dispatch.quant import checks
from gemm_dispatch.quant.config import QuantizationConfig

_PER_EXPERT = re.compile(r"(.+)\.(\d+)\.(w[123]|(?:gate|up|gate_up|down)_proj)\.weight")
_SYNONYMS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_HALVES = "gate_proj", "up_proj"


@dataclass
class Layer:
    """What a checkpoint has for one experts module."""

    matrices: dict[str, dict[int | None, Matrix]] = field(default_factory=lambda: defaultdict(dict))
    """By projection, then by expert; a stack's is None."""
    is_known: bool = True
    """Whether transformers would find all of them, were they plain."""
    is_interleaved: bool = False
    """Whether gate and up alternate here, though the module has them in halves."""

    @property
    def every_matrix(self) -> list[Matrix]:
        return [matrix for alike in self.matrices.values() for matrix in alike.values()]

    def take_inputs(self, input_format: str) -> None:
        for matrix in self.every_matrix:
            if matrix.format:
                name = checks.format_named(matrix.format.name, input_format).name
                matrix.format = matrix.format._replace(name=name)


class Placement:
    """Uses transformers' own renamings of a plain checkpoint."""

    def __init__(self, model: Any, conversions: list[Any], config: QuantizationConfig) -> None:
        self.layers: dict[str, Layer] = defaultdict(Layer)
        """By the path of the experts."""
        self._others: dict[str, list[tuple[Any, Matrix]]] = defaultdict(list)
        self._config, self._experts = config, experts_in(model)
        self._state, self._prefix = model.state_dict(), model.base_model_prefix
        self._renamings = [c for c in conversions if isinstance(c, WeightRenaming)]
        self._converters = [c for c in conversions if isinstance(c, WeightConverter)]
        self._by_pattern = {p: c for c in self._converters for p in c.source_patterns}

    @property
    def others(self) -> dict[str, list[Matrix]]:
        """By its key, the quantised matrices whose rows make up each other parameter."""
        return {key: [matrix for _, matrix in sorted(each)] for key, each in self._others.items()}

    def add(self, matrix: Matrix, shape: list[int]) -> None:
        renamed, _ = rename_source_key(matrix.plain_key, self._renamings, [])
        key, pattern = self._in_model(renamed, self._converters)
        if key not in self._state:
            key, pattern = self._in_model(matrix.plain_key, [])
        if self._add_expert(matrix, renamed, is_known=key in self._state):
            return
        if key not in self._state or not self._state[key].is_floating_point():
            return

        converter: Any = self._by_pattern.get(pattern or "")
        steps = [type(step).__name__ for step in converter.operations] if converter else []
        place = converter.source_patterns.index(pattern) if converter else 0
        path, _, name = key.rpartition(".")
        experts: Any = self._experts.get(path)
        is_projection = experts is not None and name in projection_names(experts)
        if is_projection and steps in ([], ["Concatenate"], ["Transpose"], ["Interleave"]):
            rows = plain_weights(experts, name).shape[1]
            is_flipped = experts.is_transposed or (steps == ["Transpose"] and shape[1:2] != [rows])
            matrix.is_transposed = is_flipped and not matrix.keys["values"].endswith("_blocks")
            self.layers[path].is_interleaved |= steps == ["Interleave"]
            name = _HALVES[place] if steps == ["Concatenate"] else name
            self.layers[path].matrices[name][None] = matrix
            self._find_format(matrix, path, f"{path}.{name}", f"{path}.0.{name}")
        elif matrix.is_quantized:
            joins_rows = converter and steps == ["Concatenate"] and converter.operations[0].dim == 0
            if self._state[key].dim() != 2 or (steps and not joins_rows):
                raise ValueError(f"gemm_dispatch cannot make {key} of the quantised {matrix.name}")
            self._others[key].append(((place, dot_natural_key(matrix.name)), matrix))
            self._find_format(matrix, path, renamed.removesuffix(".weight"))
        else:
            self._find_format(matrix)

    def _add_expert(self, matrix: Matrix, renamed: str, is_known: bool) -> bool:
        if not (match := _PER_EXPERT.fullmatch(renamed)):
            return False
        path = self._in_model(f"{match[1]}.down_proj", [])[0].removesuffix(".down_proj")
        if path not in self._experts:
            return False
        name, expert = _SYNONYMS.get(match[3], match[3]), int(match[2])
        self.layers[path].is_known &= is_known
        alike = self.layers[path].matrices[name]
        # A config's lists may have thousands of entries, and a layer runs in one format anyway.
        first = next(iter(alike.values()), None)
        if first and first.is_quantized and matrix.is_quantized:
            matrix.format = first.format
        else:
            spellings = (f"{matrix.name.rpartition('.')[0]}.{name}", f"{path}.{expert}.{name}")
            self._find_format(matrix, path, *spellings)
        alike[expert] = matrix
        return True

    def _in_model(self, key: str, converters: list[Any]) -> tuple[str, str | None]:
        return rename_source_key(key, [], converters, self._prefix, self._state)

    def _find_format(self, matrix: Matrix, *spellings: str) -> None:
        """The tensors say whether it is quantised, and the config says how."""
        if matrix.is_quantized:
            matrix.format = self._config.format_of_quantized(matrix.name, *spellings)
        elif re.search(r"(weight_scale|scale_inv)$", scales := matrix.keys.get("scales", "")):
            raise ValueError(f"{matrix.keys['values']} is not quantised, yet there is a {scales}")
