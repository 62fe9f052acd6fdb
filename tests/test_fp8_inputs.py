"""`input_format="fp8"`: the same 4-bit weights, with activations in FP8."""

import dataclasses
import pickle

import pytest
import torch
from harness import HALVES, check_every_kernel, every_kernel, make_case, quantized
from harness.cards import H100, present
from harness.quantized import QuantizedCase
from harness.reference import assert_equal
from harness.shipped import problem_for

from gemm_dispatch import QuantizedTensor, batch_invariant, linear, quantize, quantize_activations
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.dispatch.resolver import resolve
from gemm_dispatch.formats import FORMATS

SIZES = [37, 0, 1, 150]
every_kind = pytest.mark.parametrize(
    ("format", "group_size"), [("mxfp4", None), *(("int4", size) for size in (128, 64, 32, 0))]
)


@every_kind
def test_the_weights_are_those_of_the_plain_format(device, format, group_size):
    weights = torch.randn(3, 20, 200, device=device)
    plain = quantize(weights, format, group_size=group_size)
    ours = quantize(weights, format, group_size=group_size, input_format="fp8")
    assert (ours.format, ours.input_format, plain.input_format) == (f"{format}_fp8", "fp8", None)
    assert ours.nbytes == plain.nbytes
    for same in (ours, pickle.loads(pickle.dumps(ours))):
        assert_equal(same.dequantize(torch.float64), plain.dequantize(torch.float64))


@pytest.mark.parametrize(
    ("format", "values", "scales", "options"),
    [
        ("mxfp4", ((2, 16, 8, 16), torch.uint8), ((2, 16, 8), torch.uint8), {}),
        ("int4", ((16, 32), torch.int32), ((16, 2), torch.float16), {}),
        ("int4", ((32, 16), torch.int32), ((8, 16), torch.float16), {"layout": "gptq"}),
    ],
)
def test_a_checkpoint_is_not_requantised(format, values, scales, options):
    limits = torch.iinfo(values[1])
    parts = (
        torch.randint(limits.min, limits.max, values[0], dtype=values[1]),
        torch.randint(1, 250, scales[0]).to(scales[1]),
    )
    plain = QuantizedTensor.from_checkpoint(format, *parts, **options)
    ours = QuantizedTensor.from_checkpoint(format, *parts, input_format="fp8", **options)
    assert ours.format == f"{format}_fp8"
    assert_equal(ours.dequantize(torch.float64), plain.dequantize(torch.float64))


@pytest.mark.parametrize(
    ("format", "input_format", "message"),
    [
        ("int4", "int8", "must be None, 'fp8' or 'plain' for int4, got 'int8'"),
        (
            "mxfp4",
            torch.float8_e4m3fn,
            "must be None, 'fp8' or 'plain' for mxfp4, got torch.float8_e4m3fn",
        ),
        ("nvfp4", "fp8", "must be None or 'plain' for nvfp4, got 'fp8'"),
        ("int4_zp", "fp8", "must be None or 'plain' for int4_zp, got 'fp8'"),
        ("fp8", "plain", "must be None or 'fp8' for fp8, got 'plain'"),
        ("fp8_block", "fp8", "must be None or 'fp8_block' for fp8_block, got 'fp8'"),
    ],
)
def test_other_pairs_are_refused(format, input_format, message):
    with pytest.raises(ValueError, match=f"input_format {message}"):
        quantize(torch.ones(8, 32), format, input_format=input_format)


def test_it_may_name_what_a_format_takes_anyway():
    for format in ("fp8", "mxfp4_fp8"):
        assert quantize(torch.ones(8, 32), format, input_format="fp8").format == format


def test_a_product_by_hand(device):
    """The row's scale is 1, so 17 rounds to 16 and 19 to 20. 7 times the scale needs 10 bits."""
    x = torch.tensor([[448, 17, 19] + [0] * 29], dtype=torch.bfloat16, device=device)
    weights = quantize(torch.zeros(1, 32, device=device), "int4", input_format="fp8")
    nibbles = torch.tensor([[8, 15, 3] + [8] * 29], dtype=torch.uint8, device=device)
    weights.values.copy_(FORMATS["int4_fp8"].pack(nibbles))
    weights.scales.fill_(127 / 128)
    exact = (16 * 7 - 20 * 5) * 127 / 128
    assert linear(x.float(), weights).item() == pytest.approx(exact, rel=1e-6)
    assert linear(x, weights).item() == torch.tensor(exact).bfloat16().item()
    assert_equal(linear(quantize_activations(x, "fp8"), weights), linear(x, weights))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("halvings", [1, 8, 9, 11, 12, 40])
@pytest.mark.parametrize("cols", [slice(None), slice(77, 78)], ids=["all columns", "one column"])
def test_mxfp4_scales_may_lie_any_distance_apart(device, cols, halvings, dtype):
    """Each block of 128 has one loud group, where x is zero, so only the quiet ones show."""
    case = quantized(make_case("group_gemm", device, SIZES, 264, 608, dtype), "mxfp4_fp8")
    for group in (0, 5, 10, 15, 17):
        case.x[:, 32 * group : 32 * (group + 1)] = 0
        case.w.scales[:, cols, group] = case.w.scales[:, cols].min().item() + halvings
    check_every_kernel(case)


def with_drifting_scales(op, device, sizes, steps):
    """A few columns' scales step up or down at each 256 of K. `x` undoes that, as far as it can."""
    k = 256 * len(steps) - 96
    case = quantized(make_case(op, device, sizes, 136, k), "mxfp4_fp8")
    drift = torch.tensor(steps, device=device).repeat_interleave(8)[: k // 32]
    case.w.scales[..., 3::50, :] = (120 + drift).clamp(min=0).byte()
    case.x.mul_(2.0 ** -drift.clamp(-6, 6).repeat_interleave(32))
    return case


DRIFTS = [0] * 10, [0, 3, 4, -5, -8, -9, 0, 0, 0, 1], [0, -120, 0, 0, -120, -120, 1, -115]


@pytest.mark.parametrize("steps", DRIFTS, ids=str)
def test_mxfp4_scales_may_drift_along_k(device, steps):
    check_every_kernel(with_drifting_scales("group_gemm", device, SIZES, steps))


@pytest.mark.parametrize("steps", DRIFTS[1:], ids=str)
def test_a_drift_gives_every_tile_the_same_bits(cuda, steps):
    case, results = with_drifting_scales("linear", cuda, [200], steps), {}
    with batch_invariant():
        for kernel in every_kernel(case.problem()):
            with kernel as candidate:
                assert_equal(result := case(), results.setdefault(candidate.family, result))


def test_the_least_scale_of_mxfp4_is_zero_even_beside_the_next(device):
    case = quantized(make_case("group_gemm", device, SIZES, 136, 256), "mxfp4_fp8")
    case.w.scales.copy_(torch.tensor([0, 8, 9, 8, 0, 0, 0, 0]))
    x = torch.zeros_like(case.x)
    x[:, :32] = x[:, 128:] = 2.0**100
    case = QuantizedCase(case.op, x, case.w, None, case.sizes, case.routing)
    assert not case.reference.exact.any()
    check_every_kernel(case)


@pytest.mark.parametrize(
    "key",
    [
        "group_gemm bfloat16 E=128 N=1536 K=2048 x:fp8 w:int4_fp8",
        "fused_moe bfloat16 E=128 top=8 H=2048 I=768 w13:mxfp4_fp8 w2:mxfp4_fp8",
    ],
)
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_hopper_card_gets_its_own_kernels(monkeypatch, key, batch_invariant):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name, backend in BACKENDS.items():
        monkeypatch.setitem(BACKENDS, name, present(backend))
    problem = dataclasses.replace(problem_for(key, 4096, H100), batch_invariant=batch_invariant)
    assert resolve(problem).candidate.backend.name == "hopper"
