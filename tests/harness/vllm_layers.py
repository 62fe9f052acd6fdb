"""vLLM's expert layers, built by its own code with the plug-in installed."""

import contextlib
import dataclasses
import functools
import itertools
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from vllm import EngineArgs, ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import layer as factories
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.quantization import get_quantization_config, moe_wna16
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager

from gemm_dispatch.integrations.engines import eligibility
from gemm_dispatch.integrations.vllm import install, takeover
from gemm_dispatch.integrations.vllm.method import OurKernels
from harness.cards import H100
from harness.published import CONFIGS
from harness.published_layers import DEVICE, EXPERTS, HIDDEN, INNER, PublishedLayer
from harness.published_models import config_of, save_config

_NUMBERS = itertools.count()
_FACTORY = getattr(factories, "FusedMoEFactory", None) or factories.FusedMoE


@functools.cache
def _join_a_world_of_one():
    with pytest.MonkeyPatch.context() as patch:
        init = GroupCoordinator.__init__

        def alone(*arguments, **named):
            init(*arguments, **named | {"use_device_communicator": False})

        patch.setattr(GroupCoordinator, "__init__", alone)
        init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        initialize_model_parallel(1, 1)
    init_workspace_manager(DEVICE)


@functools.cache
def _engine_config():
    folder = Path(tempfile.mkdtemp())
    save_config(config_of("bf16"), folder)
    # Otherwise vLLM looks at the class in another process, which knows of no card.
    ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)
    return EngineArgs(str(folder), enforce_eager=True, max_model_len=256).create_engine_config()


@contextlib.contextmanager
def engine():
    """Yields the config that vLLM reads as it builds and runs a layer."""
    config = _engine_config()
    with pytest.MonkeyPatch.context() as patch, set_current_vllm_config(config), torch.no_grad():
        _join_a_world_of_one()
        if DEVICE.type == "cpu":
            patch.setattr(eligibility, "available_backends", lambda: ["hopper"])
            patch.setattr(
                type(current_platform), "num_compute_units", lambda *_: H100.multiprocessors
            )
        install()
        takeover.tally.clear()
        with set_forward_context(None, config):
            yield config


def _method_for(quantization):
    if quantization.get("sym") is False:
        return "moe_wna16"
    return (
        "modelopt_fp4"
        if "FP4" in quantization.get("quant_algo", "")
        else quantization["quant_method"]
    )


def build(quantization, top_k=2, parallel=None, inner=INNER, **options):
    """Returns vLLM's `RoutedExperts`. `parallel` changes fields of this rank's parallel config."""
    published = quantization
    if quantization:
        reader = get_quantization_config(_method_for(quantization))
        quantization = reader.from_config(json.loads(json.dumps(quantization)))
    make = FusedMoEParallelConfig.make
    prefix = f"model.layers.{next(_NUMBERS)}.mlp.experts"
    with pytest.MonkeyPatch.context() as patch, DEVICE:
        model = _engine_config().model_config.model_arch_config
        patch.setattr(model, "quantization_config", published)
        patch.setattr(
            FusedMoEParallelConfig,
            "make",
            lambda *given, **named: dataclasses.replace(make(*given, **named), **parallel or {}),
        )
        options = {"params_dtype": torch.bfloat16, "quant_config": quantization} | options
        return _FACTORY(EXPERTS, top_k, HIDDEN, inner, prefix=prefix, **options).routed_experts


def is_ours(layer):
    return isinstance(layer.quant_method, OurKernels)


class Checkpoint(PublishedLayer):
    def build(self, **options):
        if self.kind == "gpt-oss":
            options = {"activation": "swigluoai", "has_bias": True} | options
        return build(CONFIGS[self.kind], self.case.ids.shape[1], **options)

    def load_into(self, layer):
        tensors = load_file(self.path)
        if self.kind != "gpt-oss":
            with pytest.MonkeyPatch.context() as patch:  # that loader asks the world for its rank
                patch.setattr(moe_wna16, "get_tp_group", lambda: SimpleNamespace(device=DEVICE))
                rank = layer.moe_config.tp_rank
                patch.setattr(moe_wna16, "get_tensor_model_parallel_rank", lambda: rank)
                return list(layer.load_weights(tensors.items()))
        for name, tensor in tensors.items():  # as that model's own loader does
            parameter = getattr(layer, name)
            parameter.weight_loader(parameter, tensor, name, None, None)

    def layer(self, **options):
        layer = self.build(**options)
        self.load_into(layer)
        layer.quant_method.process_weights_after_loading(layer)
        return layer

    def run(self, layer):
        return layer.forward_modular(self.case.hidden, self.case.weights, self.case.ids)
