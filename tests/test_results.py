"""Every kernel against float64, across sizes, layouts and forms of counts."""

import itertools

import pytest
import torch
from harness import DTYPES, HALVES, OPS, check_every_kernel, make_case, skewed
from harness.memory import LAYOUTS, Guarded
from harness.reference import assert_equal
from harness.versions import require_torch

from gemm_dispatch import linear

UNEVEN = [5, 0, 70, 1, 19]
BATCHED_OPS = ["group_gemm", "batched_gemm"]
both_weight_layouts = pytest.mark.parametrize("w", ["row", "col"])


@pytest.mark.parametrize("bias", [None, "row"], ids=["plain", "bias"])
@both_weight_layouts
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", OPS)
def test_each_op_dtype_and_weight_layout(device, op, dtype, w, bias):
    case = make_case(op, device, UNEVEN, 136, 200, dtype, w=w, bias=bias)
    check_every_kernel(case, out=None)


@pytest.mark.filterwarnings("ignore:gemm_dispatch is serving CUDA tensors")
@pytest.mark.parametrize("op", OPS)
def test_float64(device, op):
    check_every_kernel(make_case(op, device, UNEVEN, 24, 40, torch.float64, bias="row"))


@pytest.mark.parametrize(
    ("n", "k"), [(1, 1), (1, 300), (300, 1), (7, 9), (8, 8), (63, 65), (257, 127), (66, 260)]
)
@pytest.mark.parametrize("w", ["row", "col", "row_slice", "col_slice"])
@pytest.mark.parametrize("op", BATCHED_OPS)
def test_any_size(device, op, w, n, k):
    # Slices keep rows aligned at any size, so the vectorised kernels meet ragged edges too.
    others = "row_slice" if w.endswith("slice") else "row"
    case = make_case(op, device, UNEVEN, n, k, x=others, w=w, bias=others, tail=3)
    check_every_kernel(case, out=others)


@pytest.mark.parametrize(
    ("n", "k"), [(8, 520), (56, 24), (72, 56), (120, 72), (200, 264), (264, 136), (520, 8)]
)
@both_weight_layouts
@pytest.mark.parametrize("op", BATCHED_OPS)
def test_aligned_sizes_that_end_inside_a_tile(device, op, w, n, k):
    check_every_kernel(make_case(op, device, [9, 0, 261, 1], n, k, w=w, bias="row", tail=11))


@pytest.mark.parametrize("rows", [1, 2, 8, 9, 64, 257])
@both_weight_layouts
@pytest.mark.parametrize("op", ["group_gemm", "gemm"])
def test_one_group(device, op, w, rows):
    check_every_kernel(make_case(op, device, [rows], 192, 320, torch.float16, w=w, bias="row"))


@pytest.mark.parametrize("bias", [None, "row"], ids=["plain", "bias"])
@pytest.mark.parametrize(
    ("sizes", "n", "k"),
    [([0, 0], 16, 16), ([], 16, 16), ([2, 3], 0, 16), ([2, 3], 16, 0), ([0], 0, 0)],
    ids=["no rows", "no groups", "N=0", "K=0", "nothing"],
)
@pytest.mark.parametrize("op", OPS)
def test_sizes_of_zero(device, op, sizes, n, k, bias):
    check_every_kernel(make_case(op, device, sizes, n, k, bias=bias))


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "row"])
@pytest.mark.parametrize("operand", ["x", "w", "bias", "out"])
@pytest.mark.parametrize("op", BATCHED_OPS)
def test_any_layout_of_any_operand(device, op, operand, layout):
    layouts = {"bias": "row", "out": "row", operand: layout}
    out = layouts.pop("out")
    check_every_kernel(make_case(op, device, UNEVEN, 72, 136, tail=2, **layouts), out=out)


@pytest.mark.parametrize("operand", ["x", "w", "bias"])
@pytest.mark.parametrize("op", BATCHED_OPS)
def test_operands_broadcast_with_a_stride_of_zero(device, op, operand):
    case = make_case(op, device, UNEVEN, 72, 136, bias="row")
    tensor = getattr(case, operand)
    for dim in range(tensor.dim()):
        check_every_kernel(case.but(**{operand: tensor.narrow(dim, 0, 1).expand_as(tensor)}))


def test_rows_that_overlap_in_memory(device):
    case = make_case("group_gemm", device, UNEVEN, 72, 136)
    check_every_kernel(case.but(x=case.x.as_strided(case.x.shape, (8, 1))))


def counts_as(form, values, device):
    if form in ("list", "tuple"):
        return values if form == "list" else tuple(values)
    place, dtype, layout = form.split()
    guarded = Guarded(
        [len(values)], getattr(torch, dtype), device if place == "device" else "cpu", layout
    )
    return guarded.tensor.copy_(torch.tensor(values))


@pytest.mark.parametrize(
    "form",
    [
        *("list", "tuple", "host int32 row", "host int64 strided"),
        *("device int32 row_offset", "device int32 strided"),
        *("device int64 row", "device int64 strided"),
    ],
)
@pytest.mark.parametrize("argument", ["expert_counts", "offsets"])
def test_every_form_of_counts(device, argument, form):
    case = make_case("group_gemm", device, UNEVEN, 72, 136, bias="row", tail=9)
    values = list(itertools.accumulate(UNEVEN)) if argument == "offsets" else UNEVEN
    check_every_kernel(case.but(routing={argument: counts_as(form, values, device)}))


@pytest.mark.parametrize(
    ("n", "k", "w"), [(72, 136, "col"), (63, 65, "row"), (16, 0, "row"), (264, 2056, "row")]
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_host_counts(device, dtype, n, k, w):
    case = make_case("group_gemm", device, UNEVEN, n, k, dtype, w=w, tail=5)
    check_every_kernel(case.but(routing={"expert_counts": UNEVEN}), out="row_slice")


def test_more_host_counts_than_one_upload_holds(device):
    sizes = [expert % 3 if expert % 32 < 2 else 0 for expert in range(1090)]
    case = make_case("group_gemm", device, sizes, 16, 32)
    check_every_kernel(case.but(routing={"expert_counts": sizes}))


@pytest.mark.parametrize("sizes", [[], [0, 0, 0]], ids=["no experts", "idle experts"])
@pytest.mark.parametrize("on_host", [False, True])
def test_rows_that_no_expert_owns_are_zero_even_with_a_bias(device, sizes, on_host):
    case = make_case("group_gemm", device, sizes, 72, 64, bias="row", tail=300)
    check_every_kernel(case.but(routing={"expert_counts": sizes}) if on_host else case)


@pytest.mark.parametrize("experts", [31, 32, 33, 127, 128, 129, 256, 512])
def test_a_few_tokens_among_many_experts(device, experts):
    sizes = skewed(experts, 24)
    sizes[0] = sizes[-1] = 1
    check_every_kernel(make_case("group_gemm", device, sizes, 64, 128, bias="row", tail=1))


@both_weight_layouts
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("op", BATCHED_OPS)
def test_sums_are_kept_in_fp32_and_rounded_once(device, op, dtype, w):
    # Whole numbers make every partial sum exact in fp32, and too long for 16 bits.
    case = make_case(op, device, [3, 12], 72, 4104, dtype, w=w, bias="row")
    for tensor in (case.x, case.w, case.bias):
        tensor.mul_(3).abs_().round_()
    rounded = case.reference.exact.to(dtype)
    check_every_kernel(case, expected=lambda result: assert_equal(result, rounded))


@both_weight_layouts
def test_nan_stays_in_its_row_or_column(device, w):
    clean = make_case("group_gemm", device, [3, 10, 4], 72, 72, w=w)
    case = clean.but(x=clean.x.clone(), w=clean.w.clone())
    case.x[3, 0] = case.w[1, 0, 0] = case.w[1, 71, 71] = torch.nan
    spoilt = case.reference.exact.isnan()

    def expected(result):
        assert_equal(result.isnan(), spoilt)
        clean.check(torch.where(spoilt, clean.reference.exact.to(result.dtype), result))

    check_every_kernel(case, expected=expected)


@pytest.mark.parametrize(("sizes", "n", "k"), [([1], 64, 16392), ([2, 0, 9], 136, 7168)])
@both_weight_layouts
@pytest.mark.parametrize("op", BATCHED_OPS)
def test_few_tiles_and_a_long_k(device, op, w, sizes, n, k):
    check_every_kernel(make_case(op, device, sizes, n, k, w=w, bias="row", tail=1))


@pytest.mark.parametrize(("w", "dtype"), [("row", torch.bfloat16), ("col", torch.float16)])
def test_every_expert_size_up_to_two_of_the_widest_tiles(cuda, w, dtype):
    sizes = [size * 199 % 531 for size in range(531)]
    check_every_kernel(make_case("group_gemm", cuda, sizes, 264, 136, dtype, w=w, bias="row"))


@pytest.mark.parametrize(
    ("op", "sizes", "n", "k"),
    [
        pytest.param("group_gemm", skewed(128, 8), 1536, 2048, id="decode"),
        pytest.param("group_gemm", skewed(256, 512), 7168, 256, id="short K"),
        pytest.param("group_gemm", skewed(64, 8192), 2824, 1096, id="prefill"),
        pytest.param("group_gemm", [1100, 40, 2300], 1032, 4104, id="long K"),
        pytest.param("batched_gemm", [300] * 37, 776, 328, id="batched"),
        pytest.param("batched_gemm", [1] * 8, 9472, 3584, id="batched decode"),
        pytest.param("gemm", [2100], 4104, 1032, id="dense"),
    ],
)
@both_weight_layouts
def test_many_more_tiles_than_multiprocessors(cuda, w, op, sizes, n, k):
    check_every_kernel(make_case(op, cuda, sizes, n, k, w=w, bias="row", tail=len(sizes) // 16))


@pytest.mark.parametrize("bias_shape", [None, (24,), (1, 24), (1,), ()])
@pytest.mark.parametrize("x_shape", [(40,), (2, 3, 40), (2, 0, 40), (2, 1, 3, 40)])
def test_linear_takes_the_shapes_that_torch_does(device, x_shape, bias_shape):
    generator = torch.Generator().manual_seed(0)

    def integers(shape):
        return torch.randint(-4, 5, shape, generator=generator).float()

    x, weight = integers(x_shape), integers((24, 40))
    bias = None if bias_shape is None else integers(bias_shape)
    # Swapped leading dimensions cannot be merged without a copy.
    for rows in [x, x, x.transpose(0, 1)] if x.dim() > 2 else [x, x]:
        result = linear(*(t if t is None else t.to(device) for t in (rows, weight, bias)))
        if (len(x_shape), bias_shape) == (1, (1, 24)):
            require_torch("2.2", "bias of two dimensions for a vector")
        assert_equal(result.cpu(), torch.nn.functional.linear(rows, weight, bias))


def test_linear_takes_a_vector_as_its_weight(device):
    x, weight = torch.ones(2, 3, 8, device=device), torch.arange(8.0, device=device)
    assert_equal(linear(x, weight), torch.full((2, 3), 28.0, device=device))
    assert linear(weight, weight).tolist() == 140


@pytest.mark.parametrize("op", OPS)
def test_autocast_changes_nothing(device, op):
    with torch.autocast(device.type, torch.bfloat16):
        check_every_kernel(make_case(op, device, UNEVEN, 24, 40, torch.float32, bias="row"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_bias_joins_a_split_sum_before_it_is_rounded(device, dtype):
    """At these sizes cuBLASLt suggests splitting K."""
    options = {"x": "col_slice", "w": "col_slice", "bias": "row"}
    check_every_kernel(make_case("linear", device, [172], 16, 264, dtype, **options))
