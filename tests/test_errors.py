"""A bad argument gets an error that names it, before anything is written."""

import re

import pytest
import torch
from harness import make_case, poison
from torch import ones

import gemm_dispatch
from gemm_dispatch import batched_gemm, gemm, group_gemm, linear

INT32 = torch.int32


def good_arguments(op):
    return {
        group_gemm: {
            "x": ones(6, 8),
            "weights": ones(2, 4, 8),
            "expert_counts": torch.tensor([2, 4]),
            "bias": ones(2, 4),
            "out": ones(6, 4),
        },
        batched_gemm: {"a": ones(2, 6, 8), "b": ones(2, 8, 4), "out": ones(2, 6, 4)},
        gemm: {"a": ones(6, 8), "b": ones(8, 4), "out": ones(6, 4)},
        linear: {"x": ones(3, 2, 8), "weight": ones(4, 8)},
    }[op]


def with_offsets(offsets):
    return {"expert_counts": None, "offsets": offsets}


# In a message, `*` stands for any text.
WRONG_VALUES = [
    (group_gemm, {"x": ones(1, 6, 8)}, "x must have shape [T, K], got [1, 6, 8]"),
    (group_gemm, {"weights": ones(4, 8)}, "weights must have shape [E, N, K], got [4, 8]"),
    (group_gemm, {"weights": ones(2, 4, 9)}, "weights * = [2, 4, 8], got [2, 4, 9]"),
    (group_gemm, {"weights": ones(2, 4, 8, device="meta")}, "weights * device cpu, got meta"),
    (group_gemm, {"bias": ones(4)}, "bias must have shape [E, N] = [2, 4], got [4]"),
    (group_gemm, {"out": ones(5, 4)}, "out must have shape [T, N] = [6, 4], got [5, 4]"),
    (group_gemm, {"out": ones(1, 4).expand(6, 4)}, "out must not overlap itself"),
    (group_gemm, {"output_dim": 8}, "output_dim must equal weights' N = 4, got 8"),
    (group_gemm, {"expert_counts": None}, "one of expert_counts and offsets, got neither"),
    (group_gemm, {"offsets": [2, 6]}, "one of expert_counts and offsets, got both"),
    (group_gemm, {"expert_counts": [1, 2, 3]}, "expert_counts * = [2], got [3]"),
    (group_gemm, {"expert_counts": [3, -1]}, "expert_counts * negative, got -1 for expert 1"),
    (group_gemm, {"expert_counts": [3, 4]}, "expert_counts * at most x's 6 rows, got 7"),
    (group_gemm, {"expert_counts": [2**62, 2**62]}, f"expert_counts * 6 rows, got {2**63}"),
    (group_gemm, {"expert_counts": [2**64, 0]}, "expert_counts must hold 64-bit ints"),
    (group_gemm, {"expert_counts": torch.tensor([7, 0])}, "expert_counts * 6 rows, got 7"),
    (group_gemm, {"expert_counts": ones(2, dtype=INT32, device="meta")}, "counts * got meta"),
    (group_gemm, with_offsets([4, 3]), "offsets * never decrease, got 3 for expert 1"),
    (group_gemm, with_offsets([-1, 3]), "offsets must start at 0 * got -1 for expert 0"),
    (group_gemm, with_offsets([4, 7]), "offsets * at most x's 6 rows, got 7"),
    (group_gemm, with_offsets([0, 2, 6]), "offsets must have shape [E] = [2], got [3]"),
    (group_gemm, {"x": ones(1, 8).expand(2**31, 8), "out": None}, "x * sizes of at most"),
    (group_gemm, {"backend": "fastest"}, "unknown backend 'fastest'; expected one of *torch"),
    (batched_gemm, {"a": ones(6, 8)}, "a must have shape [B, M, K], got [6, 8]"),
    (batched_gemm, {"b": ones(3, 8, 4)}, "b * [B, K, N] = [2, 8, 4], got [3, 8, 4]"),
    (batched_gemm, {"bias": ones(4)}, "bias must have shape [B, N] = [2, 4], got [4]"),
    (gemm, {"b": ones(7, 4)}, "b must have shape [K, N] = [8, 4], got [7, 4]"),
    (gemm, {"out": ones(4, 6)}, "out must have shape [M, N] = [6, 4], got [4, 6]"),
    (gemm, {"out": ones(6, 4, device="meta")}, "out must be on a's device cpu, got meta"),
    (linear, {"x": ones(())}, "x must have shape [..., K], got []"),
    (linear, {"weight": ones(8, 4)}, "weight must have shape [N, K] = [8, 8], got [8, 4]"),
    (linear, {"weight": ones(1, 4, 8)}, "weight must have shape [N, K], got [1, 4, 8]"),
    (linear, {"bias": ones(5)}, "bias must have shape [N] = [4], got [5]"),
]
WRONG_TYPES = [
    (group_gemm, {"x": None}, "x must be a tensor, got NoneType"),
    (group_gemm, {"weights": [ones(4, 8)] * 2}, "weights must be a tensor, got list"),
    (group_gemm, {"x": ones(6, 8).to_sparse()}, "x must be a dense tensor"),
    (group_gemm, {"x": ones(6, 8, dtype=INT32)}, "x must have one of * got torch.int32"),
    (group_gemm, {"weights": ones(2, 4, 8).half()}, "weights * torch.float32, got torch.float16"),
    (group_gemm, {"bias": ones(2, 4).double()}, "bias * torch.float32, got torch.float64"),
    (group_gemm, {"bias": 1.0}, "bias must be a tensor, got float"),
    (group_gemm, {"out": ones(6, 4).half()}, "out * torch.float32, got torch.float16"),
    (group_gemm, {"expert_counts": ones(2)}, "expert_counts * int32 or int64, got torch.float32"),
    (group_gemm, {"expert_counts": [2.0, 4.0]}, "expert_counts must hold ints, got 2.0"),
    (group_gemm, {"expert_counts": 6}, "expert_counts must be a tensor or a list of ints, got int"),
    (group_gemm, {"expert_counts": ones(2, dtype=INT32).to_sparse()}, "counts must be a dense"),
    (group_gemm, {"output_dim": [4]}, "output_dim must be an int, got list"),
    (group_gemm, {"backend": ["torch"]}, "backend must be a name, got list"),
    (batched_gemm, {"b": ones(2, 8, 4).half()}, "b must have a's dtype * got torch.float16"),
    (gemm, {"a": [[1.0]]}, "a must be a tensor, got list"),
    (gemm, {"backend": ["torch"]}, "backend must be a name, got list"),
    (linear, {"weight": ones(4, 8).half()}, "weight must have x's dtype * got torch.float16"),
    (linear, {"weight": None}, "weight must be a tensor, got NoneType"),
]


@pytest.mark.parametrize("needs_grad", [False, True], ids=["direct", "registered"])
@pytest.mark.parametrize(
    ("error", "op", "wrong", "message"),
    [
        pytest.param(error, *row, id=f"{row[0].__name__}: {row[2]}")
        for error, rows in [(ValueError, WRONG_VALUES), (TypeError, WRONG_TYPES)]
        for row in rows
    ],
)
def test_bad_argument(error, op, wrong, message, needs_grad):
    good = good_arguments(op)
    op(**good)  # a cached plan must not let the bad call through
    out = poison(good.get("out", ones(1)))
    for name in good.keys() & {"weights", "b", "weight"}:
        good[name].requires_grad_(needs_grad)
    with pytest.raises(error, match=".*".join(map(re.escape, message.split("*")))):
        op(**good | wrong)
    assert out.isnan().all()


@pytest.mark.parametrize("needs_grad", [False, True], ids=["direct", "registered"])
@pytest.mark.parametrize("name", ["x", "weights", "bias", "expert_counts", "offsets"])
def test_out_must_not_overlap_an_input_of_group_gemm(device, name, needs_grad):
    memory = torch.zeros(80, device=device)
    out = memory[:16].view(4, 4)
    apart = {
        "x": memory.new_zeros(4, 4),
        "weights": memory.new_zeros(4, 4, 4, requires_grad=needs_grad),
        "bias": memory.new_zeros(4, 4),
        "offsets" if name == "offsets" else "expert_counts": memory.new_zeros(4, dtype=INT32),
    }
    group_gemm(**apart, out=torch.empty_like(out))
    shared = memory[12:].view(apart[name].dtype)[: apart[name].numel()].view_as(apart[name])
    named = "counts" if needs_grad and name in ("expert_counts", "offsets") else name
    with pytest.raises(ValueError, match=f"out must not overlap .* with {named}"):
        group_gemm(**apart | {name: shared}, out=out)


@pytest.mark.parametrize("name", ["a", "b", "bias"])
def test_out_must_not_overlap_an_input_of_gemm(name):
    arguments = {"a": ones(4, 4), "b": ones(4, 4), "bias": ones(4)}
    out = ones(4, 4)
    with pytest.raises(ValueError, match=f"out must not overlap .* with {name}"):
        gemm(**arguments | {name: out[3] if name == "bias" else out.T}, out=out)


@pytest.mark.parametrize("dim", [0, 1])
def test_out_may_lie_beside_an_input_in_one_buffer(device, dim):
    case = make_case("group_gemm", device, [3, 5], 16, 16)
    x, out = torch.cat([case.x, case.x], dim).chunk(2, dim)
    case.check(case.but(x=x)(out=out))


@pytest.mark.parametrize("name", ["w", "bias"])
def test_operands_left_on_the_cpu(cuda, name):
    case = make_case("group_gemm", cuda, [3, 5], 16, 16, bias="row")
    with pytest.raises(ValueError, match=f"{name}.* must be on x's device cuda:0, got cpu"):
        case.but(**{name: getattr(case, name).cpu()})()


@pytest.mark.parametrize(
    ("argument", "claimed", "message"),
    [
        ("expert_counts", [-5, 4], "not be negative, got -5"),
        ("expert_counts", [4, 2**31 - 1], "at most x's 8 rows"),
        ("offsets", [5, 3], "never decrease"),
    ],
)
def test_device_counts_are_checked_on_request(cuda, monkeypatch, argument, claimed, message):
    honest = make_case("group_gemm", cuda, [3, 5], 16, 16)
    lying = honest.but(routing={argument: torch.tensor(claimed, dtype=INT32, device=cuda)})
    lying()
    monkeypatch.setenv("GEMM_DISPATCH_CHECK", "1")
    honest.check(honest())
    with pytest.raises(ValueError, match=message):
        lying()


def test_a_wrong_type_is_refused_though_an_equal_value_was_taken():
    x, w, ids = torch.ones(2, 8), torch.ones(1, 8, 8), torch.zeros(2, 1, dtype=torch.int32)
    for call, right, wrong in (
        (lambda k: gemm_dispatch.route(x, k), 1, 1.0),
        (lambda k: gemm_dispatch.route(x, k), 1, True),
        (lambda n: gemm_dispatch.group_gemm(x, w, [2], n), 8, 8.0),
        (lambda n: gemm_dispatch.masked_group_gemm(x[None], w, [2], expected_rows=n), 2, 2.0),
        (
            lambda on: gemm_dispatch.fused_moe(
                x, w, w[..., :4], x[:, :1], ids, weights_on_input=on
            ),
            True,
            1,
        ),
    ):
        call(right)
        with pytest.raises(TypeError, match=f"got {type(wrong).__name__}"):
            call(wrong)


def test_an_invariant_refusal_describes_the_call_itself():
    with gemm_dispatch.batch_invariant(), pytest.raises(ValueError, match=r"take \w*gemm .*=6 "):
        gemm_dispatch.gemm(torch.ones(6, 8), torch.ones(8, 8), backend="cublas")
