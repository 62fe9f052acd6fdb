"""Off Hopper, an engine's layer is ours only if the user has tuned there or asks for it."""

import pytest
import torch

from gemm_dispatch.dispatch import table
from gemm_dispatch.dispatch.table_file import Entry, Timing, table_text
from gemm_dispatch.integrations.engines import eligibility
from gemm_dispatch.integrations.engines.schemes import Scheme, Unsupported
from gemm_dispatch.problem import Device


def take_a_layer(monkeypatch, *backends):
    monkeypatch.setattr(eligibility, "available_backends", lambda: [*backends, "hgemm", "torch"])
    eligibility.require_kernels(Scheme(None), torch.bfloat16, 256, 128)


def tune(key):
    entry = Entry((Timing("mma/64x128", 1, 1.0),), "mma/64x128", 2.0)
    path = table.table_paths(Device.current())["user table"]
    path.write_text(table_text({key: {"64": entry.to_json()}}, "any"))
    table.forget_tables()


def test_a_layer_must_be_tuned(monkeypatch):
    take_a_layer(monkeypatch, "hopper", "mma")
    tune("group_gemm bfloat16 E=8 N=256 K=256")
    with pytest.raises(Unsupported, match=r"gemm_dispatch\.tune.*GEMM_DISPATCH_UNTUNED=1"):
        take_a_layer(monkeypatch, "mma")
    tune("fused_moe bfloat16 E=8 top=2 H=256 I=128")
    take_a_layer(monkeypatch, "mma")


def test_or_the_user_asks_but_the_card_needs_tensor_cores(monkeypatch):
    monkeypatch.setenv("GEMM_DISPATCH_UNTUNED", "1")
    take_a_layer(monkeypatch, "mma")
    with pytest.raises(Unsupported, match="no tensor-core kernels"):
        take_a_layer(monkeypatch)
