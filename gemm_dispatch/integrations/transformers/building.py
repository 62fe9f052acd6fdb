"""Sees each model that is built with our experts implementation.

transformers takes that name even where it will not use it, and has no hook at which to say so.
"""

from __future__ import annotations

import functools
import warnings
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from gemm_dispatch.integrations.transformers.adapted import adapt, foreign_experts
from gemm_dispatch.integrations.transformers.layer import IMPLEMENTATION
from gemm_dispatch.quant.config import MODELOPT_FILE, QuantizationConfig

_EXPANDED_OR_REPLACED = ("awq", "compressed-tensors", "gptq", "modelopt", "mxfp4")


def watch_models() -> None:
    post_init: Any = PreTrainedModel.post_init

    @functools.wraps(post_init)
    def watched(model: Any) -> None:
        post_init(model)
        if model.config._experts_implementation == IMPLEMENTATION:
            adapt(model)
            if problem := _problem(model):
                warnings.warn(f"experts_implementation={IMPLEMENTATION!r} {problem}", stacklevel=1)

    PreTrainedModel.post_init = watched  # type: ignore[method-assign]


def _problem(model: Any) -> str | None:
    if foreign := foreign_experts(model):
        return f"does not reach {foreign}, which transformers cannot swap"
    stated = getattr(model.config, "quantization_config", None) or {}
    stated = stated if isinstance(stated, dict) else vars(stated)
    method = getattr(stated.get("quant_method"), "value", stated.get("quant_method"))
    if method == "fp8" and getattr(model.config, "expert_dtype", None) == "fp4":
        method = "FP4"
    elif not stated and Path(str(model.config.name_or_path), MODELOPT_FILE).is_file():
        method = "ModelOpt"
    elif method in ("fp8", "fbgemm_fp8"):
        return _fp8_problem(stated | {"quant_method": method})
    elif method not in _EXPANDED_OR_REPLACED:
        return None
    return f"cannot run {method} experts packed under from_pretrained; {__package__}.load_model can"


def _fp8_problem(stated: dict[str, Any]) -> str | None:
    try:
        format = QuantizationConfig({"quantization_config": stated}).format_of("experts")
    except ValueError as error:
        return f"will not run this model: {error}"
    return f"means that {format.remark}" if format and format.remark else None
