"""SGLang's expert layers, built by its own code with the plug-in installed."""

import contextlib
import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from sglang.srt.layers.moe.fused_moe_triton import layer as layers
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import (
    get_quantization_config,
    marlin_utils,
    modelopt_quant,
    moe_wna16,
)
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_context, get_parallel, get_server_args

from gemm_dispatch.integrations.engines import eligibility
from gemm_dispatch.integrations.sglang import install, takeover
from gemm_dispatch.integrations.sglang.method import OurKernels
from harness.cards import H100
from harness.published import CONFIGS
from harness.published_layers import DEVICE, EXPERTS, HIDDEN, INNER, PublishedLayer

GPT_OSS = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}
_ONE_RANK = {"tp_size": 1, "moe_tp_size": 1, "moe_tp_rank": 0, "moe_ep_size": 1, "moe_ep_rank": 0}


@contextlib.contextmanager
def engine(**arguments):
    with (
        pytest.MonkeyPatch.context() as patch,
        get_context().override_server_args(**arguments),
        get_parallel().override(**_ONE_RANK),
        torch.no_grad(),
    ):
        if DEVICE.type == "cpu":
            patch.setattr(eligibility, "available_backends", lambda: ["hopper"])
            patch.setattr(modelopt_quant, "is_cuda", lambda: True)
            patch.setattr(modelopt_quant, "swizzle_blockscale", torch.clone)
            for module in (marlin_utils, modelopt_quant):
                patch.setattr(module, "get_device_capability", lambda *_: H100.capability)
        patch.setattr(standard, "get_device", lambda: DEVICE)
        patch.setattr(layers, "get_tp_group", lambda: None)
        patch.setattr(layers, "use_symmetric_memory", lambda *_, **__: contextlib.nullcontext())
        patch.setattr(moe_wna16, "get_tp_group", lambda: SimpleNamespace(device=DEVICE))
        install()
        takeover._undecided.clear()
        yield


def _reader_of(quantization):
    """What SGLang takes a checkpoint for on this card."""
    method = quantization["quant_method"]
    if "mxfp4" in method:
        return Mxfp4Config  # which it lists only on a GPU
    if method == "modelopt":
        method = "modelopt_fp4" if "FP4" in quantization["quant_algo"] else "modelopt_fp8"
    if quantization.get("sym") is False:
        method = "moe_wna16"
    return get_quantization_config(f"{method}_marlin" if method in ("gptq", "awq") else method)


def build(quantization, parallel=None, inner=INNER, kind=layers.FusedMoE, **options):
    model = SimpleNamespace(hf_config=SimpleNamespace(quantization_config=quantization))
    if quantization:
        quantization = _reader_of(quantization).from_config(json.loads(json.dumps(quantization)))
    options = {"params_dtype": torch.bfloat16, "top_k": 2, "num_experts": EXPERTS} | options
    sizes = {"hidden_size": HIDDEN, "intermediate_size": inner, "layer_id": 0}
    get_server_args().__dict__["model_config"] = model
    with DEVICE, get_parallel().override(**parallel or {}):
        prefix = "model.layers.0.mlp.experts"
        return kind(**sizes, prefix=prefix, **{"quant_config": quantization} | options)


def is_ours(layer):
    return isinstance(layer.quant_method, OurKernels)


class Model(torch.nn.Module):
    """Loads as SGLang's models do."""

    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def load_weights(self, tensors):
        experts = self.experts.num_experts
        mapping = self.experts.make_expert_params_mapping(
            "gate_proj", "down_proj", "up_proj", experts
        )
        for name, tensor in tensors.items():
            name, shard, expert = f"experts.{name}".replace("_bias", "_weight_bias"), None, None
            for ours, theirs, *place in mapping:
                if theirs in name:
                    name, (expert, shard) = name.replace(theirs, ours), place
            parameter = self.get_parameter(name)
            parameter.weight_loader(parameter, tensor, name, shard_id=shard, expert_id=expert)


def load(layer, tensors):
    with get_parallel().override(tp_rank=layer.moe_tp_rank):
        DefaultModelLoader.load_weights_and_postprocess(Model(layer), tensors, DEVICE)
    return layer


class Checkpoint(PublishedLayer):
    @property
    def tensors(self):
        return load_file(self.path)

    def build(self, **options):
        config = CONFIGS[self.kind]
        if self.kind == "gpt-oss":
            options = GPT_OSS | {"with_bias": True} | options
        if self.kind == "int8":
            config = config | {"quant_method": "w8a8_int8"}
        return build(config, top_k=self.case.ids.shape[1], **options)

    def layer(self, **options):
        return load(self.build(**options), self.tensors)

    def run(self, layer, hidden=None, ids=None):
        routing = StandardTopKOutput(self.case.weights, self.case.ids if ids is None else ids, None)
        assert is_ours(layer)
        return layer(self.case.hidden.clone() if hidden is None else hidden, routing)
