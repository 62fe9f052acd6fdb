"""What a call allocates."""

import pytest
import torch
from harness import OPS, every_kernel, make_case, skewed
from harness.scratch import MIB, bytes_beyond_the_result

from gemm_dispatch.dispatch.results import allocator
from gemm_dispatch.problem import Device


@pytest.mark.parametrize("w", ["row", "col", "row_slice", "col_slice", "row_odd", "col_offset"])
@pytest.mark.parametrize("op", ["group_gemm", "batched_gemm"])
def test_weights_are_not_copied_on_a_gpu(cuda, op, w):
    case = make_case(op, cuda, [2, 1], 8192, 8192, w=w)
    for kernel in every_kernel(case.problem()):
        with kernel:
            assert bytes_beyond_the_result(case) < 64 * MIB  # half of one group's weights


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize(
    ("op", "w"), list(zip(OPS, ["col_slice", "row_odd", "col", "row_slice"], strict=True))
)
def test_weights_are_not_copied_on_a_cpu(op, w):
    case = make_case(op, torch.device("cpu"), [1], 2048, 2048, w=w)
    for kernel in every_kernel(case.problem()):
        with kernel:
            assert bytes_beyond_the_result(case) < case.w.nbytes


def test_scratch_does_not_grow_with_experts_times_rows(cuda):
    def routed(experts, rows):
        case = make_case("group_gemm", cuda, skewed(experts, 64), 64, 64)
        return case.but(x=case.x.new_ones(rows, 64))

    small, more_experts, more_rows, both = (routed(e, t) for t in (4096, 65536) for e in (64, 1024))
    for kernel in every_kernel(both.problem(), without=["torch"]):
        with kernel:
            small()
            separately = bytes_beyond_the_result(more_experts) + bytes_beyond_the_result(more_rows)
            assert bytes_beyond_the_result(both) <= separately


@pytest.mark.parametrize("shape", [(), (5,), (1, 7), (0, 7), (3, 0, 2), torch.Size([2, 3, 4])])
@pytest.mark.parametrize("inference", [False, True])
def test_results_are_allocated_as_torch_would(device, shape, inference):
    def traits(tensor):
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_inference()

    allocate = allocator(shape, torch.float16, Device.of(torch.device(device)).handle)
    with torch.inference_mode(inference):
        assert traits(allocate()) == traits(torch.empty(shape, dtype=torch.float16, device=device))
