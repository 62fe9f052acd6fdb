"""`from_checkpoint` against the libraries that read each layout, and against literal bytes.

compressed-tensors pins torch, so no extra installs it: its tests run wherever it is present.
"""

import pytest
import torch
from harness import capture

from gemm_dispatch import QuantizedTensor, fused_moe, group_gemm, linear, quantize_activations
from gemm_dispatch.formats import slices
from gemm_dispatch.torch_versions import E8M0_DTYPES

from_checkpoint = QuantizedTensor.from_checkpoint
FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape).to(dtype)


@pytest.mark.parametrize("shape", [(256, 384), (3, 256, 384)], ids=str)
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, *E8M0_DTYPES, torch.uint8], ids=str
)
def test_fp8_reads_as_in_transformers(device, shape, dtype):
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    values, scales = (50 * torch.randn(shape)).to(FP8), torch.rand(*shape[:-2], 2, 3) + 0.01
    scales = random_bytes(*scales.shape, low=115, high=130) if dtype.itemsize == 1 else scales
    scales = scales.view(dtype) if dtype.itemsize == 1 else scales.to(dtype)
    expected = fp8.Fp8Dequantize(None)._dequantize_one(values, scales, torch.bfloat16)

    values = values.to(device)
    scales = scales.to(device)
    q = from_checkpoint("fp8_block", values, scales)
    assert torch.equal(q.dequantize().cpu(), expected)
    assert q.values.data_ptr() == values.data_ptr() and q.scales.data_ptr() == scales.data_ptr()


def test_fp8_blocks_are_128_wide_even_when_the_last_is_ragged():
    values = torch.ones(130, 576).to(FP8).mT  # DeepSeek-V3's kv_a_proj has 576 rows
    q = from_checkpoint("fp8_block", values, torch.arange(10.0).view(5, 2), dtype=torch.float16)
    assert q.values.stride() == values.stride() and q.dtype == torch.float16
    corners = q.dequantize()[[0, 127, 128, 511, 512, 575]][:, [0, 127, 128, 129]]
    assert corners.tolist() == [[x, x, x + 1, x + 1] for x in (0, 0, 2, 6, 8, 8)]


@pytest.mark.parametrize("shape", [(2, 5), (2, 5, 1)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_int8_has_a_scale_for_each_channel(shape, dtype):
    values, scales = random_bytes(2, 5, 7).view(torch.int8), torch.rand(shape).to(dtype)
    q = from_checkpoint("int8", values, torch.nn.Parameter(scales))
    assert torch.equal(q.dequantize(torch.float32), values * scales.float().view(2, 5, 1))
    assert q.values.data_ptr() == values.data_ptr()
    assert (q.scales.shape, q.scales.dtype) == ((2, 5, 1), dtype)
    assert not q.scales.requires_grad


def test_the_ends_of_e8m0_are_what_fp8_checkpoints_mean(device):
    values = torch.full((384, 1), 256.0).to(FP8).to(device)
    codes = torch.tensor([[0], [127], [255]], dtype=torch.uint8, device=device)
    q = from_checkpoint("fp8_block", values, codes)
    expected = torch.tensor([2.0**-119, 256, torch.nan])
    result = linear(torch.full((1, 1), 448.0, device=device), q)[0, ::128].cpu()
    for found, factor in ((q.dequantize(torch.float32)[::128, 0].cpu(), 1), (result, 448)):
        torch.testing.assert_close(found, factor * expected, rtol=1e-6, atol=0, equal_nan=True)


def published_bytes(format, dtype, device):
    """Values and scales of `[2, 256, 256]`, the scales as every other one of a larger tensor."""
    is_fp8 = format == "fp8_block"
    values = (30 * torch.randn(2, 256, 256)).to(FP8 if is_fp8 else torch.int8)
    exponents = torch.randint(-11, -6, (2, 2, 4) if is_fp8 else (2, 512))
    scales = (exponents + 127).byte().view(dtype) if dtype.itemsize == 1 else 2.0**exponents
    return values.to(device), scales.to(device, dtype)[..., ::2], (2.0**exponents)[..., ::2]


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        *[("fp8_block", x) for x in (torch.float32, torch.bfloat16, torch.uint8, *E8M0_DTYPES)],
        *[("int8", x) for x in (torch.float32, torch.bfloat16, torch.float16)],
    ],
    ids=str,
)
@pytest.mark.parametrize("tokens", [2, 40])
def test_eight_bit_weights_follow_a_training_step(device, format, dtype, tokens):
    x = torch.randn(tokens, 256, dtype=torch.bfloat16, device=device)
    counts = torch.tensor([1, tokens - 1], device=device)
    ids = (torch.arange(tokens, device=device) % 2)[:, None]
    choices = torch.ones(tokens, 1, device=device), ids

    def run(w):
        return torch.cat(
            [group_gemm(x, w, counts), fused_moe(x, w, w, *choices, activation="relu2")]
        )

    values, scales, _ = published_bytes(format, dtype, device)
    q = from_checkpoint(format, values, scales)
    run(q)
    graph, replayed = capture(lambda: run(q)) if device.type == "cuda" else (None, None)
    new_values, new_scales, in_fp32 = published_bytes(format, dtype, device)
    values.copy_(new_values)
    scales.copy_(new_scales)
    expected = run(from_checkpoint(format, new_values, in_fp32.to(device))).float()
    assert (run(q) - expected).norm() < 0.01 * expected.norm()
    if graph:
        graph.replay()
        assert torch.equal(replayed, run(q))


def test_activations_keep_fp32_scales():
    x = quantize_activations(torch.ones(2, 8), "int8")
    w = from_checkpoint("int8", x.values, x.scales.bfloat16())
    with pytest.raises(TypeError, match=r"x\.scales must have one of the dtypes float32, got"):
        linear(w, w)


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_four_bit_weights_share_no_memory_with_their_source(format):
    values = random_bytes(16, 32).view(torch.int32 if format == "int4" else torch.uint8)
    scales = torch.ones(2, 16).half() if format == "int4" else random_bytes(2, 16, low=99, high=130)
    q = from_checkpoint(format, values, scales.T)  # as kernels read them, so tempting to keep
    before = q.dequantize()
    values.zero_()
    scales.zero_()
    assert torch.equal(q.dequantize(), before)


@pytest.mark.parametrize("k", [32, 2880])
def test_mxfp4_reads_as_in_transformers(device, k, monkeypatch):
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    monkeypatch.setattr(slices, "CPU_ELEMENTS", 4 * 2880)
    blocks, scales = random_bytes(3, 10, k // 32, 16), random_bytes(3, 10, k // 32, low=9, high=240)
    expected = mxfp4.convert_moe_packed_tensors(blocks, scales).mT.to(device)

    blocks, scales = blocks.to(device), scales.to(device)
    for values in (blocks, blocks.flatten(-2)):
        assert torch.equal(from_checkpoint("mxfp4", values, scales).dequantize(), expected)
        one = from_checkpoint("mxfp4", values[1], scales[1].view(torch.float8_e8m0fnu))
        assert torch.equal(one.dequantize(), expected[1])
        assert one.scales.stride() == (1, 16)


def test_mxfp4_bytes_hold_the_low_nibble_first():
    blocks = torch.tensor([[0x21, 0xF7, 0x0C] + [0] * 13], dtype=torch.uint8)
    q = from_checkpoint("mxfp4", blocks, torch.tensor([[128]], dtype=torch.uint8))
    assert q.dequantize().tolist() == [[1, 2, 12, -12, -4] + [0] * 27]


def test_int4_words_are_those_that_compressed_tensors_writes(device):
    # `pack_to_int32` of 0.21.0 gave these. It pads a word with the nibble 0, which stands for -8.
    values = [-8, -7, -1, 0, 1, 2, 6, 7, 3, -4, 5]
    words = torch.tensor([[0xFEA98710 - 2**32, 0x00000D4B]], dtype=torch.int32, device=device)
    scales = torch.full((1, 1), 0.5, dtype=torch.float16, device=device)
    q = from_checkpoint("int4", words, scales, weight_shape=torch.tensor([1, 11]))
    assert q.dequantize().tolist() == [[x / 2 for x in values]] and q.dtype == torch.float16
    as_stored = QuantizedTensor("int4", q.values, q.scales, (1, 32), q.dtype, q.group_size, 1)
    assert not as_stored.dequantize()[:, 11:].any()


@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_int4_reads_as_in_compressed_tensors(group_size, dtype):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor

    arguments = library.QuantizationArgs(num_bits=4, strategy="group", group_size=group_size)
    scheme = library.QuantizationScheme(targets=["Linear"], weights=arguments)
    scales = (torch.rand(10, 384 // group_size) / 4 + 0.1).to(dtype)
    weights = torch.randn(10, 384).to(dtype)
    saved = Compressor.compress({"weight": weights, "weight_scale": scales}, scheme)

    tensors = saved["weight_packed"], saved["weight_scale"]
    for shape in (None, saved["weight_shape"]):
        q = from_checkpoint("int4", *tensors, weight_shape=shape)
        assert q.group_size == group_size
        assert torch.equal(q.dequantize(), Compressor.decompress(saved, scheme)["weight"])


@pytest.mark.parametrize(
    ("k", "groups", "given", "expected"),
    [(256, 8, None, 32), (256, 4, None, 64), (2880, 23, None, 128), (192, 2, 128, 128)],
)
def test_the_int4_group_size_is_inferred(k, groups, given, expected):
    words = torch.full((2, 3, k // 8), 0x99999999 - 2**32, dtype=torch.int32)  # all ones
    scales = torch.rand(2, 3, groups).bfloat16()
    q = from_checkpoint("int4", words, scales, weight_shape=(3, k), group_size=given)
    assert (q.group_size, q.shape, q.scales.stride(1)) == (expected, (2, 3, k), 1)
    assert torch.equal(q.dequantize(), scales[..., torch.arange(k) // expected])


@pytest.mark.parametrize(("n", "k"), [(0, 64), (4, 0)])
def test_empty_four_bit_weights(n, k):
    int4 = from_checkpoint("int4", zeros(2, n, k // 8).int(), zeros(2, n, k // 32))
    mxfp4 = from_checkpoint("mxfp4", random_bytes(2, n, k // 32, 16), random_bytes(2, n, k // 32))
    assert int4.dequantize().shape == mxfp4.dequantize().shape == (2, n, k)


FP8_VALUES, INT8_VALUES = zeros(2, 130, 256, dtype=FP8), zeros(2, 4, 8, dtype=torch.int8)
WORDS, BLOCKS = zeros(4, 24, dtype=torch.int32), zeros(2, 4, 3, 16, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("format", "values", "scales", "options", "error", "message"),
    [
        ("e4m3", FP8_VALUES, zeros(2, 2, 2), {}, ValueError, "format must be one of fp8_block"),
        ("fp8_block", FP8_VALUES, zeros(2, 1, 2), {}, ValueError, r"\[2, 2, 2\], got \[2, 1, 2\]"),
        ("fp8_block", FP8_VALUES, zeros(2, 2, 2).int(), {}, TypeError, "scales .* dtype float32"),
        ("fp8_block", zeros(4, 4), zeros(1, 1), {}, TypeError, "values .* dtype float8_e4m3fn"),
        ("fp8_block", FP8_VALUES, zeros(2, 2, 2).to("meta"), {}, ValueError, "device cpu"),
        ("fp8_block", FP8_VALUES, zeros(2, 2, 2), {"dtype": FP8}, TypeError, "dtype must be"),
        ("int8", INT8_VALUES, zeros(2, 1, 8), {}, ValueError, r"\[2, 4\], or hold one value"),
        ("int8", INT8_VALUES[0, 0], zeros(1), {}, ValueError, r"values must have shape \[..., N"),
        ("int8", INT8_VALUES, None, {}, TypeError, "scales must be a tensor"),
        ("int4", WORDS, zeros(4, 5), {}, ValueError, r"\[4, 3\], \[4, 6\] or \[4, 1\], got"),
        ("int4", WORDS, zeros(4, 3), {"group_size": 32}, ValueError, r"= \[4, 6\], got \[4, 3\]"),
        ("int4", WORDS, zeros(4, 2), {}, ValueError, "or of 96.*pass group_size=128"),
        ("int4", WORDS, zeros(4, 3), {"weight_shape": (4, 96)}, ValueError, r"\[4, 192\], got"),
        ("int4", WORDS, zeros(4, 3), {"weight_shape": 192}, TypeError, "weight_shape must be"),
        ("int4", WORDS.byte(), zeros(4, 3), {}, TypeError, "values must have dtype int32"),
        ("mxfp4", BLOCKS, zeros(2, 4, 3), {}, TypeError, "uint8( or float8_e8m0fnu)?, got"),
        ("mxfp4", BLOCKS, zeros(2, 3, 4).byte(), {}, ValueError, r"\[2, 4, 3\], got \[2, 3, 4\]"),
        ("mxfp4", BLOCKS[..., :8], zeros(2, 4, 3).byte(), {}, ValueError, r"K / 32, 16\], got"),
    ],
)
def test_a_mistake_names_what_was_expected(format, values, scales, options, error, message):
    with pytest.raises(error, match=message):
        from_checkpoint(format, values, scales, **options)
