"""Under `batch_invariant()` a row has the same bits in any batch, on any kernel of its family."""

import collections
import threading

import pytest
import torch
from harness import FORMATS, choose, every_kernel, make_case, make_layer, quantized, quantized_layer
from harness.reference import assert_equal
from harness.versions import require_full_graphs

from gemm_dispatch import batch_invariant, explain, group_gemm, linear, masked_group_gemm
from gemm_dispatch.dispatch import buckets, plans

CPU = torch.device("cpu")
any_format = pytest.mark.parametrize("format", [None, *FORMATS])


def first_tokens(case, count):
    return case.but(hidden=case.hidden[:count], weights=case.weights[:count], ids=case.ids[:count])


def assert_families_agree(cases):
    """Each case is the first rows of the last."""
    known = collections.defaultdict(list)
    with batch_invariant():
        for case in reversed(cases):
            problem = case.problem()
            for kernel in every_kernel(problem):
                with kernel as candidate:
                    result, seen = case(), known[candidate.family]
                    seen.append(result)
                    assert_equal(result, seen[0][: len(result)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_batch_variance(device, dtype):
    """Rounding to bf16 can hide another order of summing, which fp32 shows."""
    case = make_case("linear", device, [1024 if device.type == "cuda" else 65], 2880, 2880, dtype)
    with batch_invariant():
        whole = case()
        for first, rows in ((0, 1), (5, 16), (1, 64)):
            assert_equal(linear(case.x[first : first + rows], case.w), whole[first : first + rows])
    case.check(whole)


@any_format
@pytest.mark.parametrize("sizes", [(264, 1056), (100, 200), (63, 65)], ids=str)
def test_every_gemm_kernel(device, sizes, format):
    case = make_case("linear", device, [300], *sizes, bias="row")
    case = quantized(case, format) if format else case
    assert_families_agree([case.but(x=case.x[:rows]) for rows in (1, 9, 40, 300)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_weights_stored_transposed(device, dtype):
    case = make_case("gemm", device, [300], 264, 1056, dtype, w="col")
    assert_families_agree([case.but(x=case.x[:rows]) for rows in (1, 9, 40, 300)])


@any_format
def test_a_row_is_the_same_whatever_the_other_experts_have(device, format):
    case = make_case("group_gemm", device, [200, 3, 70], 136, 512)
    case = quantized(case, format) if format else case
    with batch_invariant():
        whole = case()
        assert_equal(group_gemm(case.x[201:202], case.w, [0, 1, 0]), whole[201:202])
        assert_equal(group_gemm(case.x[190:240], case.w, [10, 3, 37]), whole[190:240])
        buffers = case.x[200:203].expand(3, -1, -1).contiguous()
        assert_equal(masked_group_gemm(buffers, case.w, [0, 3, 0])[1], whole[200:203])


@any_format
@pytest.mark.parametrize(
    "options", [{}, {"activation": "swiglu_oai", "w": "col", "bias": "row"}], ids=["silu", "oai"]
)
def test_every_layer_kernel(device, format, options):
    tokens = 700 if device.type == "cuda" else 70
    case = make_layer(device, choose(tokens, 4, 6, skew=1), 6, 544, 288, **options)
    case = quantized_layer(case, format) if format else case
    cases = [first_tokens(case, count) for count in (1, 5, 33, tokens)]
    assert_families_agree(cases)
    with batch_invariant():
        *parts, whole = (part() for part in cases)
    for part in parts:
        assert_equal(part, whole[: len(part)])
    case.check(whole)


def test_no_table_is_read(device, monkeypatch):
    case = make_case("linear", device, [4], 64, 64)
    monkeypatch.setattr(buckets, "entries_for", lambda problem: pytest.fail("a table was read"))
    with batch_invariant():
        case.check(case())
        assert "batch-invariant" in case.explain().detail


def test_it_ends_with_its_block_and_keeps_to_its_thread():
    case, kernels = make_case("linear", CPU, [4], 64, 64, torch.float32), []
    thread = threading.Thread(target=lambda: kernels.append(case.explain().kernel))
    with batch_invariant():
        with batch_invariant():
            pass
        assert case.explain().kernel == "torch/row_by_row"
        thread.start()
        thread.join()
    assert [*kernels, case.explain().kernel] == ["torch/direct"] * 2


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_plan_from_outside_is_not_reused_inside(monkeypatch, is_compiled):
    function = linear
    if is_compiled:
        require_full_graphs()
        function = torch.compile(linear, fullgraph=True, backend="aot_eager")
    case, resolved, resolve = make_case("linear", CPU, [40], 136, 256), [], plans.resolve

    def recording(problem, forced):
        resolved.append(problem.batch_invariant)
        return resolve(problem, forced)

    monkeypatch.setattr(plans, "resolve", recording)
    function(case.x[:2], case.w)
    with batch_invariant():
        inside = function(case.x[:2], case.w)
        assert resolved == [False, True]
        assert_equal(inside, case()[:2])


def test_a_backend_that_cannot_promise_it_is_refused(cuda):
    case = make_case("linear", cuda, [4], 64, 64)
    with batch_invariant(), pytest.raises(ValueError, match="no batch-invariant kernel"):
        case(backend="cublas")


def test_a_layout_that_would_change_the_family_is_refused(cuda):
    case = make_case("linear", cuda, [4], 64, 64, x="strided")
    with batch_invariant():
        if explain(linear, case.x.contiguous(), case.w).backend == "hgemm":
            pytest.skip("this card's family takes any layout")
        with pytest.raises(ValueError, match="Pass a contiguous copy"):
            case()
