"""A format that is one module, and has a third part, works everywhere but on compiled kernels."""

import dataclasses
import io
import json
import pickle

import pytest
import torch
from harness import choose, make_case, make_layer
from harness.cards import H100, present
from harness.compiling import compiled, fresh_compiler  # noqa: F401
from harness.reference import assert_equal
from harness.zero_point_format import Uint8WithZeros

from gemm_dispatch import (
    QuantizedTensor,
    explain,
    formats,
    fused_moe,
    group_gemm,
    join_experts,
    linear,
    quantize,
    shard_experts,
)
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.dispatch.candidates import refusals
from gemm_dispatch.quant import storage
from gemm_dispatch.tune.cli import main as tune

CPU, NAME = torch.device("cpu"), Uint8WithZeros.name


@pytest.fixture(autouse=True)
def registered():
    formats.register(Uint8WithZeros())
    yield
    del formats.FORMATS[NAME]


def layer():
    case = make_layer(CPU, choose(5, 2, 3), 3, 72, 96, torch.float32)
    return case.but(w13=quantize(case.w13 + 0.3, NAME), w2=quantize(case.w2, NAME))


def test_it_quantises_and_is_stored():
    weights = torch.rand(3, 20, 72) - 0.2
    packed = quantize(weights, NAME)
    assert (packed.dequantize() - weights).abs().max() < 1 / 255 and packed.extras[0].any()
    file = io.BytesIO()
    torch.save(packed, file)
    file.seek(0)
    for copy in (
        pickle.loads(pickle.dumps(packed)),
        torch.load(file),
        packed.clone()[[0, 1, 2]].to("cpu"),
        QuantizedTensor.from_checkpoint(NAME, *packed.parts[:2], zeros=packed.extras[0]),
        storage.viewed(
            storage.as_stored(NAME, packed.parts), storage.Layout(NAME, 32, 20, 72), packed.dtype
        ),
    ):
        assert_equal(copy.dequantize(torch.float32), packed.dequantize())
    with pytest.raises(TypeError, match="has values, scales, zeros, got values, scales"):
        QuantizedTensor.from_checkpoint(NAME, *packed.parts[:2])


def test_it_runs_and_compiles():
    case = make_case("group_gemm", CPU, [3, 0, 9], 24, 72, torch.float32)
    x, packed, counts = case.x.clone(), quantize(case.w + 0.3, NAME), torch.tensor(case.sizes)
    calls = [
        (group_gemm, x, packed, counts),
        (linear, x, packed[2]),
        (fused_moe, *layer().map(lambda t: t.clone()).args),
    ]
    for op, *arguments in calls:
        plain = [a.dequantize() if isinstance(a, QuantizedTensor) else a for a in arguments]
        torch.testing.assert_close(op(*arguments), op(*plain), rtol=1e-4, atol=1e-4)
        assert_equal(compiled(op)[0](*arguments), op(*arguments))


def test_it_is_joined_and_sharded():
    case = layer()
    shards = [shard_experts(case.w13, case.w2, rank, 2)[:2] for rank in range(2)]
    total = sum(case.but(w13=w13, w2=w2)() for w13, w2 in shards)
    torch.testing.assert_close(total, case(), rtol=1e-4, atol=1e-4)
    gate, up = (quantize(half, NAME) for half in case.w13.dequantize().chunk(2, dim=1))
    joined = join_experts(gate, up, case.w2)[0].dequantize()
    assert_equal(joined, torch.cat([gate.dequantize(), up.dequantize()], dim=1))


@pytest.mark.parametrize("name", [name for name in BACKENDS if name != "torch"])
def test_every_compiled_backend_refuses_it_by_name(name):
    case = make_case("linear", CPU, [8], 64, 64)
    problems = case.but(w=quantize(case.w, NAME)).problem(), layer().problem()
    for problem in filter(BACKENDS[name].families_for, problems):
        on_card = dataclasses.replace(problem, device=H100)
        assert refusals(present(BACKENDS[name]), on_card) == [f"takes no {NAME} weights"]


def test_it_is_tuned(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    config = tmp_path / "config.json"
    sizes = {"hidden_size": 72, "moe_intermediate_size": 96, "num_experts": 3}
    config.write_text(json.dumps(sizes | {"num_experts_per_tok": 2}))
    assert tune(["--model", str(config), "--format", NAME, "--tokens", "5", "--dtype", "fp32"]) == 0
    assert explain(fused_moe, *layer().args).source == "user table"
