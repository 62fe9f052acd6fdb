"""`quantize`, the bytes of each format, and `QuantizedTensor` itself."""

import copy
import io
import math
import pickle

import pytest
import torch
from harness.versions import require_torch
from torch.utils import _pytree as pytree

from gemm_dispatch import QuantizedTensor, formats, linear, quantize
from gemm_dispatch.formats import slices
from gemm_dispatch.formats.groups import grouped
from gemm_dispatch.torch_versions import is_at_least

FORMATS = list(formats.FORMATS)
HALVES = [torch.float16, torch.bfloat16]
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]

every_format = pytest.mark.parametrize("format", FORMATS)


def raw_values(format, packs, k, dtype):
    return formats.FORMATS[format].numbers(formats.FORMATS[format].unpack(packs, k), dtype)


def random_weights(*shape, dtype=torch.bfloat16):
    """Rows of very different sizes, so that a scale in the wrong place shows."""
    generator = torch.Generator().manual_seed(0)
    sizes = 2 ** torch.randint(-6, 6, (*shape[:-1], 1), generator=generator).float()
    return (torch.randn(shape, generator=generator) * sizes).to(dtype)


def scale_of_each(q):
    """In fp64 on the CPU, with the shape of the weights."""
    scales = q.scales.cpu().double()
    if q.format == "nvfp4":
        scales = q.scales.view(torch.float8_e4m3fn).double() * q.extras[0]
    scales = 2 ** (scales - 127) if q.format == "mxfp4" else scales
    rows, cols = (torch.arange(size) for size in q.shape[-2:])
    return scales[..., rows // q.block_rows, :][..., cols // (q.group_size or 2**31)]


def assert_same(q, expected):
    names = ("format", "shape", "dtype", "group_size", "block_rows")
    assert [getattr(q, name) for name in names] == [getattr(expected, name) for name in names]
    assert q.values.dtype == expected.values.dtype
    assert torch.equal(q.values.view(torch.uint8).cpu(), expected.values.view(torch.uint8).cpu())
    for part, other in zip(q.parts[1:], expected.parts[1:], strict=True):
        assert torch.equal(part.cpu(), other.cpu())
    if "4" in q.format:
        *leading, along_n, pitch = q.scales.stride()
        assert along_n == 1 and q.scales.data_ptr() % 16 == 0
        assert all(step * q.scales.element_size() % 16 == 0 for step in (*leading, pitch))


@pytest.mark.parametrize(
    ("format", "place_of"),
    [
        ("int4", lambda k: k % 8 // 2 * 8 + k % 2 * 4 + k // 8),
        ("int4_fp8", lambda k: k % 16 // 4 * 8 + k // 16 * 4 + k % 4),
    ],
)
def test_nibbles_lie_where_formats_h_says(format, place_of):
    nibbles = torch.randint(16, (3, 70), dtype=torch.uint8, generator=torch.Generator())
    packs = formats.FORMATS[format].pack(nibbles)
    assert packs.shape == (3, 48)
    for k in range(96):
        place = k // 32 * 32 + place_of(k % 32)
        stored = packs[:, place // 2] >> place % 2 * 4 & 15
        assert stored.tolist() == (nibbles[:, k].tolist() if k < 70 else [8] * 3)
    assert torch.equal(formats.FORMATS[format].unpack(packs, 70), nibbles)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.float64], ids=str)
def test_every_nibble_has_its_value(device, dtype):
    packs = formats.FORMATS["int4"].pack(torch.arange(16, dtype=torch.uint8, device=device))
    assert raw_values("int4", packs, 16, dtype).tolist() == list(range(-8, 8))
    assert raw_values("mxfp4", packs, 16, dtype).tolist() == E2M1 + [-x for x in E2M1]


@pytest.mark.parametrize(
    ("format", "group_size", "values", "scales", "scales_dtype"),
    [
        ("fp8_block", None, (130, 200), (2, 2), torch.float32),
        ("int8", None, (130, 200), (130, 1), torch.float32),
        ("int4", None, (130, 112), (130, 2), torch.bfloat16),
        ("int4", 64, (130, 112), (130, 4), torch.bfloat16),
        ("int4", 32, (130, 112), (130, 7), torch.bfloat16),
        ("int4", 0, (130, 112), (130, 1), torch.bfloat16),
        ("int4_zp", 64, (130, 112), (130, 4), torch.bfloat16),
        ("mxfp4", None, (130, 112), (130, 7), torch.uint8),
        ("nvfp4", None, (130, 112), (130, 13), torch.uint8),
        ("fp8", None, (130, 200), (130, 1), torch.float32),
        ("fp8_block_ue8m0", None, (130, 200), (2, 2), torch.float32),
    ],
)
def test_storage_and_the_error_of_each_weight(format, group_size, values, scales, scales_dtype):
    weights = random_weights(3, 130, 200, dtype=torch.float32)
    weights[0, 5, 199] = 3000 * weights[0, 5].std()
    q = quantize(weights, format, group_size=group_size)
    assert (q.values.shape, q.scales.shape) == ((3, *values), (3, *scales))
    assert (q.shape, q.dtype, q.scales.dtype) == (weights.shape, torch.float32, scales_dtype)
    extra = {"int4_zp": math.prod(scales), "nvfp4": 4 * 130}.get(format, 0)
    assert q.nbytes == 3 * (math.prod(values) + math.prod(scales) * scales_dtype.itemsize + extra)

    scale = scale_of_each(q)
    size, error = weights.abs() / scale, (q.dequantize(torch.float64) - weights).abs() / scale
    half_step = (size / 4).clamp(0.25, 1) if "fp4" in format else 0.5
    half_step = (size / 16).clamp(min=2**-10) if "fp8" in format else half_step
    assert (error <= half_step * 1.0001).all()
    # No scale is larger than it need be.
    largest = grouped(size, q.group_size).amax(dim=-1)
    largest = grouped(largest.mT, q.block_rows).amax(dim=-1)
    least = {"int8": 126.99, "int4": 7.5 * 16 / 17, "int4_zp": 7.44, "mxfp4": 3.5, "nvfp4": 5.6}
    assert largest.min() >= (least | {"fp8_block_ue8m0": 224}).get(format, 447.99)
    if format == "fp8_block_ue8m0":
        assert (q.scales.log2() % 1 == 0).all()


def test_zero_points_spend_no_nibbles_on_a_sign_that_a_group_lacks():
    steps = torch.arange(16.0)
    weights = torch.stack([steps, -steps, steps - 3]) / 4
    q = quantize(weights, "int4_zp")
    assert torch.equal(q.dequantize(), weights) and q.extras[0].flatten().tolist() == [0, 15, 3]


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_padding_decodes_to_zero(format):
    q = quantize(random_weights(4, 35), format)
    assert not raw_values(format, q.values, 64, torch.float32)[:, 35:].any()


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_four_bit_weights_are_exact_in_both_halves(format, dtype):
    q = quantize(random_weights(64, 256, dtype=dtype), format)
    for half in HALVES:
        assert torch.equal(q.dequantize(half).double(), q.dequantize(torch.float64))


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_fp16_subnormals_and_its_largest_value_survive(format):
    weights = torch.tensor([[2**-24, -3 * 2**-24], [65504, -65504]], dtype=torch.float16)
    restored = quantize(weights, format).dequantize()
    assert torch.equal(restored[0], weights[0])
    largest = {"int4": 7 * 9216, "mxfp4": 6 * 2**13}[format]
    assert restored[1].tolist() == [largest, -largest]


def test_mxfp4_rounds_ties_to_even_and_clips_little():
    ties = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7]])
    for sign in (1, -1):
        restored = quantize(sign * ties, "mxfp4").dequantize()
        assert (sign * restored).tolist() == [[0, 1, 1, 2, 2, 4, 4, 6]]
    assert quantize(torch.tensor([[7.01]]), "mxfp4").dequantize().item() == 8


def test_quantizing_mxfp4_again_loses_nothing():
    q = quantize(random_weights(2, 64, 200), "mxfp4")
    assert_same(quantize(q.dequantize(), "mxfp4"), q)


@every_format
def test_zeros_stay_zeros(device, format):
    weights = random_weights(2, 260, 260).to(device)
    weights[0], weights[1, 3], weights[1, 128:256, 128:256] = 0, 0, 0
    restored = quantize(weights, format).dequantize()
    assert restored.isfinite().all() and not restored[weights == 0].any()


@every_format
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_non_finite_weight_spoils_its_own_block_only(device, format, bad):
    weights = random_weights(2, 130, 200).to(device)
    weights[1, 129, 199] = bad
    q = quantize(weights, format)
    spoiled = torch.zeros(weights.shape, dtype=torch.bool)
    first = {"int8": 0, "fp8": 0, "nvfp4": 0, "mxfp4": 192, "mxfp4_fp8": 192}.get(format, 128)
    spoiled[1, 129 // q.block_rows * q.block_rows :, first:] = True
    assert torch.equal(~q.dequantize().isfinite().cpu(), spoiled)


@every_format
@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 4), (2, 4, 0), (0, 0), (1, 1)], ids=str)
def test_empty_and_tiny_weights(device, format, shape):
    weights = torch.full(shape, 3.0, dtype=torch.float16, device=device)
    torch.testing.assert_close(quantize(weights, format).dequantize(), weights, rtol=0.07, atol=0)


@every_format
def test_strides_and_gradients_do_not_matter(device, format):
    weights = random_weights(3, 140, 280).to(device)
    for view in (weights.mT, weights[::2, 1:, 3::2], weights[:1].expand(2, -1, -1)):
        q = quantize(view.detach().requires_grad_(), format)
        assert_same(q, quantize(view.contiguous(), format))
        assert q.values.is_contiguous() and not q.scales.requires_grad


@every_format
@pytest.mark.parametrize("elements", [1, 130 * 72, 2 * 300 * 72])
def test_slicing_the_work_changes_nothing(format, elements, monkeypatch):
    weights = random_weights(2, 3, 300, 72) if elements > 1 else random_weights(131, 72)
    whole = quantize(weights, format)
    monkeypatch.setattr(slices, "CPU_ELEMENTS", elements)
    assert_same(quantize(weights, format), whole)


def test_a_gpu_s_slices_are_neither_large_nor_many():
    for shape in [(512, 1024, 2048), (8, 28672, 4096), (151936, 4096)]:
        weights = torch.empty(shape, device="meta")
        sizes = [
            weights[index].numel() for index, _ in slices.slices(shape, torch.device("cuda"), 128)
        ]
        assert sum(sizes) == weights.numel() and max(sizes) <= 2**25 and len(sizes) <= 32


@every_format
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
def test_a_gpu_gives_the_bits_of_the_cpu_without_a_sync(cuda, format, dtype):
    weights = random_weights(3, 130, 200, dtype=dtype)
    on_card, expected = weights.to(cuda), quantize(weights, format)
    torch.cuda.set_sync_debug_mode("error")
    try:
        q = quantize(on_card, format)
        restored = q.dequantize()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(q, expected)
    assert torch.equal(restored.cpu(), expected.dequantize())


@every_format
def test_moving_and_copying_keep_the_layout(device, format):
    q = quantize(random_weights(3, 13, 200), format)
    moved = q.to(device)
    assert moved.device.type == moved.scales.device.type == device.type
    file = io.BytesIO()
    torch.save({"weights": moved}, file)
    weights_only = is_at_least("2.4")  # before, it admits no class of ours
    loaded = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=weights_only)["weights"]
    for same in (moved, moved.cpu(), pytree.tree_map(torch.Tensor.detach, moved)):
        assert_same(same, q)
    for copied in (moved.clone(), copy.deepcopy(moved), pickle.loads(pickle.dumps(moved)), loaded):
        assert_same(copied, q)
        assert copied.values.data_ptr() != moved.values.data_ptr()
    if device.type == "cuda":
        assert q.cuda().device == moved.device
        assert_same(q.cuda(), q)
        assert_same(q.to(device, non_blocking=True), q)


@every_format
def test_a_cast_touches_only_int4_scales(format):
    q = quantize(random_weights(3, 13, 200), format)
    for cast in (q.to(torch.float16), q.to("cpu", torch.float16), q.to(dtype=torch.float16)):
        assert cast.dtype == cast.dequantize().dtype == torch.float16 and cast.values is q.values
        assert cast.scales.dtype == (torch.float16 if "int4" in format else q.scales.dtype)
        assert_same(cast.to(torch.bfloat16), q)
    assert q.to(torch.float64).scales.dtype != torch.float64
    with pytest.raises(TypeError, match=r"dtype must be float16, .* got torch\.int8"):
        q.to(torch.int8)


@every_format
def test_experts_are_indexed_and_sliced(format):
    weights = random_weights(5, 13, 200)
    q = quantize(weights, format)
    assert len(q) == len(list(q)) == 5
    for index in (1, -1, slice(1, 4), slice(None, None, 2), [4, 0], torch.tensor([2, 2])):
        assert_same(q[index], quantize(weights[index], format))
    assert_same(q[1][None], q[1:2])
    assert q[1:].values.data_ptr() == q.values[1].data_ptr()
    assert q[1:].scales.data_ptr() == q.scales[1].data_ptr()


def test_other_indices_are_refused():
    weights = random_weights(13, 200)
    assert_same(quantize(weights, "int4")[3:], quantize(weights[3:], "int4"))
    q = quantize(weights, "fp8_block")
    for index, message in [((0, 1), "first dimension"), (0, "a matrix"), (slice(2), "share their")]:
        with pytest.raises(IndexError, match=message):
            q[index]


@every_format
def test_compiling_through_it_does_not_specialise_on_rows(format):
    require_torch("2.6", "compiler stances")
    torch.compiler.reset()
    function = torch.compile(
        lambda q: q.scales.float().sum() + q.shape[0] * q.shape[1],
        backend="eager",
        fullgraph=True,
        dynamic=True,
    )
    for stance, experts in (("default", 3), ("fail_on_recompile", 5)):
        q = quantize(random_weights(experts, 144, 200), format)
        with torch.compiler.set_stance(stance):
            assert function(q) == q.scales.float().sum() + experts * 144


@every_format
def test_an_exported_program_that_takes_one_is_saved_and_loaded(format):
    require_torch("2.8", "export of these ops")

    class Linear(torch.nn.Module):
        def forward(self, x, weights):
            return linear(x, weights)

    x, file = random_weights(3, 200), io.BytesIO()
    first, second = quantize(random_weights(2, 13, 200), format)
    torch.export.save(torch.export.export(Linear(), (x, first.clone())), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert torch.equal(loaded(x, second), linear(x, second))


def test_repr():
    assert repr(quantize(random_weights(2, 3, 64), "int4", group_size=32)) == (
        "QuantizedTensor(int4, shape=[2, 3, 64], group_size=32, dtype=bfloat16, device=cpu)"
    )
    assert isinstance(quantize(torch.ones(1, 1), "int8"), QuantizedTensor)


@pytest.mark.parametrize(
    ("weights", "format", "group_size", "error", "message"),
    [
        (
            torch.ones(2, 2),
            "fp4",
            None,
            ValueError,
            "int4_zp, mxfp4, nvfp4, int4_fp8, mxfp4_fp8, got 'fp4'",
        ),
        (torch.ones(2, 2), "int4", 16, ValueError, "128, 64, 32 or 0 for int4, got 16"),
        (torch.ones(2, 2), "int4", 32.0, ValueError, "got 32.0"),
        (torch.ones(2, 2), "mxfp4", 64, ValueError, "must be 32 for mxfp4"),
        (torch.ones(2, 2), "int8", 32, ValueError, "must be None"),
        (torch.ones(2), "int8", None, ValueError, r"shape \[..., N, K\], got \[2\]"),
        (torch.ones(2, 2).char(), "int8", None, TypeError, "float64, got torch.int8"),
        (torch.eye(2).to_sparse(), "int8", None, TypeError, "dense"),
        ([[1.0]], "int8", None, TypeError, "weights must be a tensor, got list"),
    ],
)
def test_bad_arguments_are_named(weights, format, group_size, error, message):
    with pytest.raises(error, match=message):
        quantize(weights, format, group_size=group_size)


def test_iterating_gives_the_experts_and_a_matrix_refuses():
    experts = quantize(torch.randn(3, 8, 64), "int4")
    assert torch.equal(torch.stack([each.dequantize() for each in experts]), experts.dequantize())
    with pytest.raises(IndexError, match="must leave a matrix"):
        list(experts[0])
