"""The entry point, and the check of SGLang's hooks."""

import subprocess
import sys

import pytest
from sglang.srt import plugins
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.model_loader.loader import DefaultModelLoader

from gemm_dispatch.integrations.sglang import takeover


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(FusedMoE, "__init__", takeover._sglangs_init)
    for name in ("weight_loader", "weight_loader_fused"):
        monkeypatch.setattr(FusedMoE, name, getattr(FusedMoE, name))
    name = "load_weights_and_postprocess"
    monkeypatch.setattr(DefaultModelLoader, name, vars(DefaultModelLoader)[name])
    monkeypatch.setattr(plugins, "_plugins_loaded", False)
    return plugins.load_plugins


@pytest.mark.parametrize("value, is_on", [("1", True), ("0", False), ("", False)])
def test_only_the_variable_installs_it(start, monkeypatch, value, is_on):
    monkeypatch.setenv("GEMM_DISPATCH_SGLANG", value)
    start()
    assert (FusedMoE.__init__ is not takeover._sglangs_init) == is_on


def test_without_it_nothing_is_imported():
    script = "import sys, gemm_dispatch_plugins as p; p.sglang(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert not {"torch", "sglang", "gemm_dispatch"} & set(modules.split())


def test_hooks_that_differ_stop_the_start(start, monkeypatch):
    monkeypatch.setenv("GEMM_DISPATCH_SGLANG", "1")
    monkeypatch.setattr(FusedMoE, "run_moe_core", lambda self, dispatch_output, scale: None)
    monkeypatch.delattr(FusedMoE, "weight_loader_fused")
    with pytest.raises(SystemExit, match="cannot plug into SGLang") as raised:
        start()
    assert "FusedMoE.run_moe_core takes (dispatch_output, scale), not" in str(raised.value)
    assert "it has no FusedMoE.weight_loader_fused" in str(raised.value)
    assert FusedMoE.__init__ is takeover._sglangs_init
