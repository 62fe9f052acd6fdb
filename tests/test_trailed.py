"""The layer whose combine trails its second GEMM gives the bits of the one whose combine waits."""

import pytest
import torch
from harness import FORMATS, capture, choose, make_layer, poison, quantized_layer
from harness.cards import H100, H200
from harness.kernels import candidates_to_try, preferring, selection
from harness.memory import poisoned_allocations
from harness.shipped import problem_for

from gemm_dispatch import quantize_activations
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.backends.contract import Candidate

HOPPER = BACKENDS["hopper"]
SORTED, TRAILED = (
    next(family for family in HOPPER.families if family.kind == kind)
    for kind in ("sorted", "trailed")
)


def trailed_kernels(case):
    found = [c for c in candidates_to_try(HOPPER, case.problem()) if c.family is TRAILED]
    if HOPPER.missing(case.problem().device) or not selection.match("hopper/trailed"):
        pytest.skip("needs the hopper backend")
    assert found
    return found


def sorted_twin(case, trailed):
    twin = Candidate(HOPPER, SORTED, trailed.name.replace("trailed", "sorted"))
    with preferring(twin):
        return case()


def check_same_bits(case):
    for candidate in trailed_kernels(case):
        expected = sorted_twin(case, candidate)
        with preferring(candidate), poisoned_allocations():
            for _ in range(3):
                assert torch.equal(case(), expected), candidate.name


@pytest.mark.parametrize("format", [None, *FORMATS])
@pytest.mark.parametrize("skew", [0, 2])
def test_many_panels_in_every_format(cuda, format, skew):
    case = make_layer(cuda, choose(1500, 8, 66, skew=skew) - 2, 64, 2880, 128, bias="row")
    check_same_bits(quantized_layer(case, format) if format else case)


@pytest.mark.parametrize(("tokens", "top_k"), [(1, 1), (17, 9), (333, 16), (9000, 16)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_any_tokens_and_choices(cuda, tokens, top_k, dtype):
    check_same_bits(make_layer(cuda, choose(tokens, top_k, 20), 20, 832, 64, dtype))


@pytest.mark.parametrize("option", ["stored [K, N]", "mapped", "weights on input", "fp8 tokens"])
def test_options(cuda, option):
    layout = "col" if option == "stored [K, N]" else "row"
    case = make_layer(cuda, choose(500, 4, 16), 16, 1088, 128, w=layout, bias="row")
    if option == "mapped":
        case.expert_map = torch.arange(-8, 8, device=cuda).clamp(min=-1)
    if option == "fp8 tokens":
        case = quantized_layer(case, "fp8_block")
        case.hidden = quantize_activations(case.hidden, "fp8_block")
    check_same_bits(case.but(weights_on_input=option == "weights on input"))


def test_no_valid_choice(cuda):
    check_same_bits(make_layer(cuda, torch.full((40, 4), -1), 4, 1024, 64).poison_unused())


def test_in_place_and_from_a_graph(cuda):
    case = make_layer(cuda, choose(700, 8, 32), 32, 2048, 64)
    for candidate in trailed_kernels(case):
        expected, own = sorted_twin(case, candidate), case.but(hidden=case.hidden.clone())
        with preferring(candidate):
            graph, _ = capture(lambda own=own: own(out=own.hidden.copy_(case.hidden)))
            for _ in range(3):
                poison(own.hidden)
                graph.replay()
                assert torch.equal(own.hidden, expected)


def test_it_ends_with_few_multiprocessors_or_a_rival(cuda, green_context):
    case = make_layer(cuda, choose(2000, 8, 32), 32, 2048, 64)
    for candidate in trailed_kernels(case):
        expected, streams = sorted_twin(case, candidate), [torch.cuda.Stream() for _ in range(3)]
        with preferring(candidate):
            torch.cuda.synchronize()
            results = []
            for stream in streams * 3:
                with torch.cuda.stream(stream):
                    results.append(case())
            torch.cuda.synchronize()
            green_context.set_context()
            try:
                results.append(case())
                torch.cuda.synchronize()
            finally:
                green_context.pop_context()
        assert all(torch.equal(result, expected) for result in results)


@pytest.mark.parametrize("key", ["top=17 H=2880 I=256", "top=8 H=2848 I=256"])
def test_it_refuses_too_many_choices_and_rows_of_half_a_line(key):
    problem = problem_for(f"fused_moe bfloat16 E=64 {key}", 4096, H100)
    assert TRAILED.refusals(problem) and not SORTED.refusals(problem)


FP8, INT4 = "w13:fp8_block w2:fp8_block", "w13:int4 w2:int4"


@pytest.mark.parametrize("card", [H100, H200], ids=lambda card: card.name)
@pytest.mark.parametrize(
    ("key", "rows", "wins"),
    [
        (f"E=128 top=8 H=4096 I=192 {INT4}", 16384, True),
        (f"E=160 top=8 H=5120 I=384 {FP8}", 24576, False),
        ("E=128 top=8 H=4096 I=192", 32768, False),
        ("E=128 top=8 H=2048 I=768", 16384, False),
        ("E=256 top=8 H=7168 I=256", 64, False),
        ("E=256 top=8 H=7168 I=256", 65536, False),
        ("E=8 top=2 H=4096 I=14336", 128, False),
    ],
)
def test_it_is_expected_to_win_only_while_l2_holds_a_panel_worth_keeping(card, key, rows, wins):
    problem = problem_for(f"fused_moe bfloat16 {key}", rows, card)
    trailed_us, sorted_us = (min(each.estimates(problem).values()) for each in (TRAILED, SORTED))
    assert (trailed_us < sorted_us) == wins
