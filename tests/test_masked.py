"""`masked_group_gemm` on every kernel, against float64."""

import pytest
import torch
from harness import DTYPES, FORMATS, capture, check_every_kernel, every_kernel, make_masked, poison
from harness.versions import require_full_graphs

from gemm_dispatch import explain, masked_group_gemm
from gemm_dispatch.ops.masked import masked_group_gemm_problem

CPU = torch.device("cpu")


@pytest.mark.parametrize("w", ["row", "col"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_padding_rows(device, dtype, w):
    check_every_kernel(make_masked(device, [0, 1, 127, 128], 128, 64, 64, dtype, w=w))


@pytest.mark.parametrize("sizes", [(264, 136), (100, 72), (63, 65), (8, 0)], ids=str)
@pytest.mark.parametrize("layout", ["row", "row_slice", "interleaved"])
def test_any_size_and_layout(device, sizes, layout):
    case = make_masked(device, [9, 0, 261, 300, 1], 300, *sizes, x=layout, bias="row")
    check_every_kernel(case.but(expected_rows=8), out=layout)


@pytest.mark.parametrize("given", [None, "row"], ids=["plain x", "quantised x"])
@pytest.mark.parametrize("format", FORMATS)
def test_quantised_operands(device, format, given):
    case = make_masked(
        device, [3, 0, 170, 33], 173, 264, 416, format=format, given=given, bias="row"
    )
    check_every_kernel(case)


def test_many_experts(device):
    check_every_kernel(make_masked(device, [2, 0, 1] * 200, 2, 16, 16))


@pytest.mark.parametrize(("sizes", "capacity"), [([], 4), ([0, 0], 0), ([0, 0], 4)])
def test_nothing_to_do(device, sizes, capacity):
    x, w = (torch.ones(len(sizes), rows, 16, device=device) for rows in (capacity, 16))
    assert masked_group_gemm(x, w, sizes).shape == (len(sizes), capacity, 16)


def test_counts_in_any_form(device):
    case = make_masked(device, [5, 0, 9], 9, 24, 40)
    for counts in ([5, 0, 9], case.counts.cpu(), case.counts.long().repeat_interleave(2)[::2]):
        check_every_kernel(case.but(counts=counts))


def test_counts_that_lie_on_the_device_are_clamped(cuda):
    lies = torch.tensor([-5, 4, 2**31 - 1], dtype=torch.int32, device=cuda)
    check_every_kernel(make_masked(cuda, [0, 4, 16], 16, 64, 64).but(counts=lies))


def test_a_replay_reads_the_counts_afresh(cuda):
    case = make_masked(cuda, [0, 32, 7, 1], 32, 64, 64)
    for kernel in every_kernel(case.problem(), without=["torch"]):
        with kernel:
            idle = case.but(counts=torch.zeros_like(case.counts))
            graph, result = capture(idle)
            idle.counts.copy_(case.counts)
            poison(result)
            graph.replay()
            case.check(result)


@pytest.mark.sanitizer
@pytest.mark.parametrize("format", [None, "fp8_block"])
def test_kernels_stay_inside_their_tensors(cuda, format):
    host = make_masked(CPU, [1, 0, 41], 41, 72, 160, format=format, given="row")
    x, w, counts = (tensor.to(cuda) for tensor in (host.full.x, host.full.w, host.counts))
    blank = poison(torch.empty(3, 41, 72, dtype=x.dtype))  # it leaves the masked rows unwritten
    for kernel in every_kernel(masked_group_gemm_problem(x, w, counts), without=["torch"]):
        with kernel:
            host.check(masked_group_gemm(x, w, counts, out=blank.to(cuda)).cpu())


@pytest.mark.parametrize("format", [None, "fp8_block"])
def test_it_compiles_whole(device, format):
    require_full_graphs()
    case = make_masked(device, [5, 0, 9], 9, 24, 128, format=format)
    compiled = torch.compile(masked_group_gemm, fullgraph=True, backend="aot_eager")
    case.check(case.but(expected_rows=14)(compiled))


def test_explain_shows_the_expected_rows():
    case = make_masked(CPU, [5, 0], 8, 24, 40)
    args = masked_group_gemm, case.full.x, case.full.w, case.counts
    assert "masked_group_gemm bfloat16 E=2 M=8 expected T=4 " in explain(*args).problem
    assert "expected T=16 " in explain(*args, expected_rows=99).problem


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"expert_counts": [9, 0]}, ValueError, "from 0 to the buffers' M = 8, got 9 for expert 0"),
        ({"expert_counts": [0, -1]}, ValueError, "got -1 for expert 1"),
        ({"expert_counts": [1]}, ValueError, r"expert_counts must have shape \[E\]"),
        ({"expert_counts": None}, TypeError, "expert_counts must be a tensor or a list"),
        ({"x": torch.zeros(16, 4)}, ValueError, r"x must have shape \[E, M, K\]"),
        ({"out": torch.zeros(2, 7, 3)}, ValueError, r"out must have shape \[E, M, N\]"),
        ({"expected_rows": -1}, ValueError, "expected_rows must not be negative"),
        ({"expected_rows": [3]}, TypeError, "expected_rows must be an int"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = {
        "x": torch.zeros(2, 8, 4),
        "weights": torch.zeros(2, 3, 4),
        "expert_counts": [1, 2],
    }
    with pytest.raises(error, match=message):
        masked_group_gemm(**arguments | changes)
