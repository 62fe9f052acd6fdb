"""`int_matmul` and `int_scaled_matmul`, on every kernel."""

import re

import pytest
import torch
from harness import DTYPES, capture, check_every_kernel, every_kernel, int_case, poison
from harness.compiling import compiled, fresh_compiler  # noqa: F401
from harness.ordering import SYNCING
from harness.reference import assert_equal

from gemm_dispatch import explain, int_matmul, int_scaled_matmul

CPU = torch.device("cpu")
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
SIZES = [(1, 8, 16), (16, 264, 4096), (17, 128, 128), (300, 520, 656), (5, 63, 1025), (1, 1, 1)]
EMPTY = [(0, 8, 16), (4, 0, 16), (4, 8, 0)]


@pytest.mark.parametrize("b", ["col", "row"])
@pytest.mark.parametrize("sizes", SIZES + EMPTY, ids=str)
def test_products_are_exact(device, sizes, b):
    check_every_kernel(int_case(device, *sizes, b=b))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("row_slice", "col_slice"),
        ("row_offset", "col"),
        ("row", "col_offset"),
        ("row_odd", "col_odd"),
        ("col", "row_slice"),
        ("strided", "strided"),
    ],
)
@pytest.mark.parametrize("scales", [None, BF16])
def test_any_layout(device, scales, a, b):
    check_every_kernel(int_case(device, 40, 72, 176, scales, col_scales=scales, a=a, b=b))


@pytest.mark.parametrize(
    ("value", "k", "expected"),
    [
        (127, 1024, 16516096),
        (127, 4111, 66306319),  # which fp32 cannot hold
        (-128, 131056, 2147221504),
        (-128, 131071, 2**31 - 2**14),
        (-128, 131088, -(2**31) + 2**18),  # wrapped around
    ],
)
def test_int8_with_few_rows(device, value, k, expected):
    case = int_case(device, 1, 8, k)
    case.a.fill_(value)
    case.b.fill_(value)
    wanted = torch.full((1, 8), expected, dtype=torch.int32, device=device)
    check_every_kernel(case, expected=lambda result: assert_equal(result, wanted))


@pytest.mark.parametrize("col_scales", [False, True], ids=["rows", "rows and columns"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [*SIZES[1:5], EMPTY[2]], ids=str)
def test_scaled_products_round_once(device, sizes, dtype, col_scales):
    check_every_kernel(int_case(device, *sizes, dtype, col_scales=FP32 if col_scales else None))


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize(
    "reshape",
    [
        lambda s: {"scales": s.scales[:, 0]},
        lambda s: {"scales": s.scales.expand(24, 40)},
        lambda s: {"scales": s.scales.repeat(1, 3)[:, 1:2]},
        lambda s: {"scales": s.scales[3:4]},
        lambda s: {"scales": s.scales[3, 0]},
        lambda s: {"col_scales": s.col_scales[None]},
        lambda s: {"col_scales": s.col_scales[5:6]},
    ],
    ids=["[M]", "expanded", "strided", "[1, 1]", "[]", "[1, N]", "one column scale"],
)
def test_the_shapes_that_scales_come_in(device, reshape, dtype):
    case = int_case(device, 24, 40, 64, dtype, col_scales=dtype)
    check_every_kernel(case.but(**reshape(case)))


def test_a_sum_too_large_for_fp16_is_scaled_first(device):
    a = torch.full((1, 1024), 127, dtype=torch.int8, device=device)
    one, small = (torch.tensor([[s]], dtype=FP16, device=device) for s in (1, 2**-14))
    assert int_scaled_matmul(a, a.T, small).item() == 1008
    assert int_scaled_matmul(a, a.T, one, small).item() == 1008


@pytest.mark.parametrize("scales", [None, BF16])
def test_graph_replay(cuda, scales):
    case = int_case(cuda, 32, 136, 256, scales)
    case.check(case())
    a = case.a.clone()
    for kernel in every_kernel(case.problem(), without=SYNCING):
        with kernel:
            case.a.zero_()
            graph, result = capture(case)
            case.a.copy_(a)
            poison(result)
            graph.replay()
            case.check(result)


@pytest.mark.parametrize("scales", [None, BF16])
def test_one_compilation_serves_every_size(device, scales):
    sizes = [(3, 24, 48), (150, 72, 16), (7, 19, 33)]
    cases = [int_case(device, *s, scales, col_scales=scales).map(torch.clone) for s in sizes]
    function, counter = compiled(cases[0].function)
    for case in cases:
        case.check(function(*case.args))
    assert counter.frame_count == 1


def test_meta_tensors_give_a_meta_result():
    for scales, dtype in ((None, torch.int32), (FP16, FP16)):
        result = int_case(CPU, 3, 4, 5, scales).map(lambda tensor: tensor.to("meta"))()
        assert (result.is_meta, result.shape, result.dtype) == (True, (3, 4), dtype)


@pytest.mark.parametrize("trained", ["scales", "col_scales"])
def test_forward_works_and_backward_raises(trained):
    case = int_case(CPU, 3, 4, 5, FP32, col_scales=FP32).map(torch.clone)
    getattr(case, trained).requires_grad_()
    result = case()
    case.check(result)
    with pytest.raises(RuntimeError, match="inference only"):
        result.sum().backward()


def test_explain_and_forcing_a_backend(device):
    case = int_case(device, 3, 8, 16, BF16)
    assert "int32 B=1 M=3 N=8 K=16, int8" in explain(int_matmul, case.a, case.b).problem
    assert explain("int_scaled_matmul", *case.args, backend="torch").source == "forced"
    case.check(case(backend="torch"))
    with pytest.raises(ValueError, match="backend 'cutlass' cannot take"):
        case(backend="cutlass")


@pytest.mark.parametrize("needs_grad", [False, True], ids=["direct", "registered"])
@pytest.mark.parametrize(
    ("error", "wrong", "message"),
    [
        (TypeError, {"a": torch.ones(3, 5)}, "a must have dtype int8, got torch.float32"),
        (TypeError, {"b": torch.ones(5, 4, dtype=torch.uint8)}, "b must have dtype int8"),
        (TypeError, {"b": None}, "b must be a tensor, got NoneType"),
        (TypeError, {"scales": None}, "scales must be a tensor, got NoneType"),
        (TypeError, {"scales": 0.5}, "scales must be a tensor, got float"),
        (TypeError, {"scales": torch.ones(3, 1).int()}, "scales must have one of the dtypes"),
        (TypeError, {"backend": 1}, "backend must be a name, got int"),
        (ValueError, {"a": torch.ones(5, dtype=torch.int8)}, "a must have shape [M, K], got [5]"),
        (ValueError, {"b": torch.ones(4, 5, dtype=torch.int8)}, "[K, N] = [5, 5], got [4, 5]"),
        (ValueError, {"scales": torch.ones(3, 4)}, "scales must have shape [M, 1] = [3, 1]"),
        (ValueError, {"scales": torch.ones(1, 3)}, "scales must have shape [M, 1] = [3, 1]"),
        (ValueError, {"col_scales": torch.ones(4, 1)}, "col_scales must have shape [N] = [4]"),
        (ValueError, {"scales": torch.ones(3, 1, device="meta")}, "on a's device cpu, got meta"),
    ],
)
def test_bad_argument(error, wrong, message, needs_grad):
    good = vars(int_case(CPU, 3, 4, 5, FP32, col_scales=FP32).map(torch.clone))
    int_scaled_matmul(**good)  # a cached plan must not let the bad call through
    good["col_scales"].requires_grad_(needs_grad)
    with pytest.raises(error, match=re.escape(message)):
        int_scaled_matmul(**good | wrong)
