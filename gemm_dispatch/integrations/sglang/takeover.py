"""Decides for each layer once SGLang has built and loaded it, and says what was decided."""

from __future__ import annotations

import functools
import logging
from typing import Any

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.model_loader.loader import DefaultModelLoader
from torch import Tensor

from gemm_dispatch.integrations.engines.schemes import Unsupported
from gemm_dispatch.integrations.engines.tally import Tally
from gemm_dispatch.integrations.sglang import reloads
from gemm_dispatch.integrations.sglang.eligibility import require_supported
from gemm_dispatch.integrations.sglang.method import OurKernels, take_over
from gemm_dispatch.integrations.sglang.schemes import scheme_of

tally = Tally("SGLang", logging.getLogger("sglang.gemm_dispatch"))
_sglangs_init = FusedMoE.__init__
_sglangs_load = DefaultModelLoader.load_weights_and_postprocess
_undecided: list[tuple[Any, set[str]]] = []
"""Layers, with the attributes that they were built with."""


def install() -> None:
    if FusedMoE.__init__ is _init:
        return
    FusedMoE.__init__ = _init
    FusedMoE.weight_loader = _watched(FusedMoE.weight_loader)
    FusedMoE.weight_loader_fused = _watched(FusedMoE.weight_loader_fused)
    DefaultModelLoader.load_weights_and_postprocess = staticmethod(_load)


@functools.wraps(_sglangs_init)
def _init(layer: Any, *arguments: Any, **named: Any) -> None:
    _sglangs_init(layer, *arguments, **named)
    layer.quant_method.process_weights_after_loading = _decide_and_process
    _undecided.append((layer, set(dir(layer))))


def _decide_and_process(layer: Any) -> None:
    """Not sooner, since a model may change a layer that it has built."""
    while _undecided:
        _decide(*_undecided.pop())
    tally.report()
    layer.quant_method.process_weights_after_loading(layer)


def _decide(layer: Any, built_with: set[str]) -> None:
    del layer.quant_method.process_weights_after_loading
    try:
        if added := vars(layer).keys() - built_with:
            raise Unsupported(f"the model sets {', '.join(sorted(added))}")
        scheme = scheme_of(layer)
        require_supported(layer, scheme)
    except Unsupported as reason:
        tally.reasons[str(reason)] += 1
    else:
        take_over(layer, scheme)
        tally.ours.append(scheme)


@functools.wraps(_sglangs_load)
def _load(model: Any, weights: Any, target_device: Any) -> None:
    for module in model.modules():
        if isinstance(method := getattr(module, "quant_method", None), OurKernels):
            method.reloads.begin()
    _sglangs_load(model, weights, target_device)


def _watched(loader: Any) -> Any:
    @functools.wraps(loader)
    def load(layer: Any, param: Tensor, *arguments: Any, **named: Any) -> None:
        method = layer.quant_method
        if not isinstance(method, OurKernels) or method.reloads.admits(param):
            loader(layer, param, *arguments, **named)
        reloads.writes[layer] = reloads.writes.get(layer, 0) + 1

    return load
