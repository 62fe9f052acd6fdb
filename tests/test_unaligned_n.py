"""An aligned x beside an N that is no multiple of 8, and FBGEMM's op whose usual case that is."""

import pytest
import torch
from harness import HALVES, check_every_kernel, every_kernel, make_case, poisoned_allocations
from harness.permuted import permuted
from harness.versions import require_full_graphs

from gemm_dispatch import explain
from gemm_dispatch import permute102_baddbmm_permute102 as permute102
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.dispatch.table_key import Key
from gemm_dispatch.ops.dense import permute102_problem
from gemm_dispatch.tune.workloads.gemm import GemmWorkload

CPU = torch.device("cpu")


@pytest.mark.parametrize("n", [2, 100, 131, 266])
@pytest.mark.parametrize("w", ["row", "col", "col_slice"])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("op", ["group_gemm", "batched_gemm"])
def test_every_kernel(cuda, op, dtype, w, n):
    check_every_kernel(make_case(op, cuda, [9, 0, 261, 1], n, 456, dtype, w=w, bias="row", tail=11))


@pytest.mark.parametrize("sizes", [(300, 25, 100, 256), (7, 3, 5, 9), (0, 2, 8, 8)], ids=str)
def test_the_permuted_op_on_every_kernel(device, sizes):
    case, arguments = permuted(device, *sizes)
    for kernel in every_kernel(permute102_problem(*arguments)):
        with kernel:
            with poisoned_allocations():
                result = permute102(*arguments)
            assert result.is_contiguous()
            case.check(result.transpose(0, 1))


def test_the_usual_case_is_one_kernel(cuda):
    case, arguments = permuted(cuda, 2048, 25, 100, 256)
    case.check(permute102(*arguments).transpose(0, 1))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        permute102(*arguments)
        torch.cuda.synchronize()
    launched = [event for event in profile.events() if event.device_type.name == "CUDA"]
    has_set_up_kernel = explain(permute102, *arguments).backend in ("cutlass", "cublas")
    assert len(launched) == 1 + has_set_up_kernel


def test_it_compiles_whole(device):
    require_full_graphs()
    case, arguments = permuted(device, 5, 3, 12, 16)
    result = torch.compile(permute102, fullgraph=True, backend="aot_eager")(*arguments)
    assert result.is_contiguous()
    case.check(result.transpose(0, 1))


def test_a_parameter_works_and_backward_raises():
    case, (bias, a, b) = permuted(CPU, 5, 3, 12, 16)
    result = permute102(bias, a, torch.nn.Parameter(b))
    case.check(result.detach().transpose(0, 1))
    with pytest.raises(RuntimeError, match="inference only"):
        result.sum().backward()


def test_bad_arguments_are_named_as_the_caller_has_them():
    _, (bias, a, b) = permuted(CPU, 5, 3, 12, 16)
    with pytest.raises(ValueError, match=r"a must have shape \[M, B, K\]"):
        permute102(bias, a[0], b)
    with pytest.raises(ValueError, match=r"b must have shape \[B, K, N\] = \[3, 16, 12\]"):
        permute102(bias, a, b[:2])
    with pytest.raises(ValueError, match=r"bias must have shape \[B, N\] = \[3, 12\]"):
        permute102(bias[0], a, b)
    with pytest.raises(TypeError, match="bias must be a tensor"):
        permute102(None, a, b)


@pytest.mark.parametrize(
    ("layouts", "n", "aligned", "hopper_takes_it"),
    [
        ({"w": "col"}, 100, "x", True),
        ({"w": "row"}, 101, "x,w", True),
        ({"w": "col"}, 101, "x", False),
        ({"x": "row_offset"}, 100, "", False),
    ],
)
def test_the_tuner_offers_the_kernels_that_the_call_has(layouts, n, aligned, hopper_takes_it):
    problem = make_case("batched_gemm", CPU, [4, 4], n, 64, **layouts).problem()
    key = Key.of(problem)
    tuned = GemmWorkload(key, CPU).calls(4)[0].problem()
    assert (key.aligned, Key.of(tuned)) == (aligned, key)
    for either in (problem, tuned):
        assert (not BACKENDS["hopper"].families[0].refusals(either)) == hopper_takes_it
