"""`fused_moe` against float64, on every kernel."""

import itertools

import pytest
import torch
from harness import DTYPES, check_every_kernel, choose, every_kernel, make_layer
from harness.layer_reference import FORMULAS, local_experts
from harness.reference import assert_equal

from gemm_dispatch.activations import ACTIVATIONS
from gemm_dispatch.backends.layer import chunks
from gemm_dispatch.backends.layer.composed import fastest_steps
from gemm_dispatch.backends.steps.compiled import CompiledSteps

CPU = torch.device("cpu")
FP16, BF16 = torch.float16, torch.bfloat16
DECODE, PREFILL = choose(3, 4, 6), choose(70, 2, 6, skew=1.5)
BATCHES = [pytest.param(DECODE, id="decode"), pytest.param(PREFILL, id="prefill")]


@pytest.mark.parametrize("bias", [None, "row"])
@pytest.mark.parametrize("w", ["row", "col"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(device, activation, w, bias):
    # Both dtypes meet each layout and each batch, without a third factor of two in time.
    dtypes = (FP16, BF16) if bias else (BF16, FP16)
    for ids, dtype in zip((DECODE, PREFILL), dtypes, strict=True):
        case = make_layer(device, ids, 6, 200, 136, dtype, activation=activation, w=w, bias=bias)
        check_every_kernel(case.poison_unused())


@pytest.mark.parametrize("hidden, intermediate", [(72, 40), (63, 37)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_fp32_is_exact_to_fp32(device, activation, hidden, intermediate):
    sizes = 6, hidden, intermediate, torch.float32
    check_every_kernel(make_layer(device, DECODE, *sizes, activation=activation, bias="row"))


def test_fp64_keeps_its_precision():
    fp64 = torch.float64
    check_every_kernel(make_layer(CPU, DECODE, 6, 24, 16, fp64, weights_dtype=fp64))


@pytest.mark.parametrize(
    "tokens, top_k, experts, hidden, intermediate, skew",
    [
        (1, 1, 1, 8, 8, 0),
        (1, 8, 16, 1096, 328, 0),
        (2, 6, 8, 264, 776, 0),
        (5, 10, 12, 512, 256, 1),
        (8, 8, 9, 328, 72, 1),
        (4, 13, 16, 72, 64, 0),
        (40, 2, 32, 520, 264, 0),
        (150, 4, 16, 264, 200, 0),
        (300, 2, 4, 328, 392, 0),
        (560, 3, 24, 264, 136, 2.5),
        (1100, 2, 4, 520, 264, 0),
    ],
)
def test_sizes(device, tokens, top_k, experts, hidden, intermediate, skew):
    ids = choose(tokens, top_k, experts, skew=skew)
    case = make_layer(device, ids, experts, hidden, intermediate, FP16)
    check_every_kernel(case.poison_unused(), out=None)


def test_experts_of_every_size(device):
    sizes = [1, 0, 7, 8, 9, 31, 33, 64, 65, 127, 129, 192, 255, 257, 530]
    ids = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    shuffled = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))]
    case = make_layer(device, shuffled.view(-1, 2), len(sizes), 136, 200, bias="row")
    check_every_kernel(case.poison_unused())


@pytest.mark.parametrize("layout", ["row_slice", "col_slice", "row_offset", "col_odd", "strided"])
def test_layouts(device, layout):
    layouts = dict.fromkeys(("x", "w", "bias", "routing"), layout)
    check_every_kernel(make_layer(device, DECODE, 6, 72, 40, **layouts), out=layout)


@pytest.mark.parametrize("ids", BATCHES)
def test_aligned_slices_with_any_bias(device, ids):
    case = make_layer(device, ids, 6, 72, 40, x="row_slice", w="col_slice", bias="col_odd")
    check_every_kernel(case, out="row_slice")


@pytest.mark.parametrize("ids", BATCHES)
@pytest.mark.parametrize(
    "ids_dtype, layout, dtype", [(torch.int64, "col", FP16), (torch.int32, "strided", BF16)]
)
def test_routing_of_any_type_and_strides(device, ids, ids_dtype, layout, dtype):
    options = {"routing": layout, "weights_dtype": dtype}
    check_every_kernel(make_layer(device, ids.to(ids_dtype), 6, 72, 40, dtype, **options))


@pytest.mark.parametrize("tokens", [8, 50])
def test_a_token_may_repeat_an_expert(device, tokens):
    case = make_layer(device, [[2, 2, 0, 2, 2, 2, 2, 2]] * tokens, 3, 72, 40, bias="row")
    check_every_kernel(case.but(ids=case.ids[:1].expand(tokens, -1)).poison_unused())


@pytest.mark.parametrize("tokens", [4, 90])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_expert_map(device, dtype, tokens):
    case = make_layer(device, choose(tokens, 5, 10) - 1, 4, 72, 40, bias="row")
    spaced = torch.tensor([3, -1, 0, 4, -7, 1, 1, -1], dtype=dtype).repeat_interleave(2)
    check_every_kernel(case.but(expert_map=spaced.to(device)[::2]).poison_unused())


@pytest.mark.parametrize("repeats", [1, 30])
@pytest.mark.parametrize("mapped", [False, True])
def test_sentinel_ids(device, mapped, repeats):
    ids = [[0, -1], [-1, -1], [16, 16], [2**32, -(2**63)]] * repeats
    case = make_layer(device, ids, 16, 64, 64, bias="row")
    case.expert_map = torch.arange(16, device=device).flip(0) if mapped else None

    def expected(result):
        case.check(result)
        assert result.view(repeats, 4, -1).any(-1).tolist() == [[True] + [False] * 3] * repeats

    check_every_kernel(case.poison_unused(), expected=expected)


@pytest.mark.parametrize("tokens", [2, 80])
def test_no_valid_id_at_all(device, tokens):
    case = make_layer(device, choose(tokens, 2, 3), 3, 64, 64, bias="row")
    check_every_kernel(case.but(expert_map=case.ids.new_empty(0)).poison_unused())


@pytest.mark.parametrize("ids", BATCHES)
def test_a_nan_stays_in_its_token(device, ids):
    case = make_layer(device, ids, 6, 72, 40, activation="swiglu_oai")
    spoilt = case.but(hidden=case.hidden.clone())
    spoilt.hidden[1, 5] = torch.nan

    def expected(result):
        assert result[1].isnan().all()
        result[1] = case.reference.exact[1]
        case.check(result)

    check_every_kernel(spoilt, expected=expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_odd_sizes(device, dtype):
    ids = torch.arange(3).repeat_interleave(torch.tensor([1638, 1, 7]))[:, None]
    check_every_kernel(make_layer(device, ids, 3, 63, 129, dtype, bias="row").poison_unused())


@pytest.mark.parametrize("tokens", [4, 600])
def test_many_groups(device, tokens):
    ids = choose(tokens, 7, 4097)
    ids[0, 0] = 4096
    check_every_kernel(make_layer(device, ids, 4097, 16, 8))


@pytest.mark.parametrize("empty", ["tokens", "top_k", "experts", "hidden", "intermediate"])
def test_nothing_to_do(device, empty):
    sizes = {"tokens": 3, "top_k": 2, "experts": 4, "hidden": 64, "intermediate": 32, empty: 0}
    tokens, top_k, *weights = sizes.values()
    case = make_layer(device, torch.zeros(tokens, top_k, dtype=torch.int32), *weights)
    check_every_kernel(case, expected=lambda r: assert_equal(r, torch.zeros_like(case.hidden)))


def test_without_an_intermediate_the_second_bias_is_left(device):
    case = make_layer(device, DECODE, 6, 64, 0, bias="row")
    assert case.reference.exact.all()
    check_every_kernel(case)


@pytest.mark.parametrize("tokens, top_k", [(101, 3), (64, 4), (3, 130)])
def test_chunks(device, monkeypatch, tokens, top_k):
    monkeypatch.setattr(chunks, "CHUNK_PAIRS", 128)
    ids = torch.randint(-1, 6, (tokens, top_k), generator=torch.Generator().manual_seed(0))
    case = make_layer(device, ids, 6, 72, 40, x="row_slice", routing="col", bias="row")
    assert chunks.chunk_count(case.problem()) > 1
    check_every_kernel(case.poison_unused(), out="row_slice")


@pytest.mark.parametrize("tokens", [4, 300])
def test_run_to_run_drift(device, tokens):
    case = make_layer(device, choose(tokens, 8, 16, skew=1), 16, 264, 136)
    for kernel in every_kernel(case.problem()):
        with kernel:
            results = torch.stack([case() for _ in range(8)])
            assert_equal(results, results[:1].expand_as(results))
    results = torch.stack([case() for _ in range(100)])
    assert_equal(results, results[:1].expand_as(results))


@pytest.mark.parametrize("experts", [1, 512, 1024, 4097])
@pytest.mark.parametrize("pairs", [1, 641, chunks.ONE_LAUNCH_PAIRS, 2049, chunks.CHUNK_PAIRS])
def test_the_sort_is_stable(device, pairs, experts):
    generator = torch.Generator().manual_seed(pairs)
    top_k = 8 if pairs % 8 == 0 else 1
    ids = torch.randint(-1, experts + 1, (pairs // top_k, top_k), generator=generator)
    ids[: len(ids) // 3] = experts - 1  # whole segments of one expert fill every counter
    case = make_layer(device, ids, experts, 1, 1, torch.float16)
    steps = fastest_steps(case.problem())
    arguments = case.ids, case.weights, None, case.w13
    counts, row_tokens, pair_rows, row_weights, _ = steps.sort(*arguments)

    local = torch.tensor(local_experts(ids, None, experts))
    order = local.remainder(experts + 1).argsort(stable=True)
    assert_equal(counts.cpu(), local[local >= 0].bincount(minlength=experts).int())
    assert_equal(row_tokens.cpu(), (order // top_k).int())
    assert_equal(pair_rows.cpu(), order.argsort().where(local >= 0, -1).int())
    assert_equal(row_weights.cpu(), case.weights.cpu().flatten()[order])
    if isinstance(steps, CompiledSteps):
        counting = CompiledSteps(case.problem(), counts_valid=True)
        assert counting.sort(*arguments).valid.item() == (local >= 0).sum()


@pytest.mark.parametrize(
    "spelling, activation",
    [("swigluoai", "swiglu_oai"), ("relu2_no_mul", "relu2"), ("gelu_pytorch_tanh", "gelu_tanh")],
)
def test_vllm_spellings(spelling, activation):
    case = make_layer(CPU, DECODE, 6, 24, 16, torch.float32, activation=activation)
    case.check(case(activation=spelling))


def test_the_reference_notices_small_faults():
    case = make_layer(CPU, DECODE, 6, 200, 136, bias="row")
    case.w13_bias[:, -1] = 3  # a draw near 0 would be no fault to drop
    case.check(case())
    for name in ("hidden", "w2", "w13_bias", "w2_bias", "weights"):
        dropped = getattr(case, name).clone()
        dropped[..., -1] = 0
        with pytest.raises(AssertionError, match="elements are wrong"):
            case.check(case.but(**{name: dropped})())
    exact = make_layer(CPU, DECODE, 6, 24, 16, torch.float32)
    for right, wrong in itertools.permutations(FORMULAS.keys() - {"relu2"}, 2):
        with pytest.raises(AssertionError, match="elements are wrong"):
            exact.but(activation=right).check(exact(activation=wrong))
