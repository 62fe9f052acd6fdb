"""`fused_moe` as an op: tracing, autograd, steering and bad arguments."""

import dataclasses
import itertools
import math

import pytest
import torch
from harness import choose, make_layer, poison
from harness.cards import A100, H100, present
from harness.compiling import compiled, fresh_compiler  # noqa: F401
from harness.kernels import every_candidate
from torch import ones

from gemm_dispatch import fused_moe
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.dispatch.candidates import candidates_of, refusals
from gemm_dispatch.ops import layer

CPU = torch.device("cpu")


def standalone(device=CPU, tokens=5, top_k=3, experts=7, hidden=24, intermediate=16):
    ids = choose(tokens, top_k, experts + 4)
    case = make_layer(device, ids, experts, hidden, intermediate, bias="row")
    return case.but(expert_map=torch.arange(experts + 2, device=device).flip(0)).map(torch.clone)


@pytest.mark.parametrize("writes", [False, True], ids=["returns", "out"])
def test_one_compilation_serves_every_size(device, writes):
    function, counter = compiled(fused_moe)
    for sizes in [(5, 3, 7, 24, 16), (70, 2, 4, 72, 40), (9, 4, 6, 19, 33)]:
        case = standalone(device, *sizes)
        out = poison(torch.empty_like(case.hidden)) if writes else None
        result = function(*case.args, **case.kwargs, out=out)
        assert result is out or not writes
        case.check(result)
    assert counter.frame_count == 1


def test_meta_tensors_give_a_meta_result():
    case = standalone().map(lambda tensor: tensor.to("meta"))
    result = case()
    assert (result.is_meta, result.shape, result.dtype) == (True, (5, 24), torch.bfloat16)
    assert case(out=result) is result


@pytest.mark.parametrize("writes", [False, True], ids=["returns", "out"])
@pytest.mark.parametrize("trained", ["hidden", "w13", "w2", "weights", "w13_bias", "w2_bias"])
def test_forward_works_and_backward_raises(device, trained, writes):
    case = standalone(device)
    case = case.but(**{trained: torch.nn.Parameter(getattr(case, trained))})
    result = case(out=torch.empty_like(case.hidden) if writes else None)
    case.check(result)
    with pytest.raises(RuntimeError, match="inference only"):
        result.sum().backward()


def test_autocast_and_default_dtypes_change_nothing():
    case = make_layer(CPU, choose(5, 3, 7), 7, 24, 16, torch.float32)
    with torch.autocast("cpu"), torch.inference_mode():
        result = case()
    case.check(result)


def test_layout_missing_from_a_cache_key(device):
    for name in ("x", "w", "bias", "routing"):
        for layout in ("row", "col", "row_offset"):
            case = make_layer(device, choose(5, 3, 7), 7, 24, 16, **{name: layout})
            case.check(case())


def test_explain_names_the_kernel_and_the_refusals(device):
    explanation = standalone(device).explain(backend="torch")
    assert explanation.kernel.startswith("torch/composed_") and explanation.source == "forced"
    assert "fused_moe bfloat16 silu E=7 T=5 top 3 H=24 I=16" in repr(explanation)
    assert explanation.backends["cublas"].startswith("refuses")


def test_a_forced_backend_never_falls_back(device):
    with pytest.raises(ValueError, match="backend 'cublas' cannot take fused_moe"):
        standalone(device)(backend="cublas")


def test_a_refusal_says_which_gemm():
    case = make_layer(CPU, choose(5, 3, 7), 7, 24, 16)
    strided = make_layer(CPU, choose(5, 3, 7), 7, 24, 16, w="strided")
    assert refusals(present(BACKENDS["cutlass"]), case.but(w2=strided.w2).problem()) == [
        "in w2's GEMM, weights needs a unit stride in one of its last two dimensions"
    ]


@pytest.mark.parametrize("card", [H100, A100], ids=["H100", "A100"])
@pytest.mark.parametrize("name", BACKENDS)
def test_every_problem_gets_reasons_or_finite_estimates(name, card):
    backend, base = present(BACKENDS[name]), standalone().problem()
    fields = "tokens", "top_k", "experts", "hidden", "intermediate"
    for sizes in itertools.product([1, 300_000], [1, 8], [1, 4097], [8, 7168], [8, 2880]):
        problem = dataclasses.replace(base, device=card, **dict(zip(fields, sizes, strict=True)))
        if not refusals(backend, problem):
            estimates = [c.estimate_us for c in every_candidate(backend, problem)]
            assert estimates and all(0 < us < math.inf for us in estimates), problem
        else:
            assert name != "hgemm", problem


@pytest.mark.parametrize("name", ["gemv", "hopper"])
@pytest.mark.parametrize("size", ["hidden", "intermediate"])
def test_a_decode_step_with_too_many_tiles_is_sorted_first(name, size):
    def goes_direct(length):
        sizes = {"tokens": 64, "top_k": 1, "experts": 2, "hidden": 8, "intermediate": 8}
        problem = dataclasses.replace(standalone().problem(), device=H100, **sizes | {size: length})
        kinds = {c.family.kind for c in candidates_of([present(BACKENDS[name])], problem)}
        assert "composed" in kinds
        return "direct" in kinds

    assert goes_direct(2**20) and not goes_direct(2**28)


def ints(*shape, **options):
    return torch.zeros(shape, dtype=torch.int32, **options)


def good_arguments(tokens=3):
    return {
        "hidden": ones(tokens, 8),
        "w13": ones(4, 10, 8),
        "w2": ones(4, 8, 5),
        "topk_weights": ones(tokens, 2),
        "topk_ids": ints(tokens, 2),
        "out": poison(ones(tokens, 8)),
    }


WRONG_VALUES = [
    ({"hidden": ones(1, 3, 8)}, "hidden must have shape [T, H], got [1, 3, 8]"),
    ({"w13": ones(4, 8, 10)}, "w13 must have shape [E, 2I, H] = [4, 10, 8], got [4, 8, 10]"),
    ({"activation": "relu2"}, "w13 must have shape [E, I, H] = [4, 5, 8], got [4, 10, 8]"),
    ({"w2": ones(8, 5)}, "w2 must have shape [E, H, I], got [8, 5]"),
    ({"w2": ones(4, 9, 5)}, "w2 must have shape [E, H, I] = [4, 8, 5], got [4, 9, 5]"),
    ({"w2": ones(4, 8, 5, device="meta")}, "w2 must be on hidden's device cpu, got meta"),
    ({"topk_ids": ints(2, 2)}, "topk_ids must have shape [T, k] = [3, 2], got [2, 2]"),
    ({"topk_ids": ints(3, 2, device="meta")}, "topk_ids must be on hidden's device cpu, got meta"),
    ({"topk_weights": ones(3)}, "topk_weights must have shape [T, k] = [3, 2], got [3]"),
    ({"w13_bias": ones(4, 5)}, "w13_bias must have shape [E, 2I] = [4, 10], got [4, 5]"),
    ({"w2_bias": ones(8)}, "w2_bias must have shape [E, H] = [4, 8], got [8]"),
    ({"expert_map": ints(2, 2)}, "expert_map must have shape [global experts], got [2, 2]"),
    ({"out": ones(8, 3)}, "out must have shape [T, H] = [3, 8], got [8, 3]"),
    ({"out": ones(8).expand(3, 8)}, "out must not overlap itself"),
    (
        {"activation": "tanh"},
        "one of silu, gelu, gelu_tanh, relu2, swiglu_oai, or an Activation, got 'tanh'",
    ),
    ({"backend": "fast"}, "unknown backend 'fast'"),
]
WRONG_TYPES = [
    ({"hidden": None}, "hidden must be a tensor, got NoneType"),
    ({"topk_ids": [[0, 1]] * 3}, "topk_ids must be a tensor, got list"),
    ({"expert_map": [0, 1]}, "expert_map must be a tensor, got list"),
    ({"w13": ones(4, 10, 8).half()}, "w13 must have hidden's dtype torch.float32"),
    ({"topk_ids": ones(3, 2)}, "topk_ids must have dtype int32 or int64, got torch.float32"),
    ({"topk_weights": ones(3, 2).half()}, "topk_weights must have dtype float32, got"),
    ({"expert_map": ones(4)}, "expert_map must have dtype int32 or int64, got torch.float32"),
    ({"activation": torch.nn.SiLU()}, "activation must be a name or an Activation, got SiLU"),
    ({"activation": ["silu"]}, "activation must be a name or an Activation, got list"),
    ({"backend": 1}, "backend must be a name, got int"),
]


@pytest.mark.parametrize("with_autograd", [False, True])
@pytest.mark.parametrize(
    "error, changes, message",
    [(ValueError, *row) for row in WRONG_VALUES] + [(TypeError, *row) for row in WRONG_TYPES],
)
def test_a_bad_argument_is_named_and_nothing_is_written(error, changes, message, with_autograd):
    arguments = good_arguments()
    for tokens in (2, 3):  # neither a known layer nor a cached plan must let it through
        fused_moe(**good_arguments(tokens))
    arguments["w2_bias"] = ones(4, 8, requires_grad=True) if with_autograd else None
    with pytest.raises(error) as raised:
        fused_moe(**arguments | changes)
    assert message in str(raised.value)
    assert arguments["out"].isnan().all()


def test_an_out_that_overlaps_itself_only_with_more_tokens():
    buffer = torch.zeros(64)
    fused_moe(**good_arguments(2) | {"out": buffer.as_strided((2, 8), (1, 2))})
    with pytest.raises(ValueError, match="out must not overlap itself"):
        fused_moe(**good_arguments(3) | {"out": buffer.as_strided((3, 8), (1, 2))})


def test_a_known_layer_is_right_at_new_sizes_without_being_checked_again(device, monkeypatch):
    whole, checked, check = standalone(device, tokens=70), [], layer.layer_problem
    monkeypatch.setattr(layer, "layer_problem", lambda *call: checked.append(1) or check(*call))
    for n in (7, 70, 2, 33, 1, 8):  # 7 is also the number of experts
        case = whole.but(hidden=whole.hidden[:n], weights=whole.weights[:n], ids=whole.ids[:n])
        case.check(case())
    assert len(checked) == 2  # one token has strides of its own


@pytest.mark.parametrize("name", ["hidden", "w13", "w2"])
def test_out_may_not_overlap_an_input(name):
    arguments = good_arguments()
    arguments["hidden"] = ones(4, 8)[1:]  # `hidden` itself would do, but not one row further up
    arguments["out"] = arguments[name].as_strided((3, 8), (8, 1), 0)
    with pytest.raises(ValueError, match=f"shares memory with {name}$"):
        fused_moe(**arguments)
