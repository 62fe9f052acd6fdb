"""`tf32_hc_prenorm_gemm` on every kernel, against float64."""

import json

import pytest
import torch
from harness import check_every_kernel, every_kernel, make_prenorm, poison
from harness.reference import assert_equal
from harness.versions import require_full_graphs

from gemm_dispatch import explain, tf32_hc_prenorm_gemm
from gemm_dispatch.dispatch.misses import misses_path
from gemm_dispatch.ops.prenorm import prenorm_problem
from gemm_dispatch.problem import Device
from gemm_dispatch.tune import cli

CPU = torch.device("cpu")


@pytest.mark.parametrize("splits", [None, 1, 3, 16])
@pytest.mark.parametrize(
    "sizes",
    [(13, 24, 7168), (137, 24, 1160), (1, 1, 1), (300, 32, 520), (70, 75, 203), (5, 7, 8)],
    ids=str,
)
def test_any_size(device, sizes, splits):
    check_every_kernel(make_prenorm(device, *sizes, splits))


@pytest.mark.parametrize("m", [4099, 40_000])
def test_many_rows(cuda, m):
    check_every_kernel(make_prenorm(cuda, m, 24, 648))


@pytest.mark.parametrize("sizes", [(0, 24, 64), (5, 0, 640), (5, 24, 0)], ids=str)
@pytest.mark.parametrize("splits", [None, 2])
def test_sizes_of_zero(device, sizes, splits):
    check_every_kernel(make_prenorm(device, *sizes, splits))


@pytest.mark.parametrize("layout", ["col", "row_slice", "row_offset", "row_odd", "strided"])
@pytest.mark.parametrize("operand", "abds")
def test_any_layout_of_any_operand(device, operand, layout):
    a, b, d, s = (layout if name == operand else "row" for name in "abds")
    check_every_kernel(make_prenorm(device, 37, 24, 1032, 2, a=a, b=b), out=(d, s))


@pytest.mark.parametrize("splits", [None, 16])
@pytest.mark.parametrize("k", [7168, 7680, 28672])
@pytest.mark.parametrize("m", [13, 137, 4096, 8192])
def test_it_agrees_with_cublas_in_tf32(cuda, m, k, splits):
    case, precision = make_prenorm(cuda, m, 24, k, splits), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        expected = case.a.float() @ case.b.T, case.a.float().square().sum(1)
    finally:
        torch.set_float32_matmul_precision(precision)
    for result, reference in zip(case(), expected, strict=True):
        result, reference = (result.sum(0) if splits else result).double(), reference.double()
        size = result.square().sum() + reference.square().sum()
        assert (result - reference).square().sum() / size < 1e-8


def test_a_non_finite_value_spoils_only_its_own_row_or_column(device):
    case = make_prenorm(device, 20, 24, 256)
    case.a[3, 7], case.b[9, 200] = torch.inf, torch.inf
    case.b.view(torch.int32)[5, 100] = 0x7FFFFFFF  # a NaN that rounding by addition would wrap
    spoilt = torch.zeros(20, 24, dtype=torch.bool, device=device)
    spoilt[3] = spoilt[:, 5] = spoilt[:, 9] = True
    for kernel in every_kernel(case.problem()):
        with kernel:
            d, s = case()
            assert_equal(~d.isfinite(), spoilt)
            assert_equal(~s.isfinite(), spoilt[:, 0])


def test_a_graph_replays_with_the_same_bits(cuda):
    case = make_prenorm(cuda, 137, 24, 7168)
    (d, s), expected = case.blanks(), case()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tf32_hc_prenorm_gemm(case.a, case.b, d, s)
    for _ in range(3):
        poison(d), poison(s)
        graph.replay()
        assert torch.equal(d, expected[0]) and torch.equal(s, expected[1])


def test_profiles_show_its_name(cuda):
    case = make_prenorm(cuda, 13, 24, 7168)
    d, s = case()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        tf32_hc_prenorm_gemm(case.a, case.b, d, s)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert names and all("tf32_hc_prenorm_gemm" in name for name in names)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "sizes", [(137, 24, 1160, None), (21, 35, 203, 3), (1100, 35, 11528, None)], ids=str
)
def test_kernels_stay_inside_their_tensors(cuda, sizes):
    host = make_prenorm(CPU, *sizes)
    a, b, d, s = (tensor.to(cuda) for tensor in (host.a, host.b, *host.blanks()))
    for kernel in every_kernel(prenorm_problem(a, b, d, s, host.splits), without=["torch"]):
        with kernel:
            tf32_hc_prenorm_gemm(a, b, d, s, host.splits)
            host.check((d.cpu(), s.cpu()))


@pytest.mark.parametrize("splits", [None, 4])
def test_it_compiles_whole(device, splits):
    require_full_graphs()
    case = make_prenorm(device, 9, 24, 512, splits)
    case.check(case(torch.compile(tf32_hc_prenorm_gemm, fullgraph=True, backend="aot_eager")))


def test_a_parameter_works_and_backward_raises(device):
    case = make_prenorm(device, 9, 24, 512, 2)
    case.b = torch.nn.Parameter(case.b)
    d, s = case()
    case.check((d, s))
    with pytest.raises(RuntimeError, match="inference only"):
        d.sum().backward()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": torch.zeros(4, 16)}, TypeError, "a must have one of the dtypes bfloat16"),
        ({"b": torch.zeros(3, 16).half()}, TypeError, "b must have one of the dtypes float32"),
        ({"b": torch.zeros(3, 15)}, ValueError, r"b must have shape \[N, K\] = \[3, 16\]"),
        ({"num_splits": 2}, ValueError, r"d must have shape \[num_splits, M, N\] = \[2, 4, 3\]"),
        ({"s": torch.zeros(4, 1)}, ValueError, r"s must have shape \[M\]"),
        ({"s": None}, TypeError, "s must be a tensor"),
        ({"s": torch.zeros(1).expand(4)}, ValueError, "s must not overlap itself"),
        ({"num_splits": 0}, ValueError, "num_splits must be from 1"),
        ({"num_splits": [2]}, TypeError, "num_splits must be an int"),
        ({"backend": "cublas"}, ValueError, "cannot take tf32_hc_prenorm_gemm"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    case = make_prenorm(CPU, 4, 3, 16)
    arguments = dict(zip("abds", (case.a, case.b, *case.blanks()), strict=True))
    with pytest.raises(error, match=message):
        tf32_hc_prenorm_gemm(**arguments | changes)


def test_the_results_may_not_share_memory():
    case = make_prenorm(CPU, 4, 3, 16)
    d, _ = case.blanks()
    with pytest.raises(ValueError, match=r"d must not overlap .* with s"):
        tf32_hc_prenorm_gemm(case.a, case.b, d, d[:, 0])


@pytest.mark.parametrize("splits", [None, 3])
def test_a_missed_shape_is_tuned_and_then_comes_from_the_table(monkeypatch, splits):
    device = Device.current()
    case = make_prenorm(device.handle, 21, 24, 648, splits)
    monkeypatch.setenv("GEMM_DISPATCH_RECORD_MISSES", "1")
    d, s = case()
    assert json.loads(misses_path(device).read_text())["op"] == "tf32_hc_prenorm_gemm"
    assert cli.main(["--from-misses"]) == 0
    assert explain(tf32_hc_prenorm_gemm, case.a, case.b, d, s, splits).source == "user table"
    case.check(case())
