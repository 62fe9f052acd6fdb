"""`from_checkpoint` of shared scales, zero points and NVFP4, against one weight at a time."""

import itertools

import pytest
import torch

from gemm_dispatch import QuantizedTensor, join_experts, linear

from_checkpoint = QuantizedTensor.from_checkpoint
FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def words(nibbles, dim, places=range(8)):
    eights = nibbles.movedim(dim, -1).unflatten(-1, (-1, 8))
    packed = sum(eights[..., i].long() << 4 * place for i, place in enumerate(places))
    return packed.int().movedim(-1, dim).contiguous()


@pytest.mark.parametrize("format", ["fp8", "int8"])
@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 1), (3, 1, 1), (3, 2), (3, 6), (3, 6, 1)])
def test_rows_may_share_their_scales(format, shape):
    values = (9 * torch.randn(3, 6, 16)).to(FP8 if format == "fp8" else torch.int8)
    scales = torch.rand(shape)
    q = from_checkpoint(format, values, scales)
    by_expert = scales.reshape(3, -1) if scales.numel() > 1 else scales.reshape(1).expand(3, 1)
    for expert, row in itertools.product(range(3), range(6)):
        scale = by_expert[expert, row * by_expert.shape[1] // 6]
        expected = values[expert, row].float() * scale
        assert torch.equal(q.dequantize(torch.float32)[expert, row], expected)


@pytest.mark.parametrize("shape", [(6,), (3, 3), (3, 4), (3, 6, 2), (3, 0), (2, 3)])
def test_scales_that_fit_no_rows_are_refused(shape):
    with pytest.raises(ValueError, match=r"scales must have shape \[..., N\] = \[3, 6\], or"):
        from_checkpoint("fp8", torch.ones(3, 6, 16).to(FP8), torch.ones(shape))


@pytest.mark.parametrize("lead", [(), (3,)], ids=str)
@pytest.mark.parametrize("group_size", [32, 128, 0])
@pytest.mark.parametrize("layout", [None, "unpacked", "gptq", "gptq_v2", "awq"])
def test_zero_points_in_every_layout(device, layout, group_size, lead):
    n, k = 24, 256
    size = group_size or k
    nibbles, zeros = torch.randint(16, (*lead, n, k)), torch.randint(16, (*lead, n, k // size))
    scales = torch.rand(zeros.shape).half()
    expected = (nibbles - zeros.repeat_interleave(size, -1)) * scales.repeat_interleave(size, -1)
    published = {
        None: (words(nibbles, -1), scales, words(zeros, -2)),
        "unpacked": (words(nibbles, -1), scales, zeros.byte()),
        "gptq": (words(nibbles.mT, -2), scales.mT, words(zeros.mT, -1) - 0x11111111),
        "gptq_v2": (words(nibbles.mT, -2), scales.mT, words(zeros.mT, -1)),
        "awq": (
            words(nibbles.mT, -1, AWQ_NIBBLE_OF_COLUMN),
            scales.mT,
            words(zeros.mT, -1, AWQ_NIBBLE_OF_COLUMN),
        ),
    }
    values, given, points = (part.contiguous().to(device) for part in published[layout])
    options = {"layout": None if layout == "unpacked" else layout}
    q = from_checkpoint("int4_zp", values, given, zero_points=points, **options)
    assert (q.group_size, q.dtype) == (group_size, torch.float16)
    assert torch.equal(q.dequantize().cpu(), expected)
    symmetric = from_checkpoint("int4", values, given, **options).dequantize().cpu()
    assert torch.equal(symmetric, (nibbles - 8) * scales.repeat_interleave(size, -1))


def nvfp4(n, k, global_scales):
    nibbles = torch.randint(16, (2, n, k))
    scales = (448 * torch.rand(2, n, k // 16) ** 8).to(FP8)
    values = (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).byte()
    factors = (scales.float() * global_scales.view(2, 1, 1)).repeat_interleave(16, -1)
    q = from_checkpoint("nvfp4", values, scales, global_scales=global_scales)
    return q, E2M1[nibbles] * factors


def test_gate_and_up_keep_their_own_global_scales():
    (gate, plain_gate), (up, plain_up) = (nvfp4(48, 80, torch.rand(2) / 1000) for _ in range(2))
    assert torch.equal(gate.dequantize(), plain_gate.bfloat16())
    w13 = join_experts(gate, up, nvfp4(80, 48, torch.ones(2))[0], activation="swiglu_oai")[0]
    expected = torch.stack((plain_gate, plain_up), dim=2).flatten(1, 2)
    assert torch.equal(w13.dequantize(torch.float32), expected)


def test_a_scale_of_nvfp4_that_is_nan_stays_one(device):
    scales = torch.ones(16, 8)
    scales[3, 5] = torch.nan
    parts = torch.full((16, 64), 0x22, dtype=torch.uint8), scales.to(FP8)
    q = from_checkpoint("nvfp4", *parts, global_scales=torch.tensor(0.5)).to(device)
    (result,) = linear(torch.ones(1, 128, dtype=torch.bfloat16, device=device), q)
    assert result.nan_to_num(-1).tolist() == [64] * 3 + [-1] + [64] * 12


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("format", "values", "options", "message"),
    [
        ("int4", ints(16, 8), {"layout": "marlin"}, "gptq, gptq_v2 or awq, got 'marlin'"),
        ("int4", ints(16, 9), {"layout": "gptq"}, r"values must have shape \[..., K / 8, N\]"),
        ("int4", ints(128, 2), {"layout": "awq"}, r"values must have shape \[..., K, N / 8\]"),
        ("int4_zp", ints(16, 8), {"layout": "gptq", "zero_points": ints(2, 1)}, "zero_points must"),
        ("int4_zp", ints(1, 128), {"zero_points": ints(2, 8)}, "zero_points must have shape"),
        ("int4_zp", ints(1, 128), {"zero_points": ints(1, 8).byte() + 248}, "0 to 16, got 248"),
        ("int8", ints(1, 8).char(), {"layout": "awq"}, "is for int4 and int4_zp, not int8"),
        ("int4", ints(60, 1), {"layout": "awq", "weight_shape": (8, 64)}, r"= \[8, 60\], got"),
        ("int4", ints(64, 1), {"layout": "awq", "weight_shape": (8, 60)}, r"= \[8, 64\], got"),
        ("int4", ints(1, 0), {"weight_shape": (1, -3)}, "weight_shape must have no negative"),
    ],
)
def test_what_does_not_fit_is_named(format, values, options, message):
    with pytest.raises(ValueError, match=message):
        from_checkpoint(format, values, torch.ones(1, 8), **options)


@pytest.mark.parametrize("given", [ints(2).to("meta"), ints(2).to_sparse(), ints(500, 500)])
def test_a_tensor_that_holds_no_shape_is_named_briefly(given):
    with pytest.raises(TypeError, match=r"(?s)^weight_shape must be the integers .{,100}$"):
        from_checkpoint("int4", ints(8, 8), torch.ones(8, 1), weight_shape=given)


def test_empty_awq_matrices_take_no_time():
    q = from_checkpoint("int4", ints(10**9, 32, 0), torch.ones(10**9, 1, 0), layout="awq")
    assert q.shape == (10**9, 0, 32)
