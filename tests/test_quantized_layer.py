"""`fused_moe` on quantised weights: every kernel against float64."""

import pytest
import torch
from harness import (
    FORMATS,
    HALVES,
    capture,
    check_every_kernel,
    choose,
    every_kernel,
    make_layer,
    quantized_layer,
)
from harness.formats import as_input, input_format
from harness.layer_reference import FORMULAS
from harness.memory import bits
from harness.quantized import BYTE_FORMATS, NARROW_SCALES, QuantizedCase, with_parts

from gemm_dispatch import QuantizedTensor, quantize

FP16, BF16 = torch.float16, torch.bfloat16


def layer_case(device, format, tokens, hidden, intermediate, dtype=BF16, **options):
    case = make_layer(
        device, choose(tokens, 2, 5, skew=1), 5, hidden, intermediate, dtype, **options
    )
    return quantized_layer(case.poison_unused(), format)


@pytest.mark.parametrize(
    ("tokens", "hidden", "intermediate", "dtype"),
    [
        (1, 256, 128, BF16),
        (1, 160, 352, FP16),
        (4, 288, 96, BF16),
        (4, 256, 256, FP16),
        (5, 160, 320, BF16),
        (5, 384, 128, FP16),
        (70, 256, 256, BF16),
        (70, 288, 96, FP16),
        (300, 160, 352, BF16),
        (300, 128, 384, FP16),
        (9, 72, 40, FP16),
        (9, 63, 37, BF16),
        (9, 160, 96, torch.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize("format", FORMATS)
def test_sizes(device, format, tokens, hidden, intermediate, dtype):
    check_every_kernel(layer_case(device, format, tokens, hidden, intermediate, dtype))


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("format", FORMATS)
def test_the_sizes_of_gpt_oss(cuda, format, tokens):
    ids, options = choose(tokens, 2, 2), {"activation": "swiglu_oai", "bias": "row"}
    check_every_kernel(quantized_layer(make_layer(cuda, ids, 2, 2880, 2880, **options), format))


@pytest.mark.parametrize(
    ("tokens", "intermediate", "dtype"), [(3, 160, FP16), (40, 256, BF16)], ids=str
)
@pytest.mark.parametrize("activation", FORMULAS)
@pytest.mark.parametrize("format", FORMATS)
def test_activations_with_biases(device, format, activation, tokens, intermediate, dtype):
    options = {"activation": activation, "bias": "row"}
    check_every_kernel(layer_case(device, format, tokens, 160, intermediate, dtype, **options))


@pytest.mark.parametrize(
    ("dtype", "on_input"), [(BF16, False), (FP16, True), (FP16, False)], ids=str
)
@pytest.mark.parametrize("format", [None, *FORMATS, "fp8_block_ue8m0"])
def test_large_groups(cuda, format, dtype, on_input):
    """Groups that end on either side of each step of a tall tile, and an odd number of blocks."""
    sizes = torch.tensor([1, 31, 63, 64, 65, 97, 128, 129, 0, 160, 193, 257, 530, 9])
    ids = torch.arange(len(sizes)).repeat_interleave(sizes)
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0)), None]
    case = make_layer(cuda, ids, len(sizes) - 1, 672, 384, dtype, bias="row").poison_unused()
    case = quantized_layer(case, format) if format else case
    check_every_kernel(case.but(weights_on_input=on_input))


@pytest.mark.parametrize(
    ("ids", "hidden", "intermediate"),
    [
        (torch.zeros(19, 1, dtype=torch.int32), 288, 160),
        (torch.tensor([[1, 1, 0, 1], [0, 2, 2, 0]]), 128, 288),
        (choose(5, 12, 13), 160, 128),
        (torch.full((3, 2), -1), 128, 128),
        (torch.arange(64).view(8, 8), 16 * 132 * 3, 128),
        (torch.arange(32).view(4, 8), 128, 4352),
    ],
    ids=["one expert", "repeats", "12 choices", "none valid", "many columns", "many gates"],
)
@pytest.mark.parametrize("format", ["int4_zp", "mxfp4"])
def test_decode_steps_whose_tokens_share_experts(cuda, format, ids, hidden, intermediate):
    """The last two give a block more strips than it holds at a time."""
    case = make_layer(cuda, ids, max(int(ids.max()) + 1, 2), hidden, intermediate, bias="row")
    check_every_kernel(quantized_layer(case.poison_unused(), format))


@pytest.mark.parametrize("mapped", [False, True], ids=["ids", "expert_map"])
@pytest.mark.parametrize("tokens", [4, 50])
@pytest.mark.parametrize("format", FORMATS)
def test_invalid_ids_contribute_nothing(device, format, tokens, mapped):
    ids = choose(tokens, 3, 8).long() - 1
    ids[1], ids[2] = -1, 16
    case = make_layer(device, ids, 4, 128, 128, bias="row")
    if mapped:
        case.expert_map = torch.tensor([2, -1, 0, 7, 3, -1], dtype=torch.int32, device=device)
    case = quantized_layer(case.poison_unused(), format)
    assert not case.reference.exact[1:3].any()
    check_every_kernel(case)


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize(
    "formats",
    [
        ("fp8_block", None),
        (None, "fp8_block"),
        (None, "int8"),
        ("int4", None),
        ("int8", "fp8_block"),
        ("fp8_block", "int8"),
        ("mxfp4", "fp8_block"),
        ("int8", "int4"),
        ("int4", "mxfp4"),
        ("fp8", "nvfp4"),
        ("int4_zp", "fp8"),
        ("fp8_block", "fp8_block_ue8m0"),
        ("fp8_block_ue8m0", "fp8_block"),
    ],
    ids=str,
)
def test_mixed_formats(device, formats, tokens):
    check_every_kernel(layer_case(device, formats, tokens, 160, 256, bias="row"))


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize(
    ("format", "x", "options"),
    [
        ("fp8_block", "row_slice", {"layout": "row_slice"}),
        ("fp8_block", "row", {"layout": "col"}),
        ("int8", "row_offset", {}),
        ("int8", "col", {"layout": "col_odd", "scales": "strided"}),
        ("int4", "row_slice", {"group_size": 32, "scales_dtype": FP16}),
        ("int4", "row", {"group_size": 64}),
        ("int4", "row", {"group_size": 0}),
        ("int4_zp", "row", {"group_size": 32, "scales_dtype": FP16}),
        ("int4_zp", "row", {"group_size": 0}),
        ("int4", "row", {"scales_dtype": torch.float32}),
        ("int4_zp", "row", {"group_size": 32, "scales_dtype": torch.float32}),
        ("fp8", "row_slice", {"layout": "row_slice", "scales": "strided"}),
        ("mxfp4", "strided", {"layout": "row_slice"}),
    ],
    ids=str,
)
def test_layouts_and_groups(device, format, x, options, tokens):
    case = make_layer(device, choose(tokens, 2, 3), 3, 160, 192, x=x)
    check_every_kernel(quantized_layer(case, format, **options), out=x)


@pytest.mark.parametrize(
    ("tokens", "top_k", "intermediate"), [(0, 2, 32), (9, 0, 32), (2, 2, 0), (9, 2, 0)]
)
@pytest.mark.parametrize("format", FORMATS)
def test_nothing_to_multiply(device, format, tokens, top_k, intermediate):
    case = make_layer(device, choose(tokens, top_k, 3), 3, 64, intermediate, bias="row")
    check_every_kernel(quantized_layer(case, format))


@pytest.mark.parametrize("tokens", [3, 20])
@pytest.mark.parametrize("format", FORMATS)
def test_zeros_and_nan_stay_in_their_tokens(device, format, tokens):
    clean = layer_case(device, format, tokens, 160, 128)
    clean.hidden[0] = 0
    spoilt = clean.but(hidden=clean.hidden.clone())
    spoilt.hidden[1, 130] = torch.nan

    def expected(result):
        assert not result[0].any(), "a token of zeros"
        assert not result[1].isfinite().any(), "a token with a NaN"
        result[1] = clean.reference.exact[1]
        clean.check(result)

    check_every_kernel(spoilt, expected=expected)


def exact_intermediate(device, format, sizes, intermediate, dtype, activation):
    """A layer whose first half rounds nothing before the activation, and its second half as a GEMM.

    The tokens are values of the format with a scale of 1, and each row of `w13` picks one of them
    and scales it by a power of two. A gate is only its bias of 32, which `silu` leaves as it is.
    """
    ids = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))[:, None]
    case = make_layer(device, ids, len(sizes), 256, intermediate, dtype, activation=activation)
    case = quantized_layer(case, format)
    case.weights.fill_(1)
    case.hidden.copy_(as_input(case.hidden, format).values)

    generator = torch.Generator(device).manual_seed(0)
    picks = torch.randint(256, case.w13.shape[:2], generator=generator, device=device)
    picked = torch.nn.functional.one_hot(picks, 256).float()
    gates = slice(intermediate if activation == "silu" else 0)
    picked[:, gates] = 0
    case.w13.values.copy_(picked)
    case.w13.scales.random_(5, 9, generator=generator).copy_(2 ** -case.w13.scales.long().double())
    case.w13_bias = case.hidden.new_zeros(picks.shape)
    case.w13_bias[:, gates] = 32

    tokens, w13 = case.hidden.double().split(sizes), case.w13.dequantize(torch.float64)
    up = torch.cat([x @ w[-intermediate:].T for x, w in zip(tokens, w13, strict=True)])
    activated = (32 * up if activation == "silu" else up.relu() ** 2).to(dtype)
    x = as_input(activated, input_format(case.w2))
    return case, QuantizedCase("group_gemm", x, case.w2, None, sizes)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("sizes", "intermediate", "activation"),
    [
        ([1], 128, "silu"),
        ([3, 1], 352, "silu"),
        ([3, 2], 128, "silu"),
        ([60, 0, 10], 96, "relu2"),
        ([290, 10], 320, "silu"),
        ([21, 130], 384, "relu2"),
    ],
    ids=str,
)
@pytest.mark.parametrize("format", BYTE_FORMATS)
def test_the_intermediate_is_rounded_and_then_quantised(
    device, format, sizes, intermediate, activation, dtype
):
    case, second_half = exact_intermediate(device, format, sizes, intermediate, dtype, activation)
    check_every_kernel(case, expected=second_half.check)


def test_an_fp8_token_does_not_move_with_its_batch(device):
    five = layer_case(device, "fp8_block", 5, 256, 256)
    four = five.but(hidden=five.hidden[:4], weights=five.weights[:4], ids=five.ids[:4])
    moved = (four().double() - five()[:4]).norm() / five()[:4].double().norm()
    assert moved < 0.015  # quantising only one of the two moves it by 0.04


@pytest.mark.parametrize("tokens", [2, 150])
@pytest.mark.parametrize(("format", "scales_dtype"), NARROW_SCALES, ids=str)
def test_a_checkpoints_tensors_are_read_afresh(device, format, scales_dtype, tokens):
    case = make_layer(device, choose(tokens, 2, 3), 3, 288, 256)
    case = quantized_layer(case, format, scales_dtype=scales_dtype)
    parts = [part for w in (case.w13, case.w2) for part in (w.values, w.scales)]
    for kernel in every_kernel(case.problem()):
        buffers = [bits(part).flip(0).view(part.dtype) for part in parts]
        w13, w2 = (QuantizedTensor.from_checkpoint(format, *buffers[i : i + 2]) for i in (0, 2))
        with kernel as candidate:
            run = case.but(w13=w13, w2=w2)
            is_captured = device.type == "cuda" and not candidate.kernel.startswith("torch")
            graph, result = capture(run) if is_captured else (None, run())
            for buffer, part in zip(buffers, parts, strict=True):
                buffer.copy_(part)
            if is_captured:
                graph.replay()
            case.check(result if is_captured else run())


@pytest.mark.parametrize("tokens", [1, 16, 300])
@pytest.mark.parametrize("format", [None, *FORMATS])
def test_fp16_holds_a_weighted_term_whose_product_overflows(device, format, tokens):
    """Each expert gives 8 * 8 * 128 * 12 + 1024 = 99,328, and a token's weights sum to 1/2."""
    case = make_layer(device, choose(tokens, 2, 3), 3, 128, 128, FP16, bias="row")
    case.hidden.fill_(1), case.w13.fill_(1 / 16), case.w2.fill_(12)
    case.w13_bias.zero_(), case.w2_bias.fill_(1024)
    case.weights[:, 0] = torch.linspace(0.125, 0.375, tokens)
    case.weights[:, 1] = 0.5 - case.weights[:, 0]
    if format:
        case = case.but(w13=quantize(case.w13, format), w2=quantize(case.w2, format))
    assert ((case.reference.exact - 49_664).abs() < 12_000).all()

    def expected(result):
        assert result.isfinite().all()
        case.check(result)

    check_every_kernel(case, expected=expected)


@pytest.mark.parametrize("name", ["w13", "w2"])
@pytest.mark.parametrize("format", FORMATS)
def test_the_reference_notices_a_wrong_scale_and_a_missing_block(device, format, name):
    case = layer_case(device, format, 20, 384, 384)
    w = getattr(case, name)
    scales, values = w.scales.clone(), w.values.clone()
    steps = {"mxfp4": 1, "nvfp4": 8}.get(format)  # of a byte that doubles it
    scales[..., -1] = scales[..., -1] - steps if steps else scales[..., -1] * 1.5
    bits(values)[..., :32] = 0
    for wrong in (with_parts(w, scales=scales), with_parts(w, values=values)):
        with pytest.raises(AssertionError, match="elements are wrong"):
            case.check(case.but(**{name: wrong})())
