"""Decides for each layer as vLLM builds it, and says what was decided."""

from __future__ import annotations

import functools
import os
from typing import Any

from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts

from gemm_dispatch import settings
from gemm_dispatch.integrations.engines.schemes import Unsupported
from gemm_dispatch.integrations.engines.tally import Tally
from gemm_dispatch.integrations.vllm.eligibility import require_supported
from gemm_dispatch.integrations.vllm.method import take_over
from gemm_dispatch.integrations.vllm.schemes import scheme_of

_vllms_method = RoutedExperts._get_quant_method
tally = Tally("vLLM", init_logger("vllm.gemm_dispatch"))


def install() -> None:
    # Not `register_oot`, which misses the layers of a model that has its own subclass.
    RoutedExperts._get_quant_method = _choose_method
    # A compiled graph holds a layer's padding, so vLLM's cache must tell ours from its own.
    envs.environment_variables["GEMM_DISPATCH_VLLM"] = lambda: True
    # A direct reload writes the checkpoint where it first lay, which packing frees.
    if settings.engine_format() and "VLLM_RELOAD_MODE" in envs.environment_variables:
        os.environ.setdefault("VLLM_RELOAD_MODE", "layerwise")


@functools.wraps(_vllms_method)
def _choose_method(layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
    method = _vllms_method(layer, prefix, quant_config, moe_config)
    try:
        scheme = scheme_of(method)
        require_supported(layer, scheme)
    except Unsupported as reason:
        tally.reasons[str(reason)] += 1
    else:
        take_over(method, layer, scheme)
        tally.ours.append(scheme)

    process = method.process_weights_after_loading

    def report_and_process(layer: Any) -> None:
        tally.report()  # by now the whole model is built
        process(layer)

    method.process_weights_after_loading = report_and_process
    return method
