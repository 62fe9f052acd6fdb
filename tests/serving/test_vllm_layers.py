"""Layers that vLLM builds and loads, on our kernels."""

import dataclasses
import math
import re

import pytest
import torch
from harness import make_layer, vllm_layers
from harness.published import CONFIGS, compressed, expert_tensors, int4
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
from harness.vllm_layers import Checkpoint, build, is_ours
from vllm.model_executor.layers.fused_moe import (
    RoutedExperts,
    UnquantizedFusedMoEMethod,
    modular_kernel,
)
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceDelegate
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod
from vllm.model_executor.model_loader import reload

from gemm_dispatch import Activation, batch_invariant, quantize_activations, settings
from gemm_dispatch.integrations.engines import eligibility as any_engine
from gemm_dispatch.integrations.vllm import eligibility, method, takeover
from gemm_dispatch.integrations.vllm.schemes import scheme_of

pytestmark = [pytest.mark.gpu] * (DEVICE.type == "cuda")
every_kind = pytest.mark.parametrize("kind", CONFIGS)


@pytest.fixture(autouse=True)
def engine():
    with vllm_layers.engine() as config:
        yield config


@pytest.fixture
def logged(monkeypatch):
    lines = []
    for level in ("info", "warning"):
        monkeypatch.setattr(
            takeover.tally.logger, level, lambda text, *args: lines.append(text % args)
        )
    return lines


@every_kind
def test_a_checkpoint_loads_right_and_is_held_once(kind, logged):
    checkpoint = Checkpoint(kind)
    layer = checkpoint.build()
    allocated = set(addresses(layer))
    checkpoint.load_into(layer)
    layer.quant_method.process_weights_after_loading(layer)
    checkpoint.case.check(checkpoint.run(layer))
    assert_is_ours(logged, kind)
    assert_held_once(layer.quant_method.weights.operands(), layer, allocated)


@pytest.fixture
def in_bf12(monkeypatch):
    monkeypatch.setenv("GEMM_DISPATCH_FORMAT", "bf12")


def test_a_setting_packs_plain_weights_and_frees_them(in_bf12, logged):
    checkpoint = Checkpoint("bf16")
    layer, case = checkpoint.layer(), checkpoint.in_bf12()
    case.check(checkpoint.run(layer))
    assert logged[0].endswith("plain weights are packed in bf12")
    held = sum(parameter.untyped_storage().nbytes() for parameter in layer.parameters())
    assert held == case.w13.nbytes + case.w2.nbytes


def test_that_setting_leaves_quantised_weights_alone(in_bf12):
    checkpoint = Checkpoint("int4")
    checkpoint.case.check(checkpoint.run(checkpoint.layer()))


def test_packed_weights_are_rebalanced_and_reloaded(in_bf12, engine):
    test_rebalancing_moves_whole_experts("bf16")
    test_a_reload_writes_where_a_graph_reads("bf16", "by layer", engine)


@pytest.mark.parametrize("kind", W4A8_KINDS)
def test_a_setting_gives_four_bit_weights_fp8_activations(monkeypatch, kind, logged):
    monkeypatch.setenv("GEMM_DISPATCH_INPUT_FORMAT", "fp8")
    checkpoint = Checkpoint(kind)
    layer = checkpoint.layer()
    checkpoint.with_fp8_inputs().check(checkpoint.run(layer))
    assert logged[0].endswith("are quantised to 8 bits, though the checkpoint leaves them in 16")


def test_that_setting_takes_no_other_value(monkeypatch):
    monkeypatch.setenv("GEMM_DISPATCH_INPUT_FORMAT", "int8")
    with pytest.raises(ValueError, match="GEMM_DISPATCH_INPUT_FORMAT must be fp8, plain or unset"):
        Checkpoint("int4").build()
    takeover.tally.clear()


@pytest.mark.parametrize(
    ("format", "dtype", "message"),
    [
        ("int4", torch.bfloat16, "GEMM_DISPATCH_FORMAT must be bf12 or unset, got 'int4'"),
        ("bf12", torch.float16, "bf12 is for a model in bfloat16, not float16"),
    ],
)
def test_only_bf16_is_packed_and_only_in_bf12(monkeypatch, format, dtype, message):
    monkeypatch.setenv("GEMM_DISPATCH_FORMAT", format)
    with pytest.raises(ValueError, match=message):
        build(None, params_dtype=dtype)


MXFP4 = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}


@pytest.mark.parametrize(
    "quantization, values",
    [
        ({"quant_method": "mxfp4"}, "weight"),
        (
            compressed("mxfp4-pack-quantized", MXFP4 | {"scale_dtype": "torch.uint8"}),
            "weight_packed",
        ),
    ],
)
def test_mxfp4_with_gate_and_up_apart(quantization, values):
    layer = build(quantization)
    if type(layer.quant_method).__name__ not in ("Mxfp4MoEMethod", "PackedMxfp4MoEMethod"):
        pytest.skip(
            "this vLLM takes the checkpoint for gpt-oss's, or for one with 4-bit activations"
        )
    case = make_layer(torch.device("cpu"), [[0, 3], [2, 1]], EXPERTS, HIDDEN, INNER).map(
        torch.clone
    )
    tensors, w13, w2 = expert_tensors("gpt-oss", case.w13, case.w2)
    list(layer.load_weights((re.sub("weight$", values, name), t) for name, t in tensors.items()))
    layer.quant_method.process_weights_after_loading(layer)
    case = case.but(w13=w13, w2=w2).map(lambda tensor: tensor.to(DEVICE))
    assert is_ours(layer)
    case.check(layer.forward_modular(case.hidden, case.weights, case.ids))


@pytest.mark.parametrize(("setting", "format"), [("", "mxfp4_fp8"), ("plain", "mxfp4")])
def test_deepseeks_fp4_experts_get_fp8_activations(monkeypatch, engine, setting, format):
    monkeypatch.setenv("GEMM_DISPATCH_INPUT_FORMAT", setting)
    monkeypatch.setattr(engine.model_config.hf_text_config, "expert_dtype", "fp4", raising=False)
    assert scheme_of(Mxfp4MoEMethod(build(None).moe_config)).format == format


CONSTANTS = {"swiglu_alpha": 1.5, "swiglu_limit": 2.0, "swiglu_beta": -0.5}
SITU = {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}


@pytest.mark.parametrize(
    "theirs, options, ours",
    [
        ("gelu", {}, "gelu"),
        ("gelu_tanh", {}, "gelu_tanh"),
        ("swigluoai", {}, "swiglu_oai"),
        ("swigluoai", CONSTANTS, Activation("silu", "interleaved", 1.5, 2, -0.5)),
        ("swigluoai_uninterleave", CONSTANTS, Activation("silu", "halves", 1.5, 2, -0.5)),
        ("silu", {"swiglu_limit": 2.0}, Activation("silu", limit=2)),
        ("swiglustep", {}, Activation("silu_then_clamp", limit=7)),
        ("swiglustep", {"swiglu_limit": 2.0}, Activation("silu_then_clamp", limit=2)),
        ("situ", SITU, Activation("situ", limit=4, up_limit=25)),
        ("situ", {"activation_situ_beta": 2.0}, Activation("situ", limit=2, up_limit=math.inf)),
    ],
)
def test_gated_activations(theirs, options, ours):
    if theirs.upper() not in MoEActivation.__members__:
        pytest.skip(f"this vLLM has no {theirs}")
    checkpoint = Checkpoint("bf16")
    result = checkpoint.run(checkpoint.layer(activation=theirs, **options))
    assert_equal(result, checkpoint.case(activation=ours))


NO_GATE = {"ckpt_names": ("up_proj", "down_proj", None)}


def test_relu2_without_a_gate():
    case = make_layer(DEVICE, [[0, 3]], EXPERTS, HIDDEN, INNER, activation="relu2")
    layer = build(None, activation="relu2_no_mul", **NO_GATE)
    layer.w13_weight.copy_(case.w13), layer.w2_weight.copy_(case.w2)
    layer.quant_method.process_weights_after_loading(layer)
    case.check(layer.forward_modular(case.hidden, case.weights, case.ids))


@pytest.mark.parametrize("kind, split", splits(CONFIGS))
def test_two_ranks_add_up_to_the_layer(kind, split):
    checkpoint, results = Checkpoint(kind), []
    for rank in range(2):
        parallel = {f"{split}_size": 2, f"{split}_rank": rank, "use_ep": split == "ep"}
        layer = checkpoint.layer(parallel=parallel)
        assert is_ours(layer) and layer.local_num_experts == EXPERTS // (1 + (split == "ep"))
        results.append(checkpoint.run(layer))
    checkpoint.check_sum_of_ranks(results)


def test_mxfp4_shards_are_padded_only_to_whole_groups():
    layer = build(
        CONFIGS["gpt-oss"],
        inner=2880,
        activation="swigluoai",
        parallel={"tp_size": 4},
        has_bias=True,
    )
    assert is_ours(layer) and layer.w2_weight.shape == (EXPERTS, HIDDEN, 736 // 2)


@pytest.mark.parametrize("kind", ["bf16", "fp8 by channel", "int4"])
def test_routing_weights_on_the_input(kind):
    checkpoint = Checkpoint(kind)
    layer = checkpoint.layer(apply_router_weight_on_input=True)
    checkpoint.case.but(weights_on_input=True).check(checkpoint.run(layer))


def travelling(rows, quant_config):
    if quant_config.quant_dtype is None:
        return rows, None
    assert quant_config.block_shape == [128, 128]
    return quantize_activations(rows, "fp8_block").parts


class RowsCarrier(MoEPrepareAndFinalizeNoDPEPModular):
    """Hands tokens over as a high-throughput all-to-all does."""

    def prepare(self, a1, weights, ids, experts, expert_map, on_input, config, defer_input_quant):
        assert not defer_input_quant
        return *travelling(a1, config), None, ids.long(), weights


class BuffersCarrier(MoEPrepareAndFinalizeNoDPEPModular):
    """And as a low-latency one does."""

    activation_format = modular_kernel.FusedMoEActivationFormat.BatchedExperts

    def max_num_tokens_per_rank(self):
        return 32

    def prepare(self, a1, weights, ids, experts, expert_map, on_input, config, defer_input_quant):
        assert not defer_input_quant
        chosen = torch.nn.functional.one_hot(ids.long().flatten(), experts)
        self.places = ((chosen.cumsum(0) - 1) * chosen).sum(1).view(ids.shape)
        buffers = a1.new_full((experts, 32, a1.shape[1]), torch.nan)
        buffers[ids, self.places] = a1[:, None]
        counts = modular_kernel.ExpertTokensMetadata(chosen.sum(0).int(), None)
        return *travelling(buffers, config), counts, None, None

    def finalize(self, output, buffers, weights, ids, on_input, reducer):
        assert isinstance(reducer, TopKWeightAndReduceDelegate)
        output.copy_((buffers[ids, self.places] * weights[..., None]).sum(1))


@every_kind
@pytest.mark.parametrize("carrier", [RowsCarrier, BuffersCarrier])
def test_an_all_to_all_carries_the_tokens(kind, carrier, monkeypatch):
    monkeypatch.setattr(method, "maybe_make_prepare_finalize", lambda *_, **__: carrier())
    checkpoint = Checkpoint(kind)
    if kind == "fp8 ue8m0":  # the tokens' scales are then the carrier's
        tokens = quantize_activations(checkpoint.case.hidden, "fp8_block")
        tokens.format = checkpoint.case.w13.format
        return checkpoint.case.but(hidden=tokens).check(checkpoint.run(checkpoint.layer()))
    checkpoint.case.check(checkpoint.run(checkpoint.layer()))


@every_kind
def test_rebalancing_moves_whole_experts(kind):
    checkpoint = Checkpoint(kind)
    layer, case = checkpoint.layer(), checkpoint.case
    before = checkpoint.run(layer)
    assert layer.quant_method.supports_eplb
    for by_expert in layer.get_expert_weights():
        as_bytes = by_expert.view(torch.uint8)
        as_bytes.copy_(as_bytes.roll(1, 0))
    assert_equal(layer.forward_modular(case.hidden, case.weights, (case.ids + 1) % EXPERTS), before)


@every_kind
@pytest.mark.parametrize("way", ["by layer", "direct"])
def test_a_reload_writes_where_a_graph_reads(kind, way, engine):
    first, second = Checkpoint(kind), Checkpoint(kind, seed=1)
    model = torch.nn.Sequential(layer := first.build())
    if way == "direct":
        direct = pytest.importorskip(f"{reload.__name__}.direct")
        direct.record_checkpoint_layout(model)
    with DEVICE:
        reload.record_metadata_for_reloading(model)
    first.load_into(layer)
    layer.quant_method.process_weights_after_loading(layer)
    first.run(layer)
    before = addresses(layer)

    if way == "direct":
        direct.begin_direct_reload(model)
        second.load_into(layer)
        direct.finish_direct_reload(model, engine.model_config, DEVICE)
    else:
        reload.initialize_layerwise_reload(model)
        second.load_into(layer)
        reload.finalize_layerwise_reload(model, engine.model_config)
    second.case.check(second.run(layer))
    assert addresses(layer) == before


def test_vllms_batch_invariant_mode_is_ours(monkeypatch):
    checkpoint, modes = Checkpoint("bf16"), []
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer, is_invariant = checkpoint.layer(), settings.is_batch_invariant
    layer.quant_method.moe_kernel.fused_experts.run(
        lambda *_, **__: modes.append(is_invariant()), None
    )
    with batch_invariant():
        expected = checkpoint.case()
    assert_equal(checkpoint.run(layer), expected)
    assert modes == [True]


class OwnMethod(UnquantizedFusedMoEMethod):
    pass


class OwnConfig(Fp8Config):
    def get_quant_method(self, layer, prefix):
        return OwnMethod(layer.moe_config)


class OwnRoutedExperts(RoutedExperts):
    pass


@pytest.mark.parametrize(
    "quantization, options, reason",
    [
        (None, {"quant_config": OwnConfig(True)}, "no format for OwnMethod"),
        (int4(num_bits=8), {}, "num_bits=8"),
        (int4(group_size=256), {}, "group_size=256"),
        (None, {"activation": "gelu", "swiglu_limit": 10.0}, "no gelu with swiglu_limit 10.0"),
        (None, {"swiglu_limit": -1.0}, "limit must be positive"),
        (None, {"activation": "gelu_no_mul"} | NO_GATE, "no activation gelu_no_mul"),
        (None, {"params_dtype": torch.float32}, "in bfloat16 or float16"),
        (None, {"inner": 100}, "no intermediate size of 100"),
        (None, {"intermediate_pad": 64}, "intermediate_pad is 64"),
        (None, {"routed_experts_cls": OwnRoutedExperts}, "a layer of its own, OwnRoutedExperts"),
    ],
)
def test_a_layer_that_we_cannot_run_stays_vllms(quantization, options, reason, logged):
    ours, theirs = build(None), build(quantization, **options)
    assert is_ours(ours) and not is_ours(theirs)
    ours.quant_method.process_weights_after_loading(ours)
    (line,) = logged
    assert line.startswith("gemm_dispatch runs 1 of 2 expert layers; 1 stay vLLM's: ")
    assert reason in line


def test_so_does_one_in_an_engine_that_we_cannot_serve(engine, monkeypatch):
    layer = build(None)

    def reason(**changes):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in changes.items():
                patch.setattr(layer.moe_config, name, value)
            with pytest.raises(eligibility.Unsupported) as raised:
                eligibility.require_supported(layer, layer.quant_method.scheme)
        return str(raised.value)

    parallel = {"use_ep": True, "dp_size": 2, "all2all_backend": "deepep_v2"}
    parallel = dataclasses.replace(layer.moe_config.moe_parallel_config, **parallel)
    assert "all-to-all deepep_v2" in reason(moe_parallel_config=parallel)
    assert "LoRA" in reason(is_lora_enabled=True)
    assert reason(moe_backend="triton") == "moe_backend is triton"
    monkeypatch.setattr(any_engine, "available_backends", lambda: ["mma"])
    assert "no layer is tuned" in reason()
    monkeypatch.setattr(engine.offload_config.uva, "cpu_offload_gb", 1)
    assert "offloaded" in reason()
