"""`join_experts` and `shard_experts`, against the projections that they were made from."""

import pytest
import torch
from harness import FORMATS
from harness.formats import input_format
from torch.nn.functional import pad

from gemm_dispatch import QuantizedTensor, fused_moe, join_experts, quantize, shard_experts

E, H, TOKENS = 2, 136, 5
KINDS = [(None, None), *((f, f) for f in FORMATS), ("fp8_block", "int4"), ("mxfp4", "fp8_block")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def weights(format, n, k, device="cpu"):
    """Blocks of very different sizes, so that a scale in the wrong place shows."""
    rows, cols = (1 + 2 * (torch.arange(size) // 128 % 3) for size in (n, k))
    plain = (torch.randn(E, n, k) * rows[:, None] * cols * (torch.rand(1) + 0.5) / 40).to(device)
    return quantize(plain, format) if format else plain


def dense(w):
    return w.dequantize() if isinstance(w, QuantizedTensor) else w


def halves(rows, activation):
    if activation == "relu2":
        return (rows,)
    if activation == "swiglu_oai":
        return rows[:, ::2], rows[:, 1::2]
    return rows[:, : rows.shape[1] // 2], rows[:, rows.shape[1] // 2 :]


def assert_as_kernels_read(*tensors):
    for w in tensors:
        if getattr(w, "format", None) in ("int4", "mxfp4") and w.values.numel():
            assert (
                w.scales.stride(1) == 1 and w.scales.stride(2) * w.scales.element_size() % 16 == 0
            )


@pytest.mark.parametrize("size", [128, 192, 352, 7])
@pytest.mark.parametrize("activation", ["silu", "swiglu_oai", "relu2"])
@pytest.mark.parametrize(("first", "second"), KINDS)
def test_joining_changes_no_value(device, first, second, activation, size):
    gate, up = (weights(first, size, H, device) for _ in range(2))
    down = weights(second, H, size, device)
    biases = {f"{name}_bias": torch.randn(E, size, device=device) for name in ("gate", "up")}
    if activation == "relu2":
        gate = None
        del biases["gate_bias"]
    if activation == "swiglu_oai" and first == "fp8_block":
        with pytest.raises(ValueError, match="cannot share the scales of fp8_block"):
            join_experts(gate, up, down, activation=activation)
        return
    padding = -size % 128 if first == "fp8_block" and gate is not None else 0
    down_bias = torch.randn(E, H, device=device)
    for given in (lambda x: x, lambda x: x if x is None else list(x)):
        options = {name: given(x) for name, x in (biases | {"down_bias": down_bias}).items()}
        w13, w2, w13_bias, w2_bias = join_experts(
            given(gate), given(up), given(down), activation=activation, **options
        )
        sources = [dense(half) for half in (gate, up) if half is not None]
        for found, source in zip(halves(dense(w13), activation), sources, strict=True):
            assert torch.equal(found, pad(source, (0, 0, 0, padding)))
        for found, source in zip(halves(w13_bias, activation), biases.values(), strict=True):
            assert torch.equal(found, pad(source, (0, padding)))
        assert torch.equal(dense(w2), pad(dense(down), (0, padding)))
        assert torch.equal(w2_bias, down_bias)
        assert (getattr(w13, "format", None), getattr(w2, "format", None)) == (first, second)
        assert_as_kernels_read(w13, w2)


def test_a_bias_that_is_left_out_is_zero():
    gate, down = weights(None, 3, H), weights(None, H, 3)
    assert join_experts(gate, gate, down)[2:] == (None, None)
    bias = join_experts(gate, gate, down, up_bias=torch.ones(E, 3))[2]
    assert bias.tolist() == [[0, 0, 0, 1, 1, 1]] * E


@pytest.mark.parametrize(("size", "ranks"), [(512, 2), (352, 1), (352, 2), (192, 3), (300, 7)])
@pytest.mark.parametrize("activation", ["silu", "swiglu_oai", "relu2"])
@pytest.mark.parametrize(("first", "second"), KINDS)
def test_shards_hold_the_layer_and_sum_to_it(device, first, second, activation, size, ranks):
    n = size if activation == "relu2" else 2 * size
    w13, w2 = weights(first, n, H, device), weights(second, H, size, device)
    biases = {"w13_bias": torch.randn(E, n).to(device), "w2_bias": torch.randn(E, H).to(device)}
    hidden, choices = torch.randn(TOKENS, H).to(device), torch.rand(TOKENS, E).to(device).topk(E)

    total, parts = 0, []
    for rank in range(ranks):
        own13, own2, *own = shard_experts(w13, w2, rank, ranks, activation=activation, **biases)
        options = dict(zip(biases, own, strict=True), activation=activation)
        total = total + fused_moe(hidden, own13, own2, *choices, **options)
        rows = torch.cat([*halves(dense(own13), activation), dense(own2).mT], dim=2)
        parts.append(rows[:, rows.any(dim=2).any(dim=0)])  # without the padding
        assert_as_kernels_read(own13, own2)
    whole = torch.cat([*halves(dense(w13), activation), dense(w2).mT], dim=2)
    assert torch.equal(torch.cat(parts, dim=1), whole)
    expected = fused_moe(hidden, w13, w2, *choices, activation=activation, **biases)
    # Each rank has its own scale for a row of fp8 or int8. Moved fp8 blocks would cost 3%.
    assert (total - expected).norm() < (
        0.04 if input_format(w2) in ("fp8", "int8") else 0.003
    ) * expected.norm()


@pytest.mark.parametrize(
    ("format", "size", "widths"),
    [(None, 96, [24] * 4), ("int8", 96, [32, 16, 32, 16]), ("fp8_block", 256, [128, 0, 128, 0])],
)
def test_shards_are_as_even_as_their_units_allow(format, size, widths):
    w13, w2 = weights(format, 2 * size, H), weights(format, H, size)
    assert [shard_experts(w13, w2, rank, 4)[1].shape[2] for rank in range(4)] == widths


def test_published_scales_keep_their_dtype():
    values, codes = torch.ones(E, 192, 192).to(torch.float8_e4m3fn), torch.full((E, 2, 2), 128)
    w = QuantizedTensor.from_checkpoint("fp8_block", values, codes.byte())
    w13, w2, _, _ = shard_experts(*join_experts(w, w, w)[:2], 1, 2)
    assert w13.scales.dtype == w2.scales.dtype == torch.uint8
    assert w2.dequantize()[0, 0].tolist() == [2] * 64 + [0] * 64


UP, DOWN = torch.ones(E, 4, 8), torch.ones(E, 8, 4)
INT4 = quantize(UP, "int4")


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((None, UP, DOWN), {}, ValueError, "gate must not be None for silu"),
        ((UP, UP, DOWN), {"activation": "relu2"}, ValueError, "gate must be None for relu2"),
        ((UP, UP, UP), {}, ValueError, r"gate must have shape \[E, I, H\] = \[2, 8, 4\]"),
        ((UP, INT4, DOWN), {}, ValueError, r"up must be float32 .* like gate, got int4"),
        ((INT4, quantize(UP, "int4", group_size=32), DOWN), {}, ValueError, "128.* got .*of 32"),
        (([UP[0], UP[1].half()], UP, DOWN), {}, ValueError, r"gate\[1\] must be float32"),
        (([], UP, DOWN), {}, ValueError, "at least one expert"),
        ((UP, UP, None), {}, TypeError, "down must be a tensor"),
        ((UP, UP, DOWN), {"up_bias": torch.ones(4)}, ValueError, "up_bias must have shape"),
    ],
)
def test_what_cannot_be_joined_is_named(args, options, error, message):
    with pytest.raises(error, match=message):
        join_experts(*args, **options)


def test_what_cannot_be_sharded_is_named():
    with pytest.raises(ValueError, match=r"w13 must have shape \[E, 2I, H\]"):
        shard_experts(UP, DOWN, 0, 2)
    with pytest.raises(ValueError, match="below ranks = 2, got 2"):
        shard_experts(UP, DOWN, 2, 2, activation="relu2")
    with pytest.raises(TypeError, match="must be ints"):
        shard_experts(UP, DOWN, 0, 2.0, activation="relu2")
