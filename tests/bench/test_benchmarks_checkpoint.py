"""The tensors that vLLM's layers are loaded from."""

import pytest
import torch

from benchmarks.cases import SUITES, Subset
from benchmarks.lineup import calls_of
from benchmarks.peers import LAYER_PEERS
from benchmarks.peers.checkpoint import expert_tensors
from gemm_dispatch import QuantizedTensor
from gemm_dispatch.tune.workloads import base, workload_for


def read(format, parts):
    values, scales, *rest = parts
    extras = {}
    if format == "int4_zp":
        extras["zero_points"] = rest[0]
    if format == "nvfp4":
        extras["global_scales"] = 1 / rest[0]
    return QuantizedTensor.from_checkpoint(format, values, scales, **extras)


@pytest.mark.parametrize("format", [*filter(None, LAYER_PEERS), "int4-g32"])
def test_they_hold_the_weights_that_we_race_with(format, monkeypatch):
    monkeypatch.setattr(base, "MAX_CALLS", 1)
    ((_, case),) = SUITES["quantized-layer"](Subset(["tiny"], tokens=[16], formats=[format]))
    call = calls_of(case, workload_for(case.key, torch.device("cpu")))[0]
    tensors = dict(expert_tensors(call.w13, call.w2))
    gate, up = call.w13[5].dequantize(torch.float32).chunk(2)
    for name, ours in {
        "gate": gate,
        "up": up,
        "down": call.w2[5].dequantize(torch.float32),
    }.items():
        parts = [part for key, part in tensors.items() if key.startswith(f"5.{name}_proj.")]
        theirs = read(case.format_name, parts).dequantize(torch.float32)
        torch.testing.assert_close(theirs, ours, atol=0, rtol=1e-6)
