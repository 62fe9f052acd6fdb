"""Inputs at the limits of the CUDA features that the kernels rest on."""

import pytest
import torch
from harness import every_kernel
from harness.quantized import QuantizedCase
from harness.reference import assert_equal

from gemm_dispatch import quantize, route


@pytest.mark.parametrize(("k", "group_size"), [(160, 128), (96, 64), (128, 64), (120, 64)])
def test_a_huge_int4_scale_in_the_last_group(device, k, group_size):
    """TMA fills what a short group lacks with zeros. A zero nibble is -8, and -8 * 8192 is -inf."""
    w = torch.zeros(1, 64, k, dtype=torch.float16, device=device)
    w[..., -1] = 60000  # becomes 7 * 8192
    x = w.new_full((40, k), 1 / 8192)
    routing = {"expert_counts": torch.tensor([40], device=device)}
    weights = quantize(w, "int4", group_size=group_size)
    case = QuantizedCase("group_gemm", x, weights, None, [40], routing)
    for kernel in every_kernel(case.problem()):
        with kernel:
            assert_equal(case(), x.new_full((40, 64), 7))


def test_more_groups_of_no_experts_than_shared_memory_holds(device):
    for result in route(torch.zeros(3, 0, device=device), 0, groups=20000):
        assert result.shape == (3, 0)
