"""vLLM's expert layers, built by its own code with the plug-in installed."""

import contextlib
import dataclasses
import functools
import itertools
import json
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import EngineArgs, ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import layer as factories
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager

from gemm_dispatch.integrations.vllm import eligibility, install, takeover
from gemm_dispatch.integrations.vllm.method import OurKernels
from harness import choose, make_layer
from harness.cards import H100
from harness.published import CONFIGS, expert_tensors, publish
from harness.published_models import config_of, save_config

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
EXPERTS, HIDDEN, INNER = 4, 256, 512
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
            patch.setattr(eligibility, "has_tuned_kernels", lambda: True)
            patch.setattr(
                type(current_platform), "num_compute_units", lambda *_: H100.multiprocessors
            )
        install()
        takeover._unreported.clear()
        with set_forward_context(None, config):
            yield config


def build(quantization, top_k=2, parallel=None, inner=INNER, **options):
    """Returns vLLM's `RoutedExperts`. `parallel` changes fields of this rank's parallel config."""
    if quantization:
        reader = get_quantization_config(quantization["quant_method"])
        quantization = reader.from_config(json.loads(json.dumps(quantization)))
    make = FusedMoEParallelConfig.make
    prefix = f"model.layers.{next(_NUMBERS)}.mlp.experts"
    with pytest.MonkeyPatch.context() as patch, DEVICE:
        patch.setattr(
            FusedMoEParallelConfig,
            "make",
            lambda *given, **named: dataclasses.replace(make(*given, **named), **parallel or {}),
        )
        options = {"params_dtype": torch.bfloat16, "quant_config": quantization} | options
        return _FACTORY(EXPERTS, top_k, HIDDEN, inner, prefix=prefix, **options).routed_experts


def is_ours(layer):
    return isinstance(layer.quant_method, OurKernels)


class Checkpoint:
    """One layer on disk. `case` is its weights as we hold them, with some tokens."""

    def __init__(self, kind, tokens=9, top_k=2, seed=0, activation="silu"):
        self.kind, self.path = kind, Path(tempfile.mkdtemp(), "model.safetensors")
        self.options = {"top_k": top_k, "activation": activation}
        if is_gpt_oss := kind == "gpt-oss":
            self.options |= {"activation": "swigluoai", "has_bias": True}
        ours = eligibility.OUR_ACTIVATIONS[self.options["activation"]]
        ids, bias = choose(tokens, top_k, EXPERTS), "row" if is_gpt_oss else None
        sizes = EXPERTS, HIDDEN, INNER
        case = make_layer(torch.device("cpu"), ids, *sizes, activation=ours, bias=bias, seed=seed)
        case = case.map(torch.clone)
        if is_gpt_oss:
            tensors = {"w13_bias": case.w13_bias, "w2_bias": case.w2_bias}
            for name in ("w13", "w2"):
                parts, packed = publish(kind, getattr(case, name))
                tensors |= {f"{name}_{suffix}": part for suffix, part in parts.items()}
                case = case.but(**{name: packed})
        else:
            tensors, w13, w2 = expert_tensors(kind, case.w13, case.w2)
            case = case.but(w13=w13, w2=w2)
        save_file(tensors, self.path)
        self.case = case.map(lambda tensor: tensor.to(DEVICE))

    def build(self, **options):
        return build(CONFIGS[self.kind], **self.options | options)

    def load_into(self, layer):
        tensors = load_file(self.path)
        if self.kind != "gpt-oss":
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
