"""The installed vLLM's expert layers, which its own code builds, loads, repacks and runs."""

from __future__ import annotations

import functools
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from vllm.config import CompilationConfig, KernelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.v1.worker.workspace import init_workspace_manager

from benchmarks.cases import Case
from benchmarks.entry import Bound, Entry
from benchmarks.peers.checkpoint import expert_tensors, quantization_config
from benchmarks.peers.triton_moe import tuned_config
from gemm_dispatch.formats import FORMATS, activation_format
from gemm_dispatch.problem import Device
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.tune.workloads.layer import LayerOperands

_WEIGHT_ONLY = "marlin", "humming"
_HUMMING_INPUTS = "VLLM_HUMMING_INPUT_QUANT_CONFIG"
_TILES = Path(fused_moe.__file__).with_name("configs")


@functools.cache
def _start_a_worker(device: torch.device) -> None:
    """Its layers ask for their rank, even in a world of one."""
    init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
    initialize_model_parallel()
    init_workspace_manager(device)


class VllmLayer:
    """Those of one `--moe-backend`."""

    def __init__(self, backend: str) -> None:
        # Otherwise it requantises FP8 weights to scales that are powers of two.
        os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "0"
        self._backend = backend
        self._built = WeakIdKeyDictionary()
        """A config and a layer for each copy of the weights, for as long as that lives."""

    def entries(self, case: Case, first: LayerOperands) -> list[Entry]:
        is_w4a8 = bool(case.format_name and FORMATS[case.format_name].variant_of)
        is_weight_only = self._backend in _WEIGHT_ONLY and not is_w4a8
        keeps = is_weight_only and bool(activation_format(case.format_name))
        entries = [Entry("default", functools.partial(self._bind, None), keeps_activations=keeps)]
        is_untuned = "H200" not in Device.of(first.x.device).name
        if self._backend == "triton" and case.format in ("", "fp8_block") and is_untuned:
            files = _TILES.glob(f"E={case.groups},N={case.n},device_name=NVIDIA_H200[.,]*")
            if tile := tuned_config(files, "H200", case.tokens, fp8=bool(case.format)):
                entries.append(Entry("h200-tiles", functools.partial(self._bind, tile)))
        return entries

    def _bind(self, tile: dict[str, Any] | None, call: LayerOperands) -> Bound:
        if call.w13 not in self._built:
            self._built[call.w13] = self._build(call)
        config, layer = self._built[call.w13]

        def run() -> Tensor:
            with (
                set_current_vllm_config(config),
                set_forward_context(None, config),
                fused_moe.override_config(tile),
            ):
                out: Tensor = layer.forward_modular(call.x, call.topk_weights, call.topk_ids)
            return out

        return Bound(run)

    def _build(self, call: LayerOperands) -> tuple[Any, Any]:
        (experts, hidden, inner), top_k = call.w2.shape, call.topk_ids.shape[1]
        quantization = None
        os.environ.pop(_HUMMING_INPUTS, None)
        if isinstance(call.w2, QuantizedTensor):
            stated = quantization_config(call.w2.format, call.w2.group_size)
            quantization = get_quantization_config(stated["quant_method"]).from_config(stated)
            if FORMATS[call.w2.format].variant_of:
                os.environ[_HUMMING_INPUTS] = '{"dtype": "float8e4m3"}'
        config = VllmConfig(
            kernel_config=KernelConfig(moe_backend=self._backend),
            compilation_config=CompilationConfig(mode=0),  # or it leaves small ops to the compiler
        )
        with set_current_vllm_config(config), torch.no_grad():
            _start_a_worker(call.x.device)
            with call.x.device:
                layer = fused_moe.FusedMoEFactory(
                    *(experts, top_k, hidden, inner),
                    params_dtype=call.x.dtype,
                    quant_config=quantization,
                    prefix="experts",
                ).routed_experts
            list(layer.load_weights(expert_tensors(call.w13, call.w2)))
            layer.quant_method.process_weights_after_loading(layer)
        if self._backend == "deep_gemm":  # it would hand small sizes to Triton, which races apart
            choice = layer.quant_method.moe_kernel.fused_experts
            choice.fallback_experts = choice.experts
        return config, layer
