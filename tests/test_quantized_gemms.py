"""`group_gemm` and `linear` on quantised operands: every kernel against float64."""

import pytest
import torch
from harness import (
    FORMATS,
    HALVES,
    Guarded,
    check_every_kernel,
    every_kernel,
    make_case,
    poisoned_allocations,
    quantized,
    skewed,
)
from harness.cards import H100, present
from harness.formats import as_input
from harness.memory import bits
from harness.quantized import BYTE_FORMATS, NARROW_SCALES, QuantizedCase, with_parts
from harness.reference import assert_equal

from gemm_dispatch import linear, quantize, quantize_activations
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.dispatch.candidates import refusals
from gemm_dispatch.problem import Device

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
FEW, MANY = [3, 0, 9, 1], [37, 0, 1, 70]

# Every pair of operands that a kernel can meet: the weights' format, the rows of each expert, and
# the layout of activations that are quantised beforehand.
PAIRS = {
    "plain*fp8": ("fp8_block", FEW, None),
    "fp8*fp8": ("fp8_block", MANY, "row"),
    "int8*int8": ("int8", MANY, "row"),
    "fp8*fp8 by row": ("fp8", MANY, "row"),
    "fp8*int4": ("int4_fp8", MANY, "row"),
    "fp8*mxfp4": ("mxfp4_fp8", MANY, "row"),
    "plain*int4": ("int4", MANY, None),
    "plain*int4_zp": ("int4_zp", MANY, None),
    "plain*nvfp4": ("nvfp4", MANY, None),
    "plain*mxfp4": ("mxfp4", MANY, None),
    "plain*bf12": ("bf12", MANY, None),
}
BYTE_PAIRS = list(PAIRS)[:4]


def pair_case(device, pair, n, k, dtype=BF16, *, x="row", bias=None, tail=0, **options):
    format, sizes, quantizes_x = PAIRS[pair]
    plain_x = "row" if quantizes_x else x
    case = make_case("group_gemm", device, sizes, n, k, dtype, x=plain_x, bias=bias, tail=tail)
    return quantized(case, format, x=quantizes_x and x, **options)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("n", "k"),
    [(128, 128), (256, 512), (200, 416), (8, 32), (136, 2880)],
    ids=["one block", "whole blocks", "ragged blocks", "least", "gpt-oss"],
)
@pytest.mark.parametrize("pair", PAIRS)
def test_shapes(device, pair, n, k, dtype):
    check_every_kernel(pair_case(device, pair, n, k, dtype))


@pytest.mark.parametrize("dtype", [*HALVES, pytest.param(FP32, id="fp32")])
@pytest.mark.parametrize("pair", PAIRS)
def test_bias_and_a_tail_that_no_expert_owns(device, pair, dtype):
    case = pair_case(device, pair, 264, 384, dtype, bias="row", tail=3)
    check_every_kernel(case, out="row_slice")


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("format", FORMATS)
def test_every_tile_height(cuda, format, dtype):
    """A group for each multiple of 8 rows up to 256, and for each remainder."""
    sizes = [8 * eights - eights % 8 for eights in range(1, 33)] + [0, 1, 257, 300]
    case = make_case("group_gemm", cuda, sizes, 520, 640, dtype, bias="row", tail=2)
    check_every_kernel(quantized(case, format, x="row"))


@pytest.mark.parametrize("format", FORMATS)
def test_more_tiles_than_blocks(cuda, format):
    case = make_case("group_gemm", cuda, skewed(150, 900), 392, 1184)
    check_every_kernel(quantized(case, format))


@pytest.mark.parametrize("rows", [1, 16, 17])
@pytest.mark.parametrize("format", FORMATS)
def test_few_rows_and_a_long_k(device, format, rows):
    case = make_case("group_gemm", device, [0, rows], 72, 7168, FP16, bias="row")
    check_every_kernel(quantized(case, format))


@pytest.mark.parametrize("scales_dtype", [FP16, BF16, FP32], ids=["fp16s", "bf16s", "fp32s"])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("group_size", [32, 64, 128, 0])
@pytest.mark.parametrize("pair", ["plain*int4", "plain*int4_zp", "fp8*int4"])
def test_int4_groups_and_scales(device, pair, group_size, dtype, scales_dtype):
    options = {"group_size": group_size, "scales_dtype": scales_dtype}
    case = pair_case(device, pair, 136, 608, dtype, **options)
    case.w.scales[..., ::2, :] *= -1.013  # signed, and with all their bits in use
    check_every_kernel(case)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("pair", PAIRS)
def test_every_byte_of_weights(device, pair, dtype):
    """Checkpoints hold values that `quantize` makes seldom or never, such as int8's -128."""
    case = pair_case(device, pair, 64, 256, dtype)
    stored = bits(case.w.values)
    stored.copy_((torch.arange(stored.numel(), device=device) * 37 % 257).view(stored.shape))
    if case.w.format.startswith("fp8"):
        stored.masked_fill_(stored & 0x7F == 0x7F, 0)  # NaN
    check_every_kernel(case)


@pytest.mark.parametrize(("n", "k"), [(63, 1025), (1, 1), (130, 47), (72, 200), (72, 208)])
@pytest.mark.parametrize("pair", PAIRS)
def test_odd_sizes(device, pair, n, k):
    check_every_kernel(pair_case(device, pair, n, k, FP16, bias="row", tail=1))


@pytest.mark.parametrize(
    ("x", "w", "out"),
    [
        ("row_slice", "row_slice", "row_slice"),
        ("row_offset", "row", "row"),
        ("row", "row_offset", "row"),
        ("row", "row", "row_offset"),
        ("row_odd", "row_odd", "row_odd"),
        ("col", "interleaved", "col"),
        ("strided", "row", "strided"),
    ],
)
@pytest.mark.parametrize("pair", PAIRS)
def test_odd_pointers_and_strides(device, pair, x, w, out):
    check_every_kernel(pair_case(device, pair, 136, 168, x=x, w=w, bias=x), out=out)


@pytest.mark.parametrize("w", ["col", "col_slice", "col_odd", "strided"])
@pytest.mark.parametrize("pair", BYTE_PAIRS)
def test_transposed_weights(device, pair, w):
    check_every_kernel(pair_case(device, pair, 144, 272, w=w))


@pytest.mark.parametrize("scales", ["row_offset", "col_odd", "strided"])
@pytest.mark.parametrize("pair", PAIRS)
def test_scales_with_any_strides(device, pair, scales):
    check_every_kernel(pair_case(device, pair, 264, 384, scales=scales))


@pytest.mark.parametrize("experts", [slice(1, 4), slice(None, None, 2), slice(4, 5)], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_a_slice_of_the_experts(device, format, experts):
    whole = quantized(make_case("group_gemm", device, [9] * 5, 136, 288), format)
    sizes = whole.sizes[experts]
    routing = {"offsets": torch.tensor(sizes, device=device).cumsum(0)}
    check_every_kernel(whole.but(w=whole.w[experts], sizes=sizes, routing=routing))


@pytest.mark.parametrize(
    ("sizes", "tail", "n", "k"),
    [
        ([0, 0], 0, 64, 64),
        ([2, 2], 0, 64, 0),
        ([20, 2], 1, 64, 0),
        ([20], 0, 0, 64),
        ([0], 20, 8, 32),
        ([], 3, 8, 32),
    ],
    ids=["T=0", "K=0", "K=0, many rows", "N=0", "only a tail", "E=0"],
)
@pytest.mark.parametrize("format", FORMATS)
def test_nothing_to_do(device, format, sizes, tail, n, k):
    case = make_case("group_gemm", device, sizes, n, k, bias="row", tail=tail)
    check_every_kernel(quantized(case, format))


@pytest.mark.parametrize("format", FORMATS)
def test_counts_that_lie_or_come_from_the_host(device, format):
    case = quantized(make_case("group_gemm", device, [0, 4, 28], 64, 128), format)
    check_every_kernel(case.but(routing={"expert_counts": case.sizes}))
    if device.type == "cuda":
        lying = torch.tensor([-5, 4, 2**31 - 1], dtype=torch.int32, device=device)
        check_every_kernel(case.but(routing={"expert_counts": lying}))


def special_case(device, format, sizes, spoil, dtype=BF16):
    """Plain activations, and weights that are quantised once `spoil(x, w)` has changed both."""
    case = make_case("group_gemm", device, sizes, 264, 384, dtype)
    spoil(case.x, case.w)
    return QuantizedCase(case.op, case.x, quantize(case.w, format), None, sizes, case.routing)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("pair", PAIRS)
def test_rows_and_blocks_of_zeros(device, pair, dtype):
    def zero(x, w):
        x[1], x[2, 128:256], w[0, 128:256], w[3, :128, :128], w[3, 260] = 0, 0, 0, 0, 0

    case = special_case(device, *PAIRS[pair][:2], zero, dtype)
    assert not case.reference.exact[1].any() and not case.reference.exact[0, 128:256].any()
    check_every_kernel(case)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("pair", PAIRS)
def test_outliers(device, pair, dtype):
    def stretch(x, w):
        x[0, 5], x[1, 300], w[0, 7, 130], w[3, 200, 0] = 3000, -800, 500, -2000
        x[2] *= 1e-3
        w[0, 130:140] *= 1e-3

    check_every_kernel(special_case(device, *PAIRS[pair][:2], stretch, dtype))


@pytest.mark.parametrize("pair", PAIRS)
def test_nan_and_infinity_stay_in_their_rows(device, pair):
    clean = special_case(device, *PAIRS[pair][:2], lambda x, w: None)
    spoilt, rows = clean.but(x=clean.x.clone()), [1, 4, 12]
    spoilt.x[rows, [0, 383, 130]] = spoilt.x.new_tensor([torch.nan, torch.inf, -torch.inf])

    def expected(result):
        finite = result[rows].isfinite().nonzero().tolist()
        assert not finite, f"of rows {rows}, these elements are finite: {finite[:8]}"
        result[rows] = clean.reference.exact[rows].to(result.dtype)
        clean.check(result)

    check_every_kernel(spoilt, expected=expected)


@pytest.mark.parametrize("rows", [1, 6, 300])
@pytest.mark.parametrize(
    ("format", "x"), [(f, None) for f in FORMATS] + [(f, "row") for f in BYTE_FORMATS]
)
def test_linear(device, format, rows, x):
    case = make_case("linear", device, [rows], 264, 416, FP16, bias="row")
    check_every_kernel(quantized(case, format, x=x))


@pytest.mark.parametrize("lead", [(), (2, 3), (5, 2, 4), (0, 3)], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_linear_takes_leading_dimensions_and_a_broadcast_bias(device, format, lead):
    weight = quantize(torch.randn(24, 160, device=device), format)
    bias = torch.tensor(2.0, dtype=BF16, device=device)
    x = torch.randn(*reversed(lead), 160, dtype=BF16, device=device)
    x = x.permute(*reversed(range(len(lead))), -1)  # its rows cannot be merged without a copy
    inputs = [(x, x.reshape(-1, 160))]
    if format in BYTE_FORMATS:
        inputs.append([quantize_activations(each, format) for each in inputs[0]])
    for given, rows in inputs:
        result = linear(given, weight, bias)
        assert result.shape == (*lead, 24)
        QuantizedCase("linear", rows, weight, bias.expand(24)).check(result.view(-1, 24))


@pytest.mark.parametrize("op", ["group_gemm", "linear"])
@pytest.mark.parametrize(
    ("format", "rows", "x_format"),
    [
        ("fp8_block", 1, "fp8_block"),
        ("fp8_block", 17, "fp8_block"),
        ("int8", 1, "int8"),
        ("int4", 100, None),
        ("mxfp4", 100, None),
        ("fp8", 1, "fp8"),
        ("fp8_block_ue8m0", 17, "fp8_block_ue8m0"),
        ("int4_zp", 100, None),
        ("nvfp4", 100, None),
        ("int4_fp8", 1, "fp8"),
        ("mxfp4_fp8", 100, "fp8"),
    ],
)
def test_which_calls_quantise_their_activations(device, op, format, rows, x_format):
    case = quantized(make_case(op, device, [rows], 64, 256), format)
    assert case.problem().x.format == x_format
    for kernel in every_kernel(case.problem()):
        with kernel:
            result = case()
            case.check(result)
            if x_format:
                assert_equal(result, case.but(x=quantize_activations(case.x, x_format))())


@pytest.mark.parametrize("scales", ["row", "strided"])
@pytest.mark.parametrize(("format", "scales_dtype"), NARROW_SCALES, ids=str)
def test_scales_are_read_in_their_own_dtype(device, format, scales_dtype, scales):
    case = make_case("group_gemm", device, [*MANY, 200], 392, 672, bias="row", tail=2)
    check_every_kernel(quantized(case, format, scales=scales, scales_dtype=scales_dtype))


def test_the_least_e8m0_scale_of_a_block_is_not_zero_and_the_greatest_is_nan(device):
    case = make_case("group_gemm", device, [20], 256, 128)
    case = quantized(case, "fp8_block", scales_dtype=torch.uint8)
    case.x.fill_(448 * 2.0**90)
    case.w.values.copy_(torch.ones(case.w.shape))
    case.w.scales[0, 0], case.w.scales[0, 1] = 0, 255

    def expected(result):
        assert (result[:, :128] == 448 * 2.0**-30).all() and result[:, 128:].isnan().all()

    check_every_kernel(case, expected=expected)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_scale_of_nvfp4(device, dtype):
    """Zero, subnormal and negative ones too. A row has one, so that the large hide no others."""
    case = pair_case(device, "plain*nvfp4", 256, 144, dtype)
    codes = torch.arange(256, device=device)
    case.w.scales.copy_(codes.masked_fill(codes & 0x7F == 0x7F, 0)[:, None])
    check_every_kernel(case)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_zero_point(device, dtype):
    case = pair_case(device, "plain*int4_zp", 136, 544, dtype, group_size=32)
    (zeros,) = case.w.extras
    zeros.copy_((torch.arange(zeros.numel(), device=device) * 7 % 19 % 17).view(zeros.shape))
    check_every_kernel(case)


@pytest.mark.parametrize("scales_dtype", [FP16, FP32], ids=str)
@pytest.mark.parametrize(("k", "group_size"), [(128, 128), (32, 64), (1024, 0), (2880, 128)])
@pytest.mark.parametrize("format", ["int4", "int4_zp", "int4_fp8"])
def test_any_groups_and_scales_get_the_fast_kernels(format, k, group_size, scales_dtype):
    case = make_case("group_gemm", torch.device("cpu"), MANY, 136, k, FP16)
    problem = case.but(w=quantize(case.w, format, group_size=group_size).to(scales_dtype)).problem()
    assert not refusals(present(BACKENDS["hopper"]), problem.but(device=H100))


@pytest.mark.parametrize("format", ["fp8", "int4_fp8", "mxfp4_fp8"])
def test_fp8_sums_of_the_longest_k_are_as_good_as_fp8_blocks(device, format):
    check_every_kernel(
        quantized(make_case("group_gemm", device, [3, 130], 136, 14336, FP16), format)
    )


@pytest.mark.parametrize(("dtype", "scale"), [(BF16, 2.0**126), (FP16, 2.0**14)], ids=str)
@pytest.mark.parametrize("k", [160, 320, 2880])
def test_a_short_last_group_of_int4_may_have_any_scale(device, k, dtype, scale):
    case = make_case("group_gemm", device, MANY, 136, k, dtype)
    case.w.zero_()[..., -1] = 1
    case.x.fill_(2.0**-12)
    weights = quantize(case.w, "int4")
    weights.values.copy_(torch.where(weights.values == 0x88, 0x88, 0x98))  # the last weight is 1
    weights.scales.fill_(scale)
    case = QuantizedCase(case.op, case.x, weights, None, case.sizes, case.routing)
    assert (case.reference.exact == scale * 2.0**-12).all()
    check_every_kernel(case)
    if not BACKENDS["hopper"].missing(Device.of(device)):
        assert case.explain(backend="hopper").backend == "hopper"


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("scale", [126, 127, 128, 133])
def test_an_mxfp4_scale_on_either_side_of_two(device, scale, dtype):
    """Below that, a weight takes one multiplication less."""
    case = quantized(make_case("group_gemm", device, [3, 20, 70], 136, 544, dtype), "mxfp4")
    case.w.scales[:, 5::40, 3::6] = scale
    check_every_kernel(case)


@pytest.mark.parametrize("pair", PAIRS)
def test_the_reference_notices_a_wrong_scale_and_a_missing_value(device, pair):
    case = pair_case(device, pair, 136, 640)
    scales, values = case.w.scales.clone(), case.w.values.clone()
    scales[0, -1, -1] = scales[0, 0, 0] if scales.is_floating_point() else scales[0, -1, -1] - 1
    bits(values)[0, :, 77] = 0
    for wrong in (with_parts(case.w, scales=scales), with_parts(case.w, values=values)):
        with pytest.raises(AssertionError, match="elements are wrong"):
            case.check(case.but(w=wrong)())


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=["fp16", "bf16", "fp32"])
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((70, 2880), "row"),
        ((5, 20000), "row_slice"),
        ((3, 7, 200), "row"),
        ((9, 131), "row_offset"),
        ((9, 136), "col"),
        ((300, 8), "strided"),
    ],
    ids=str,
)
@pytest.mark.parametrize("format", BYTE_FORMATS)
def test_quantize_activations_gives_the_bits_of_torch_on_a_cpu(
    device, format, shape, layout, dtype
):
    generator = torch.Generator().manual_seed(0)
    host = torch.randn(shape, generator=generator) * 8 ** torch.randn(shape, generator=generator)
    host = host.clamp(-6e4, 6e4).to(dtype)
    host[0], host[1, ..., :128] = 0, torch.finfo(dtype).smallest_normal / 4
    host[2] = (torch.arange(shape[-1]) % 509 - 254) / 2  # with int8's scale of 1, these are ties
    x = Guarded(shape, dtype, device, layout).tensor.copy_(host)
    with poisoned_allocations():
        result = quantize_activations(x, format)
    assert (result.format, result.shape, result.dtype) == (format, shape, dtype)
    assert result.values.is_contiguous() and result.scales.is_contiguous()
    expected = as_input(host, format)
    assert_equal(result.scales.cpu(), expected.scales)
    assert_equal(bits(result.values).cpu(), bits(expected.values))
