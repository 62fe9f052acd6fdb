"""What `bf12` keeps of a weight, and that every kernel reads just that."""

import pytest
import torch
from harness import check_every_kernel, choose, make_case, make_layer, quantized, quantized_layer
from harness.quantized import QuantizedCase
from harness.reference import assert_equal
from hypothesis import given, settings
from hypothesis import strategies as st

from gemm_dispatch import QuantizedTensor, explain, quantize

GROUP = 128
EVERY = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
FINITE = EVERY[EVERY.isfinite()]


def bits(tensor):
    return tensor.view(torch.int16)


def assert_keeps_to_the_bound(weights):
    kept = quantize(weights, "bf12").dequantize()
    for first in range(0, weights.shape[-1], GROUP):
        given, found = (each[..., first : first + GROUP] for each in (weights, kept))
        largest = given.double().abs().amax(-1, keepdim=True)
        assert ((found.double() - given.double()).abs() <= 2**-22 * largest).all()
        is_exact = (given.double().abs() >= 2**-14 * largest) | (given == 0)
        assert torch.equal(bits(found)[is_exact], bits(given)[is_exact])


@pytest.mark.parametrize("exponent", [0, 1, 14, 15, 16, 17, 22, 120, 142, 143, 253, 254])
def test_every_weight_under_a_largest_one(device, exponent):
    largest = torch.tensor(exponent << 7 or 0x7F, dtype=torch.int16).view(torch.bfloat16)
    smaller = FINITE[bits(FINITE) >> 7 & 0xFF <= exponent]
    assert_keeps_to_the_bound(torch.stack((smaller, largest.expand_as(smaller)), -1).to(device))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(1, 400), st.integers(0, 254), st.integers(0, 40), st.integers(0, 2**32))
def test_any_length_and_spread(k, top, spread, seed):
    generator = torch.Generator().manual_seed(seed)
    signs, drops, mantissas = (
        torch.randint(end, (2, 3, k), generator=generator) for end in (2, spread + 1, 128)
    )
    codes = signs << 15 | (top - drops).clamp(min=0) << 7 | mantissas
    assert_keeps_to_the_bound(codes.to(torch.int16).view(torch.bfloat16))


def test_what_is_not_finite_stays_so(device):
    weights = torch.ones(3, 2 * GROUP, dtype=torch.bfloat16, device=device)
    weights[:, 5] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    kept = quantize(weights, "bf12").dequantize()
    assert kept[:2, 5].tolist() == [torch.inf, -torch.inf] and kept[2, 5].isnan()
    assert_equal(kept[:, GROUP:], weights[:, GROUP:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_largest_of_another_dtype_stay_finite(dtype):
    largest = torch.finfo(dtype).max
    weights = torch.tensor([[largest, -largest], [torch.inf, torch.nan]], dtype=dtype)
    kept = quantize(weights, "bf12").dequantize()
    torch.testing.assert_close(kept, weights, rtol=2**-8, atol=0, equal_nan=True)


def test_it_takes_just_over_12_bits_and_packing_again_changes_nothing():
    packed = quantize(torch.randn(2, 32, 768, generator=torch.Generator().manual_seed(0)), "bf12")
    assert 8 * packed.nbytes == (12 + 8 / GROUP) * packed.shape.numel()
    again = quantize(packed.dequantize(), "bf12")
    assert all(map(torch.equal, again.parts, packed.parts))


def test_the_bits_lie_as_the_kernels_header_has_them():
    for k in range(128):
        weights = torch.zeros(1, 128, dtype=torch.bfloat16)
        weights[0, k] = -(1 + 37 / 128)
        packed = quantize(weights, "bf12")
        (bale, pack, j), (lane, second) = (k // 64, k // 32 % 2, k // 8 % 4), divmod(k % 8, 2)
        word, byte, plane = 2 * lane + pack, j % 2 * 2 + second, j // 2
        expected = torch.zeros(2, 3, 8, dtype=torch.int64)
        expected[bale, plane, word] = (0x80 | 37) << 8 * byte
        top = 0x87 << 8 * byte + 4 * plane
        expected[bale, 2, word] = top | top >> 32
        assert_equal(packed.values.view(torch.int32), expected.int().view(1, -1))
        assert packed.scales.tolist() == [[126]]


def test_no_checkpoint_is_read_as_it():
    packed = quantize(torch.ones(4, 64), "bf12")
    with pytest.raises(ValueError, match="no checkpoint is published in bf12"):
        QuantizedTensor.from_checkpoint("bf12", packed.values, packed.scales)


def of_one_expert(x, weights):
    case = make_case("group_gemm", x.device, [len(x)], len(weights), x.shape[1])
    packed = quantize(weights[None], "bf12")
    return QuantizedCase(case.op, x, packed, None, case.sizes, case.routing)


@pytest.mark.parametrize("rows", [8, 2 * GROUP])
def test_every_kernel_reads_every_finite_weight_exactly(device, rows):
    weights = FINITE.view(-1, GROUP).repeat(4, 1).view(-1, 2 * GROUP)[:1016].to(device)
    x = torch.eye(2 * GROUP, dtype=torch.bfloat16, device=device)[:: 2 * GROUP // rows]
    case = of_one_expert(x.contiguous(), weights)
    expected = weights[:, :: 2 * GROUP // rows].T
    check_every_kernel(case, expected=lambda result: assert_equal(result, expected))


def test_no_kernel_makes_a_weight_finite(device):
    weights = torch.ones(16, 3 * GROUP, dtype=torch.bfloat16, device=device)
    weights[[1, 6, 11], [0, 200, 383]] = weights.new_tensor([torch.inf, -torch.inf, torch.nan])
    x = torch.ones(3, 3 * GROUP, dtype=torch.bfloat16, device=device)

    def expected(result):
        sums = weights.sum(1).expand(3, -1)
        assert_equal(result.where(result.isfinite(), -1), sums.where(sums.isfinite(), -1))

    check_every_kernel(of_one_expert(x, weights), expected=expected)


@pytest.mark.parametrize("k", [8, 40, 64, 72, 136, 192, 200, 328, 1025, 7168])
@pytest.mark.parametrize("sizes", [[1, 0, 2], [17, 70]], ids=str)
def test_any_last_bale_and_group(device, sizes, k):
    check_every_kernel(quantized(make_case("group_gemm", device, sizes, 72, k), "bf12"))


@pytest.mark.parametrize(("hidden", "inner"), [(192, 320), (448, 96), (2880, 192)])
@pytest.mark.parametrize("tokens", [1, 5, 70])
def test_layers_whose_groups_are_short(device, tokens, hidden, inner):
    case = make_layer(device, choose(tokens, 2, 4), 4, hidden, inner, bias="row")
    check_every_kernel(quantized_layer(case, "bf12"))


def test_under_fp16_the_tuned_kernels_say_why_they_refuse(cuda):
    x, weights = torch.ones(4, 128, device=cuda).half(), torch.ones(64, 128, device=cuda)
    said = explain("linear", x, quantize(weights, "bf12"))
    assert said.backend == "hgemm" and "takes bfloat16, not float16" in str(said)
