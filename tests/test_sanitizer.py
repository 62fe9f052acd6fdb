"""A few small calls that reach every compiled kernel, for compute-sanitizer:

    export PYTORCH_NO_CUDA_MEMORY_CACHING=1
    compute-sanitizer --error-exitcode 1 python -m pytest -m sanitizer

Without the caching allocator or guard bands, the sanitizer knows where each tensor ends. All
the rest happens on the CPU, because the sanitizer is slow to load torch's own kernels.
"""

import pytest
import torch
from harness import (
    FORMATS,
    choose,
    every_kernel,
    int_case,
    make_case,
    make_layer,
    poison,
    quantized,
    quantized_layer,
)

CPU = torch.device("cpu")
FP16, BF16 = torch.float16, torch.bfloat16
CASES = {
    "decode": lambda: make_case("group_gemm", CPU, [0, 1, 9], 72, 2056, BF16, bias="row"),
    "prefill": lambda: make_case("group_gemm", CPU, [270, 0, 3], 264, 136, FP16, tail=5),
    "transposed": lambda: make_case("group_gemm", CPU, [2, 41], 136, 1032, BF16, w="col", tail=1),
    "batched": lambda: make_case("batched_gemm", CPU, [3, 3], 72, 264, FP16, w="col", bias="row"),
    "odd": lambda: make_case("group_gemm", CPU, [5, 0, 33], 63, 65, BF16, bias="row", tail=1),
    "n100": lambda: make_case("batched_gemm", CPU, [131, 131], 100, 72, FP16, w="col", bias="row"),
    "n134": lambda: make_case("group_gemm", CPU, [5, 0, 33], 134, 72, BF16, w="col", tail=1),
    "n101": lambda: make_case("group_gemm", CPU, [5, 0, 33], 101, 72, BF16, tail=1),
    "lying": lambda: make_case("group_gemm", CPU, [0, 4, 12], 64, 64, BF16).but(
        routing={"expert_counts": torch.tensor([-5, 4, 2**31 - 1])}
    ),
}
LAYERS = {
    "decode": lambda: make_layer(CPU, choose(3, 4, 7) - 1, 5, 264, 72, BF16, bias="row"),
    "transposed": lambda: make_layer(
        CPU, choose(2, 2, 3), 3, 72, 136, FP16, activation="swiglu_oai", w="col", bias="row"
    ),
    "prefill": lambda: make_layer(CPU, choose(690, 3, 5, skew=2) - 1, 4, 72, 40, BF16),
    "odd": lambda: make_layer(CPU, choose(9, 9, 9), 9, 63, 37, FP16, activation="relu2"),
}


def quantized_case(format, *sizes, **options):
    return lambda: quantized(make_case("group_gemm", CPU, *sizes, **options), format)


def quantized_layer_case(format, *sizes, **options):
    return lambda: quantized_layer(make_layer(CPU, *sizes, **options), format)


for f in FORMATS:
    half = BF16 if f == "int4" else FP16  # in fp16, hopper refuses these short groups
    CASES[f"{f}-decode"] = quantized_case(f, [0, 1, 9], 72, 1056, BF16, bias="row")
    CASES[f"{f}-prefill"] = quantized_case(f, [270, 0, 3], 264, 160, half, tail=5)
    CASES[f"{f}-odd"] = quantized_case(f, [5, 0, 33], 63, 65, BF16, bias="row", tail=1)
    LAYERS[f"{f}-decode"] = quantized_layer_case(f, choose(3, 4, 7) - 1, 5, 288, 96, bias="row")
    LAYERS[f"{f}-prefill"] = quantized_layer_case(
        f, choose(150, 3, 5, skew=2) - 1, 4, 96, 160, half
    )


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
        with kernel:
            host.check(case(out=out.copy_(blank)).cpu())


@pytest.mark.sanitizer
@pytest.mark.parametrize("scales", [None, FP16])
@pytest.mark.parametrize("sizes", [(1, 72, 1040), (270, 264, 144), (5, 63, 65)], ids=str)
def test_integer_kernels_stay_inside_their_tensors(cuda, sizes, scales):
    host = int_case(CPU, *sizes, scales, col_scales=scales)
    case = host.map(lambda tensor: tensor.to(cuda))
    for kernel in every_kernel(case.problem(), without=["torch"]):
        with kernel:
            host.check(case().cpu())


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", LAYERS)
def test_layers_stay_inside_their_tensors(cuda, name):
    host = LAYERS[name]()
    case, blank = host.map(lambda tensor: tensor.to(cuda)), poison(host.hidden.clone())
    out = blank.to(cuda)
    for kernel in every_kernel(case.problem(out=out), without=["torch"]):
        with kernel:
            host.check(case(out=out.copy_(blank)).cpu())
