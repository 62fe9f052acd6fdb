"""Importing this registers `experts_implementation="gemm_dispatch"` with transformers."""

from __future__ import annotations

try:
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
except ImportError as error:
    raise ImportError(
        f"{__name__} needs transformers 5.17 or newer, which the `transformers` extra installs: "
        f"{error}"
    ) from error

from gemm_dispatch.integrations.transformers.building import watch_models
from gemm_dispatch.integrations.transformers.forward import experts_forward, fp8_experts_forward
from gemm_dispatch.integrations.transformers.in_place import quantize_experts
from gemm_dispatch.integrations.transformers.layer import IMPLEMENTATION
from gemm_dispatch.integrations.transformers.loading import load_model

__all__ = ["load_model", "quantize_experts"]

ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, experts_forward)
ALL_FP8_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, fp8_experts_forward)
watch_models()
