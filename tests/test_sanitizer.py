"""A few small calls that reach every compiled kernel, for compute-sanitizer:

    export PYTORCH_NO_CUDA_MEMORY_CACHING=1
    compute-sanitizer --error-exitcode 1 python -m pytest -m sanitizer

Without the caching allocator or guard bands, the sanitizer knows where each tensor ends. All
the rest happens on the CPU, because the sanitizer is slow to load torch's own kernels.
"""

import pytest
from harness import every_kernel, int_case, poison
from harness.memory import poisoned_for_tma
from harness.small_calls import CASES, CPU, FP16, LAYERS


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", CASES)
def test_kernels_stay_inside_their_tensors(cuda, name):
    host = CASES[name]()
    case = host.but(
        x=host.x.to(cuda),
        w=host.w.to(cuda),
        bias=None if host.bias is None else host.bias.to(cuda),
        routing={argument: counts.to(cuda) for argument, counts in host.routing.items()},
    )
    blank = poison(host.x.new_empty(host.out_shape))
    out = blank.to(cuda)
    for kernel in every_kernel(case.problem(out=out), without=["torch"]):
        with kernel as candidate, poisoned_for_tma(candidate):
            host.check(case(out=out.copy_(blank)).cpu())


@pytest.mark.sanitizer
@pytest.mark.parametrize("scales", [None, FP16])
@pytest.mark.parametrize("sizes", [(1, 72, 1040), (270, 264, 144), (5, 63, 65)], ids=str)
def test_integer_kernels_stay_inside_their_tensors(cuda, sizes, scales):
    host = int_case(CPU, *sizes, scales, col_scales=scales)
    case = host.map(lambda tensor: tensor.to(cuda))
    for kernel in every_kernel(case.problem(), without=["torch"]):
        with kernel as candidate, poisoned_for_tma(candidate):
            host.check(case().cpu())


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", LAYERS)
def test_layers_stay_inside_their_tensors(cuda, name):
    host = LAYERS[name]()
    case, blank = host.map(lambda tensor: tensor.to(cuda)), poison(host.hidden.clone())
    out = blank.to(cuda)
    for kernel in every_kernel(case.problem(out=out), without=["torch"]):
        with kernel as candidate, poisoned_for_tma(candidate):
            host.check(case(out=out.copy_(blank)).cpu())
