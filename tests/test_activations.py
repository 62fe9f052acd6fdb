"""`Activation` records, routing weights on the input, and every layout of `w13`."""

import math
import pickle

import pytest
import torch
from harness import FORMATS, check_every_kernel, choose, make_layer, quantized_layer
from harness.cards import H100, present
from harness.compiling import compiled, fresh_compiler  # noqa: F401
from harness.layer_reference import RECORDS
from harness.reference import assert_equal

from gemm_dispatch import Activation, quantize_activations
from gemm_dispatch.activations import ACTIVATIONS, as_activation
from gemm_dispatch.backends import BACKENDS

CPU, FP16, BF16, FP32 = torch.device("cpu"), torch.float16, torch.bfloat16, torch.float32
DECODE, PREFILL = choose(3, 2, 5), choose(150, 2, 5, skew=1.5)
every_record = pytest.mark.parametrize("activation", RECORDS, ids=str)


def layer(device, ids, dtype, format=None, **options):
    case = make_layer(device, ids, 5, 160, 160, dtype, bias="row", **options).poison_unused()
    return quantized_layer(case, format) if format else case


@pytest.mark.parametrize("w", ["row", "col"])
@every_record
def test_records(device, activation, w):
    for ids, dtype in ((DECODE, FP16), (PREFILL, BF16), (PREFILL, FP16), (DECODE, FP32)):
        check_every_kernel(layer(device, ids, dtype, activation=activation, w=w))


@pytest.mark.parametrize("format", FORMATS)
def test_records_in_every_format(device, format):
    for activation, ids in zip(RECORDS, (DECODE, PREFILL, PREFILL, DECODE), strict=True):
        check_every_kernel(layer(device, ids, BF16, format, activation=activation))


@pytest.mark.parametrize("activation", ["silu", "relu2"])
@pytest.mark.parametrize("format", [None, *FORMATS])
def test_weights_on_the_input(device, format, activation):
    invalid = PREFILL.masked_fill(PREFILL == 1, -1)
    for ids, dtype in ((DECODE, FP16), (DECODE - 1, BF16), (invalid, FP16), (PREFILL, BF16)):
        case = layer(device, ids, dtype, format, activation=activation)
        check_every_kernel(case.but(weights_on_input=True))


@pytest.mark.parametrize("activation", ["silu", "swiglu_oai"])
@pytest.mark.parametrize(("ids", "dtype"), [(DECODE, BF16), (PREFILL, FP16), (DECODE, FP32)])
def test_weights_on_the_input_of_transposed_experts(device, ids, dtype, activation):
    case = layer(device, ids, dtype, activation=activation, w="col")
    check_every_kernel(case.but(weights_on_input=True))


def test_weights_on_quantised_tokens_leave_their_scales_alone(device):
    case = layer(device, PREFILL, BF16, "fp8").but(weights_on_input=True)
    hidden = quantize_activations(case.hidden, "fp8")
    scales = hidden.scales.clone()
    case.check(case.but(hidden=hidden)())
    assert_equal(hidden.scales, scales)


def test_the_reference_notices_where_the_weights_go_and_each_constant():
    case = layer(CPU, DECODE, BF16)
    wrong = [(case.but(weights_on_input=True), case), (case, case.but(weights_on_input=True))]
    clamped, after, situ, _ = (case.but(activation=record) for record in RECORDS)
    wrong += [
        (clamped, case.but(activation=Activation("silu", limit=2, offset=-0.5))),
        (after, case.but(activation=Activation("silu", "interleaved", limit=1, up_limit=3))),
        (situ, case.but(activation=Activation("situ", limit=4, up_limit=10))),
    ]
    for asked, run in wrong:
        with pytest.raises(AssertionError, match="elements are wrong"):
            asked.check(run())


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_every_tile_height_of_transposed_halves(cuda, dtype):
    sizes = torch.tensor([8 * eights - eights % 8 for eights in range(1, 25)] + [300])
    ids = torch.arange(len(sizes)).repeat_interleave(sizes)[:, None]
    check_every_kernel(make_layer(cuda, ids, len(sizes), 328, 200, dtype, w="col", bias="row"))


@pytest.mark.parametrize(
    ("format", "options"),
    [(None, {"w": "col"}), *((format, {"activation": "relu2"}) for format in FORMATS)],
    ids=str,
)
def test_they_are_fused_on_hopper(format, options):
    case = layer(CPU, PREFILL, BF16, format, **options).but(weights_on_input=True)
    problem = case.problem().but(device=H100)
    fused = present(BACKENDS["hopper"]).families_for(problem)[0]
    assert fused.kind == "sorted" and not fused.refusals(problem)


@every_record
def test_a_record_compiles_and_travels_by_name(activation):
    assert as_activation(activation.name) == activation == pickle.loads(pickle.dumps(activation))
    case = layer(CPU, DECODE, FP32, activation=activation).but(weights_on_input=True)
    case = case.map(torch.clone)
    assert_equal(compiled(lambda hidden: case.but(hidden=hidden)())[0](case.hidden), case())


def test_a_record_of_a_named_activation_is_that_one():
    record = Activation("silu", "interleaved", alpha=1.702, limit=7, offset=1)
    assert record == ACTIVATIONS["swiglu_oai"] and record.name == "swiglu_oai"
    assert len({each.checksum for each in (*RECORDS, *ACTIVATIONS.values())}) == 9


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        ("swish", {}, ValueError, "function must be one of silu, .* got 'swish'"),
        ("silu", {"gating": "split"}, ValueError, "gating must be one of halves, "),
        ("relu2", {}, ValueError, "relu2 with gating halves"),
        ("relu2", {"gating": "none", "limit": 3}, ValueError, "relu2 has no limit"),
        ("gelu", {"alpha": 2}, ValueError, "gelu has no alpha"),
        ("silu", {"limit": 0}, ValueError, "limit must be positive"),
        ("silu", {"up_limit": math.nan}, ValueError, "up_limit must be positive"),
        ("silu", {"offset": math.inf}, ValueError, "offset must be finite"),
        ("silu", {"limit": None}, TypeError, "limit must be a number, got NoneType"),
    ],
)
def test_bad_records_are_named(function, options, error, message):
    with pytest.raises(error, match=message):
        Activation(function, **options)


def test_weights_on_input_is_a_bool():
    with pytest.raises(TypeError, match="weights_on_input must be a bool, got str"):
        layer(CPU, DECODE, BF16)(weights_on_input="no")


@pytest.mark.parametrize("name", ["silu)", "silu(", "silu(limit=7)"])
def test_a_name_is_spelt_exactly(name):
    with pytest.raises(ValueError, match="activation must be one of"):
        as_activation(name)
