"""Layers that SGLang builds and loads, on our kernels."""

import math

import pytest
import torch
from harness import make_layer, sglang_layers
from harness.published import CONFIGS, SGLANGS, expert_tensors, int4
from harness.published_layers import (
    DEVICE,
    EXPERTS,
    HIDDEN,
    INNER,
    W4A8_KINDS,
    addresses,
    assert_held_once,
    assert_is_ours,
    splits,
)
from harness.reference import assert_equal
from harness.sglang_layers import GPT_OSS, Checkpoint, Model, build, is_ours, load
from sglang.srt.layers.moe import MoeA2ABackend, MoeRunnerBackend, token_dispatcher
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.runtime_context import get_flags

from gemm_dispatch import Activation, quantize, quantize_activations, settings
from gemm_dispatch.integrations.engines import eligibility
from gemm_dispatch.integrations.sglang import takeover

pytestmark = [pytest.mark.gpu] * (DEVICE.type == "cuda")
every_kind = pytest.mark.parametrize("kind", SGLANGS)


@pytest.fixture(autouse=True)
def engine():
    with sglang_layers.engine():
        yield


@pytest.fixture
def logged(caplog):
    caplog.set_level("INFO", takeover.tally.logger.name)
    return lambda: [line for line in caplog.messages if line.startswith("gemm_dispatch")]


@every_kind
def test_a_checkpoint_loads_right_and_is_held_once(kind, logged):
    checkpoint = Checkpoint(kind)
    layer = checkpoint.build()
    allocated = set(addresses(layer))
    checkpoint.case.check(checkpoint.run(load(layer, checkpoint.tensors)))
    assert_is_ours(logged(), kind)
    assert_held_once(layer.quant_method.operands, layer, allocated)


@pytest.fixture
def in_bf12(monkeypatch):
    monkeypatch.setenv("GEMM_DISPATCH_FORMAT", "bf12")


def test_a_setting_packs_plain_weights_and_frees_them(in_bf12, logged):
    checkpoint = Checkpoint("bf16")
    layer, case = checkpoint.layer(), checkpoint.in_bf12()
    case.check(checkpoint.run(layer))
    assert logged()[0].endswith("plain weights are packed in bf12")
    held = sum(parameter.untyped_storage().nbytes() for parameter in layer.parameters())
    assert held == case.w13.nbytes + case.w2.nbytes


def test_that_setting_leaves_quantised_weights_alone(in_bf12):
    checkpoint = Checkpoint("int4")
    checkpoint.case.check(checkpoint.run(checkpoint.layer()))


def test_packed_weights_are_rebalanced_and_reloaded(in_bf12):
    test_rebalancing_moves_whole_experts("bf16")
    test_a_reload_writes_where_a_graph_reads("bf16")


@pytest.mark.parametrize("kind", W4A8_KINDS)
def test_a_setting_gives_four_bit_weights_fp8_activations(monkeypatch, kind):
    monkeypatch.setenv("GEMM_DISPATCH_INPUT_FORMAT", "fp8")
    checkpoint = Checkpoint(kind)
    checkpoint.with_fp8_inputs().check(checkpoint.run(load(checkpoint.build(), checkpoint.tensors)))


@pytest.mark.parametrize(("setting", "format"), [("", "mxfp4_fp8"), ("plain", "mxfp4")])
def test_fp4_experts_of_an_fp8_checkpoint(monkeypatch, setting, format):
    monkeypatch.setenv("GEMM_DISPATCH_INPUT_FORMAT", setting)
    case = make_layer(torch.device("cpu"), [[0, 3], [2, 1]], EXPERTS, HIDDEN, INNER).map(
        torch.clone
    )
    tensors, w13, w2 = expert_tensors("gpt-oss", case.w13, case.w2)
    tensors = {
        name.replace("scale", "scale_inv"): tensor.view(
            torch.float8_e8m0fnu if "scale" in name else torch.int8
        )
        for name, tensor in tensors.items()
    }
    config = Fp8Config(True, weight_block_size=[128, 128], is_fp4_experts=True)
    layer = load(build(None, quant_config=config), tensors)
    w13, w2 = (quantize(weights.dequantize(), format) for weights in (w13, w2))
    case = case.but(w13=w13, w2=w2).map(lambda tensor: tensor.to(DEVICE))
    result = layer(case.hidden.clone(), StandardTopKOutput(case.weights, case.ids, None))
    case.check(result)
    assert_equal(result, case())


CONSTANTS = {"gemm1_alpha": 1.5, "gemm1_clamp_limit": 2.0}


@pytest.mark.parametrize(
    "options, ours",
    [
        ({"activation": "gelu"}, "gelu"),
        (GPT_OSS, "swiglu_oai"),
        (CONSTANTS | {"gate_up_interleaved": False}, Activation("silu", "halves", 1.5, 2, 1)),
        ({"swiglu_limit": 2.0}, Activation("silu", limit=2)),
        ({"gemm1_clamp_limit": 2.0}, Activation("silu_then_clamp", limit=2)),
        (CONSTANTS | {"activation": "situ"}, Activation("situ", limit=1.5, up_limit=2)),
        ({"activation": "situ"}, Activation("situ", limit=4, up_limit=math.inf)),
    ],
)
def test_gated_activations(options, ours):
    checkpoint = Checkpoint("bf16")
    result = checkpoint.run(checkpoint.layer(inplace=False, **options))
    assert_equal(result, checkpoint.case(activation=ours))


def test_relu2_without_a_gate():
    case = make_layer(DEVICE, [[0, 3]], EXPERTS, HIDDEN, INNER, activation="relu2")
    layer = build(None, activation="relu2", is_gated=False)
    layer.w13_weight.copy_(case.w13), layer.w2_weight.copy_(case.w2)
    case.check(load(layer, {})(case.hidden.clone(), StandardTopKOutput(case.weights, case.ids, 0)))


@pytest.mark.parametrize("kind, split", splits(SGLANGS))
def test_two_ranks_add_up_to_the_layer(kind, split):
    checkpoint = Checkpoint(kind)
    ranks = [{f"moe_{split}_size": 2, f"moe_{split}_rank": rank} for rank in range(2)]
    layers = [checkpoint.layer(parallel=parallel) for parallel in ranks]
    assert layers[1].num_local_experts == EXPERTS // (1 + (split == "ep"))
    checkpoint.check_sum_of_ranks(map(checkpoint.run, layers))


def test_each_rank_of_experts_holds_the_fused_shared_ones():
    checkpoint = Checkpoint("fp8")
    case, parallel = checkpoint.case, {"moe_ep_size": 2, "moe_ep_rank": 1}
    layer = checkpoint.layer(num_fused_shared_experts=2, parallel=parallel)
    case.but(ids=case.ids.masked_fill(case.ids == 0, -1)).check(checkpoint.run(layer))


def test_the_routed_scaling_factor():
    checkpoint = Checkpoint("bf16")
    result = checkpoint.run(checkpoint.layer(routed_scaling_factor=2.5))
    checkpoint.case.but(weights=2.5 * checkpoint.case.weights).check(result)


@pytest.mark.parametrize(
    "kind, inplace, is_overwritten",
    [("fp8", True, True), ("fp8", False, False), ("int4", True, False)],
)
def test_it_works_in_place_where_sglang_does(kind, inplace, is_overwritten):
    checkpoint = Checkpoint(kind)
    hidden = checkpoint.case.hidden.clone()
    result = checkpoint.run(checkpoint.layer(inplace=inplace), hidden)
    checkpoint.case.check(result)
    assert_equal(hidden, result if is_overwritten else checkpoint.case.hidden)


@pytest.mark.parametrize("kind", ["bf16", "fp8 by channel", "int4"])
@pytest.mark.parametrize("factor", [None, 2.0])
def test_routing_weights_on_the_input(kind, factor):
    checkpoint = Checkpoint(kind)
    layer = checkpoint.layer(apply_router_weight_on_input=True, routed_scaling_factor=factor)
    checkpoint.case.but(weights_on_input=True).check(checkpoint.run(layer) / (factor or 1))


@pytest.mark.parametrize("mode", ["normal", "low latency"])
@pytest.mark.parametrize("is_quantized", [True, False])
def test_tokens_as_deepep_hands_them_over(mode, is_quantized):
    checkpoint = Checkpoint("fp8")
    case, layer = (
        checkpoint.case,
        checkpoint.build(routed_scaling_factor=2.5),
    )  # the model's to apply
    with get_flags().moe.override(a2a_backend=MoeA2ABackend.DEEPEP):
        load(layer, checkpoint.tensors)
    ids, weights = case.ids.long(), case.weights

    def travelling(rows):
        return quantize_activations(rows, "fp8_block").parts if is_quantized else (rows, None)

    if mode == "normal":
        given = token_dispatcher.DeepEPNormalDispatchOutput(
            *travelling(case.hidden), ids, weights, []
        )
        return case.check(layer.run_moe_core(given).hidden_states)
    chosen = torch.nn.functional.one_hot(ids.flatten(), EXPERTS)
    places = ((chosen.cumsum(0) - 1) * chosen).sum(1).view(ids.shape)
    buffers = case.hidden.new_full((EXPERTS, 32, HIDDEN), torch.nan)
    buffers[ids, places] = case.hidden[:, None]
    given = *travelling(buffers), ids, weights, chosen.sum(0).int(), 5
    rows, _, _ = layer.run_moe_core(token_dispatcher.DeepEPLLDispatchOutput(*given))
    case.check((rows[ids, places] * weights[..., None]).sum(1).to(rows.dtype))


@every_kind
def test_rebalancing_moves_whole_experts(kind):
    checkpoint = Checkpoint(kind)
    layer = checkpoint.layer()
    before = checkpoint.run(layer)
    for by_expert in filter(torch.numel, layer.parameters()):
        as_bytes = by_expert.data.view(EXPERTS, -1).view(torch.uint8)
        as_bytes.copy_(as_bytes.roll(1, 0))
    assert_equal(checkpoint.run(layer, ids=(checkpoint.case.ids + 1) % EXPERTS), before)


@every_kind
def test_a_reload_writes_where_a_graph_reads(kind):
    first, second = Checkpoint(kind), Checkpoint(kind, seed=1)
    before = addresses(layer := first.layer())
    second.case.check(second.run(load(layer, second.tensors)))
    assert addresses(layer) == before


def test_an_update_from_tensors_is_taken_unless_we_have_repacked():
    first, second = Checkpoint("fp8"), Checkpoint("fp8", seed=1)
    Model(layer := first.layer()).load_weights(second.tensors)
    second.case.check(second.run(layer))

    first = Checkpoint("int4")
    with pytest.raises(RuntimeError, match="reload only whole and from disk"):
        Model(layer := first.layer()).load_weights(first.tensors)
    first.case.check(first.run(layer))
    with pytest.raises(RuntimeError, match="got 23 of 24 tensors"):
        load(layer, dict(list(first.tensors.items())[1:]))


def test_sglangs_deterministic_mode_is_ours():
    modes = []
    with sglang_layers.engine(enable_deterministic_inference=True):
        method = Checkpoint("bf16").layer().quant_method
    method.run(lambda *_, **__: modes.append(settings.is_batch_invariant()), None)
    assert modes == [True]


def test_it_traces_whole():
    checkpoint = Checkpoint("int4")
    case, layer = checkpoint.case, checkpoint.layer()
    routing = StandardTopKOutput(case.weights, case.ids, None)
    traced = torch.compile(layer.run_moe_core, backend="aot_eager", fullgraph=True)
    case.check(traced(token_dispatcher.StandardDispatchOutput(case.hidden, None, routing))[0])


class OwnMoE(FusedMoE):
    pass


@pytest.mark.parametrize(
    "quantization, options, reason",
    [
        (CONFIGS["fp8"] | {"weight_block_size": [64, 64]}, {}, "weight_block_size=[64, 64]"),
        (int4(symmetric=False), {}, "zero points as published"),
        (int4(num_bits=8), {}, "num_bits=8"),
        (int4(group_size=256), {}, "group_size=256"),
        (None, {"no_combine": True, "inplace": False}, "no_combine is True"),
        (None, {"activation": "silu", "is_gated": False}, "no silu"),
        (None, {"activation": "gelu", "swiglu_limit": 10.0}, "no gelu"),
        (None, {"apply_router_weight_on_input": True, "with_bias": True}, "weights the bias too"),
        (None, {"params_dtype": torch.float32}, "in bfloat16 or float16"),
        (None, {"inner": 100}, "no intermediate size of 100"),
        (None, {"kind": OwnMoE}, "a layer of its own, OwnMoE"),
    ],
)
def test_a_layer_that_we_cannot_run_stays_sglangs(quantization, options, reason, logged):
    ours, theirs = build(None), build(quantization, **options)
    assert is_ours(load(ours, {})) and not is_ours(theirs)
    assert "process_weights_after_loading" not in vars(theirs.quant_method)
    (line,) = logged()
    assert line.startswith("gemm_dispatch runs 1 of 2 expert layers; 1 stay SGLang's: ")
    assert reason in line


def test_so_does_one_that_the_model_changes(logged):
    layer = build(None)
    layer.inference_moe_w13_interleaved = True
    assert not is_ours(load(layer, {}))
    assert logged()[0].endswith("the model sets inference_moe_w13_interleaved")


@pytest.mark.parametrize(
    "arguments, flags, reason",
    [
        ({"enable_lora": True}, {}, "--enable-lora"),
        ({"cpu_offload_gb": 1}, {}, "--cpu-offload-gb"),
        ({"load_format": "sharded_state"}, {}, "--load-format sharded_state"),
        ({}, {"runner_backend": MoeRunnerBackend.DEEP_GEMM}, "--moe-runner-backend is deep_gemm"),
        ({}, {"a2a_backend": MoeA2ABackend.MORI}, "all-to-all mori"),
        ({}, {"a2a_backend": MoeA2ABackend.DEEPEP}, "DeepEP only for FP8"),
    ],
)
def test_and_one_in_an_engine_that_we_cannot_serve(arguments, flags, reason, logged):
    with sglang_layers.engine(**arguments):
        layer = build(None)
        with get_flags().moe.override(**flags):
            assert not is_ours(load(layer, {})) and reason in logged()[0]


def test_and_one_on_another_card(logged, monkeypatch):
    monkeypatch.setattr(eligibility, "available_backends", lambda: ["mma"])
    assert not is_ours(load(build(None), {})) and "no layer is tuned" in logged()[0]
