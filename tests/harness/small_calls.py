"""A few small calls, on the CPU, that reach every compiled kernel once they are on a GPU."""

import torch

from harness import FORMATS, choose, make_case, make_layer, quantized, quantized_layer
from harness.quantized import NARROW_SCALES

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
    "half-loads": lambda: quantized(make_case("group_gemm", CPU, [3, 0, 9], 72, 360), "fp8_block"),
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
    "chosen-ahead": lambda: make_layer(CPU, choose(2, 2, 5) - 1, 4, 512, 72, BF16),
    "first-ahead": lambda: make_layer(CPU, choose(690, 3, 3), 3, 512, 136, BF16),
    "halves": lambda: make_layer(CPU, choose(9, 2, 3) - 1, 2, 72, 136, w="col", bias="row").but(
        weights_on_input=True
    ),
    "wide": lambda: quantized_layer(
        make_layer(CPU, choose(150, 2, 4, skew=2) - 1, 3, 160, 384, bias="row"), "fp8_block"
    ),
    "shared": lambda: quantized_layer(
        make_layer(CPU, choose(11, 3, 4) - 1, 3, 288, 160, bias="row"), ("int4_zp", "mxfp4")
    ),
    "ungated": lambda: quantized_layer(
        make_layer(CPU, choose(9, 2, 3), 3, 160, 96, activation="relu2"), ("fp8", "nvfp4")
    ),
    "panels": lambda: make_layer(CPU, choose(40, 9, 11) - 1, 10, 576, 32, bias="row"),
    "fp8-panels": lambda: quantized_layer(
        make_layer(CPU, choose(70, 2, 4) - 1, 3, 576, 128, FP16), "fp8_block"
    ),
    "half-loads": lambda: quantized_layer(make_layer(CPU, choose(3, 2, 4) - 1, 3, 136, 72), "fp8"),
    "odd": lambda: make_layer(CPU, choose(9, 9, 9), 9, 63, 37, FP16, activation="relu2"),
}


def quantized_case(format, *sizes, **options):
    return lambda: quantized(make_case("group_gemm", CPU, *sizes, **options), format)


def quantized_layer_case(format, *sizes, **options):
    return lambda: quantized_layer(make_layer(CPU, *sizes, **options), format)


for f in FORMATS:
    half = BF16 if f == "bf12" else FP16
    CASES[f"{f}-decode"] = quantized_case(f, [0, 1, 9], 72, 1056, BF16, bias="row")
    CASES[f"{f}-prefill"] = quantized_case(f, [270, 0, 3], 264, 160, half, tail=5)
    CASES[f"{f}-odd"] = quantized_case(f, [5, 0, 33], 63, 65, BF16, bias="row", tail=1)
    LAYERS[f"{f}-decode"] = quantized_layer_case(f, choose(3, 4, 7) - 1, 5, 288, 96, bias="row")
    LAYERS[f"{f}-prefill"] = quantized_layer_case(
        f, choose(150, 3, 5, skew=2) - 1, 4, 96, 160, half
    )
LAYERS["bf12-bales"] = quantized_layer_case("bf12", choose(3, 4, 7) - 1, 5, 320, 192)
for f, dtype in NARROW_SCALES[1:3]:
    CASES[f"{f}-narrow"] = lambda f=f, dtype=dtype: quantized(
        make_case("group_gemm", CPU, [70, 3], 264, 160), f, scales_dtype=dtype
    )
