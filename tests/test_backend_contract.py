"""What backends say about problems, on cards that need not be present."""

import dataclasses
import itertools
import math
from pathlib import Path

import pytest
import torch
from harness import make_case
from harness.cards import A100, H100, present
from harness.shipped import problem_for
from harness.small_calls import CASES as SANITIZER_CASES

from gemm_dispatch.backends import BACKENDS, cost
from gemm_dispatch.backends.hopper import model, tiles
from gemm_dispatch.dispatch.candidates import candidates_of, refusals
from gemm_dispatch.ops.checks import MAX_SIZE
from gemm_dispatch.problem import Counts, Operand, Problem

CPU = torch.device("cpu")
SIZES = [0, 1, 8, 1000, MAX_SIZE]


@pytest.fixture(autouse=True)
def no_card_to_ask(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def contiguous_problem(card, counts, groups, rows, n, k):
    def contiguous(*sizes):
        return Operand.of(sizes, (sizes[1] * sizes[2], sizes[2], 1), 0, 2)

    lead = 1 if counts else groups
    x, w, out = contiguous(lead, rows, k), contiguous(groups, n, k), contiguous(lead, rows, n)
    return Problem(card, torch.bfloat16, groups, rows, n, k, x, w, out, counts=counts)


def on_h100(case):
    """The problem that `case` would be with all of its tensors on an H100."""
    problem = case.problem()
    return dataclasses.replace(problem, device=H100, counts=problem.counts and Counts())


def kernels_for(problems):
    backends = [present(backend) for backend in BACKENDS.values() if not backend.is_opt_in]
    return {c.kernel for problem in problems for c in candidates_of(backends, problem)}


@pytest.mark.parametrize("card", [H100, A100], ids=["H100", "A100"])
@pytest.mark.parametrize("name", BACKENDS)
def test_every_problem_gets_reasons_or_finite_estimates(name, card):
    backend = present(BACKENDS[name])
    for counts, *sizes in itertools.product([None, Counts(), Counts(on_host=True)], *[SIZES] * 4):
        problem = contiguous_problem(card, counts, *sizes)
        if reasons := refusals(backend, problem):
            assert all(isinstance(reason, str) and reason for reason in reasons), problem
        else:
            estimates = [candidate.estimate_us for candidate in candidates_of([backend], problem)]
            assert estimates and all(0 <= us < math.inf for us in estimates), problem
            assert name == "torch" or min(estimates) > 0, problem  # a launch is never free


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layout", ["row_offset", "col_odd", "strided", "interleaved"])
@pytest.mark.parametrize("op", ["group_gemm", "batched_gemm"])
def test_the_fallback_takes_everything(op, layout, dtype):
    case = make_case(op, CPU, [3, 4], 7, 9, dtype, x=layout, w=layout, bias=layout)
    assert refusals(present(BACKENDS["hgemm"]), on_h100(case)) == []


@pytest.mark.parametrize(("multiprocessors", "is_offered"), [(2, False), (4, True)])
def test_no_cluster_is_larger_than_the_share_of_the_card(multiprocessors, is_offered):
    share = H100._replace(multiprocessors=multiprocessors)
    offered = kernels_for([contiguous_problem(share, None, 1, 8, 128, 16384)])
    assert "hopper/64x128_split2" in offered
    assert ("hopper/64x128_split4" in offered) == is_offered


@pytest.mark.parametrize(
    ("groups", "rows", "streams"), [(128, 512, True), (128, 4096, False), (2, 512, False)]
)
def test_weights_stream_only_past_few_rows_of_small_groups(groups, rows, streams):
    problem = contiguous_problem(H100, Counts(), groups, rows, 1536, 2048)
    assert cost.streams_weights(problem) == streams
    shared = dataclasses.replace(problem, w=problem.w._replace(group=0))
    assert not cost.streams_weights(shared)


def test_the_sanitizer_cases_reach_every_kernel():
    reached = kernels_for(on_h100(case()) for case in SANITIZER_CASES.values())
    sizes = itertools.product([1, 8, 256], [1, 64, 65536], [63, 256, 8192], [65, 256, 16384])
    problems = [contiguous_problem(H100, c, *s) for s in sizes for c in (None, Counts())]
    assert kernels_for(problems) - reached == set()


def test_every_line_of_the_tile_list_is_offered():
    text = Path(tiles.__file__).with_name("tiles.def").read_text()
    lines = [line for line in text.splitlines() if line.lstrip().startswith("TILE")]
    assert len(lines) > 30 and all(tiles.listed(line) for line in lines)
    for formats, use in itertools.product(
        tiles.FORMATS, {u for _, uses in tiles.LISTED for u in uses}
    ):
        # No two share a name.
        own = {
            v
            for v, uses in tiles.LISTED
            if use in uses and formats in tiles.MAINLOOPS[v.mainloop].formats
        }
        assert set(tiles.variants(formats, use).values()) == own


def test_a_new_tile_is_one_line():
    line = "TILE(kFp8, 48, 128, 256, 4, 16, 32, 3, 8, 2, kGemm | kGather, kDynamic | kSplit2)"
    assert {variant.name: uses for variant, uses in tiles.listed(line)} == {
        name: {"kGemm", "kGather"} for name in ("48x128", "48x128_dynamic", "48x128_split2")
    }


@pytest.mark.parametrize(
    ("mainloop", "formats"), [("kWgmma", ""), ("kNibble", " w:int4"), ("kBf12", " w:bf12")]
)
def test_a_new_tile_has_an_estimate(mainloop, formats):
    problem = problem_for(f"group_gemm bfloat16 E=8 N=1024 K=2048{formats}", 512, H100)
    for sizes in itertools.product(range(8, 257, 8), (32, 64, 128, 256), (1, 2, 4)):
        assert 0 < model.estimate_us(problem, tiles.Variant(mainloop, *sizes)) < math.inf
