"""Opens models that 0.1.0 pickled. They name this module, its class and its hook."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from gemm_dispatch.formats import FORMATS
from gemm_dispatch.integrations.transformers import packed
from gemm_dispatch.integrations.transformers.layer import projection_names
from gemm_dispatch.integrations.transformers.pretrained import mark_configs
from gemm_dispatch.quant import storage


class QuantizedWeights(nn.Module):
    """Stands where a parameter did. It cannot reach its experts, so their hook converts them."""

    format: str
    shape: torch.Size
    blocking: tuple[int, int]
    values: Tensor
    scales: Tensor

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        if self.values.dtype == FORMATS[self.format].values_dtype:
            self.values, self.scales = storage.as_stored(self.format, (self.values, self.scales))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """As its experts will, so that a plain model cannot take them for missing."""
        path, dot, name = prefix[:-1].rpartition(".")
        _, scales_name = packed.part_names(name, self.format, self.blocking[0])
        destination[path + dot + name] = self.values
        destination[path + dot + scales_name] = self.scales

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}values" in state:
            values, scales = state[f"{prefix}values"], state[f"{prefix}scales"]
            stored = packed.migrated(prefix[:-1], values, scales, self.layout)
            state[f"{prefix}values"], state[f"{prefix}scales"] = stored
        super()._load_from_state_dict(state, prefix, *args)

    @property
    def layout(self) -> storage.Layout:
        return storage.Layout(self.format, self.blocking[0], self.shape[1], self.shape[2])


def _require_our_implementation(experts: Any, inputs: object) -> None:
    if not packed.is_packed(experts):
        _convert(experts)
    packed.require_our_implementation(experts, inputs)


@torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
def _convert(experts: Any) -> None:
    for name in projection_names(experts):
        old = getattr(experts, name)
        packed.hold(experts, name, old.layout, (old.values, old.scales))
    experts.register_load_state_dict_pre_hook(packed.require_same_format)
    mark_configs(experts)
