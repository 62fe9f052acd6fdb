"""The entry point, and the check of vLLM's hooks."""

import importlib.metadata
import os
import subprocess
import sys

import pytest
from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts, all2all_utils
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from gemm_dispatch.integrations.vllm import hooks, takeover


@pytest.fixture
def entry_point(monkeypatch):
    monkeypatch.setattr(RoutedExperts, "_get_quant_method", takeover._vllms_method)
    monkeypatch.delitem(envs.environment_variables, "GEMM_DISPATCH_VLLM", raising=False)
    return importlib.metadata.entry_points(group="vllm.general_plugins")["gemm_dispatch"].load()


@pytest.mark.parametrize("value, is_on", [("1", True), ("0", False), ("", False)])
def test_only_the_variable_installs_it(entry_point, monkeypatch, value, is_on):
    monkeypatch.setenv("GEMM_DISPATCH_VLLM", value)
    stock = envs.compile_factors()
    entry_point()
    assert (RoutedExperts._get_quant_method is not takeover._vllms_method) == is_on
    assert (envs.compile_factors() != stock) == is_on


def test_without_it_nothing_is_imported():
    script = "import sys, gemm_dispatch_plugins as p; p.vllm(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], env=os.environ, text=True)
    assert not {"torch", "vllm", "gemm_dispatch"} & set(modules.split())


def test_hooks_that_differ_stop_the_start(entry_point, monkeypatch):
    hooks.HOOKS.require()
    monkeypatch.setenv("GEMM_DISPATCH_VLLM", "1")
    monkeypatch.setattr(FusedMoEMethodBase, "apply", lambda self, layer, x, no_combine: None)
    monkeypatch.delattr(all2all_utils, "maybe_make_prepare_finalize")
    with pytest.raises(RuntimeError, match="cannot plug into vLLM") as raised:
        entry_point()
    assert "FusedMoEMethodBase.apply takes (layer, x, no_combine), not" in str(raised.value)
    assert "it has no maybe_make_prepare_finalize" in str(raised.value)
    assert RoutedExperts._get_quant_method is takeover._vllms_method
