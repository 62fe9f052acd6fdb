"""How the shipped tables and the heuristic choose, on cards that need not be present."""

import shutil

import pytest
import torch
from harness.cards import H100, H200, present
from harness.shipped import problem_for

from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.backends.contract import GemmFamily
from gemm_dispatch.dispatch import table
from gemm_dispatch.dispatch.candidates import automatic_candidates, candidate_named
from gemm_dispatch.dispatch.plans import forget_plans
from gemm_dispatch.dispatch.resolver import resolve
from gemm_dispatch.dispatch.table_file import Entry, Timing, read_table
from gemm_dispatch.dispatch.table_key import key_of
from gemm_dispatch.prenorm_problem import PRENORM_OP, PrenormProblem
from gemm_dispatch.problem import Problem
from gemm_dispatch.tune.store import Store

GEMM = "group_gemm bfloat16 E=128 N=1536 K=2048"
LAYER = "fused_moe bfloat16 E=128 top=8 H=2048 I=768"
FP8 = {GEMM: f"{GEMM} x:fp8_block w:fp8_block", LAYER: f"{LAYER} w13:fp8_block w2:fp8_block"}
UNTUNED = "group_gemm bfloat16 E=64 N=2816 K=2048", "fused_moe bfloat16 E=64 top=6 H=2048 I=1408"


@pytest.fixture(autouse=True)
def every_backend(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name, backend in BACKENDS.items():
        monkeypatch.setitem(BACKENDS, name, backend if backend.is_opt_in else present(backend))


@pytest.fixture
def estimated(monkeypatch):
    """The problems for which a GEMM family has made estimates."""
    problems, estimates = [], GemmFamily.estimates

    def recording(family, problem, **options):
        problems.append(problem)
        return estimates(family, problem, **options)

    monkeypatch.setattr(GemmFamily, "estimates", recording)
    return problems


@pytest.mark.parametrize("card", [H100, H200], ids=["H100", "H200"])
def test_each_shipped_entry_gets_its_first_kernel_without_an_estimate(card, estimated):
    entries, resolved = read_table(table.table_paths(card)["shipped table"]), 0
    for key, buckets in entries.items():
        for rows, entry in buckets.items():
            (kernel, revision, _), problem = entry["kernels"][0], problem_for(key, int(rows), card)
            if problem is None:
                kind = PrenormProblem if key.startswith(PRENORM_OP) else Problem
                assert candidate_named(kernel, kind).family.revision([None]) == revision
                continue
            choice = resolve(problem)
            assert (choice.candidate.kernel, choice.match.exact) == (kernel, True), (key, rows)
            resolved += 1
    assert resolved > 1000 and estimated == []


@pytest.mark.parametrize("key", [GEMM, LAYER])
def test_a_stale_entry_gives_way_whole(key, monkeypatch, tmp_path):
    paths, hopper = table.table_paths(H100), candidate_named("hopper/32x64", Problem).family
    plain, fp8 = (problem_for(each, 4096, H100) for each in (key, FP8[key]))
    shutil.copy(paths["shipped table"], paths["user table"])
    assert resolve(plain).match.source == resolve(fp8).match.source == "user table"

    monkeypatch.setattr(hopper, "revisions", {"fp8_block": 2}, raising=False)
    forget_plans()
    assert resolve(plain).match.source == "user table"
    assert resolve(fp8) == (automatic_candidates(fp8)[0], None)

    retuned = paths["shipped table"].read_text().replace('",1,', '",2,')
    (tmp_path / paths["shipped table"].name).write_text(retuned)
    monkeypatch.setattr(table, "SHIPPED_FOLDER", tmp_path)
    forget_plans()
    assert (resolve(plain).match.source, resolve(fp8).match.source) == (
        "user table",
        "shipped table",
    )


def test_a_revision_is_its_familys_alone(monkeypatch):
    def tuned_to(kind, rows):
        problem = problem_for(UNTUNED[1], rows, H100)
        winner = next(each for each in automatic_candidates(problem) if each.family.kind == kind)
        timing = Timing(winner.kernel, winner.revision(problem), 1)
        Store(H100).add(key_of(problem), rows, Entry((timing,), winner.kernel, 1))
        return problem

    small, large = tuned_to("direct", 6), tuned_to("sorted", 49152)
    direct, in_order = resolve(small), resolve(large)
    assert direct.match.exact
    assert (direct.candidate.family.kind, in_order.candidate.family.kind) == ("direct", "sorted")
    monkeypatch.setattr(direct.candidate.family, "revisions", {None: 2}, raising=False)
    forget_plans()
    assert resolve(small).match is None
    assert resolve(large).match.exact and resolve(large).candidate == in_order.candidate


@pytest.mark.parametrize("key", [GEMM, LAYER, *UNTUNED])
def test_a_new_size_in_a_known_bucket_needs_no_estimate(key, estimated):
    resolve(problem_for(key, 4200, H100))
    estimated.clear()
    for rows in range(4224, 5700, 96):
        resolve(problem_for(key, rows, H100))
    assert estimated == []


def test_a_decode_step_is_estimated_at_its_own_size():
    """On an H100, three tokens take 17% longer on the kernel that suits four."""
    key = "fused_moe bfloat16 E=16 top=2 H=4096 I=6400 w13:int4_zp w2:int4_zp"
    three, four = (resolve(problem_for(key, rows, H100)).candidate.kernel for rows in (6, 8))
    assert three == "gemv/direct_once+once" and four.startswith("hopper/sorted_")


@pytest.mark.parametrize("key", UNTUNED)
def test_a_choice_does_not_depend_on_the_sizes_that_came_before(key):
    problems = [problem_for(key, rows, H100) for rows in range(6, 3000, 42)]
    rising = [resolve(problem).candidate for problem in problems]
    forget_plans()
    assert [resolve(problem).candidate for problem in reversed(problems)] == rising[::-1]
    assert len(set(rising)) > 2
    for chosen, problem in zip(rising, problems, strict=True):
        assert not chosen.family.refusals(problem) and chosen.family.offers(problem, chosen.name)


@pytest.mark.parametrize("key", [GEMM, LAYER, *FP8.values(), *UNTUNED])
def test_fewer_rows_never_add_a_refusal(key):
    problems = [problem_for(key, rows, H100) for rows in (8, 16, 64, 72, 4096, 2**18)]
    for backend in BACKENDS.values():
        for family in backend.families_for(problems[0]):
            refused = [bool(family.refusals(problem)) for problem in problems]
            assert refused == sorted(refused), (backend, family)
