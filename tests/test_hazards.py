"""Inputs that have broken other grouped-GEMM libraries, each on every kernel.

Unless a test says otherwise, K = N = 64, x is all ones, and expert e gives 64 * (e + 1).
"""

import pytest
import torch
from harness import (
    HALVES,
    OPS,
    capture,
    check_every_kernel,
    every_kernel,
    hold_stream,
    make_case,
    make_masked,
    make_prenorm,
    ones_case,
    poison,
    skewed,
)
from harness.reference import assert_equal

INT32_MAX, INT64_MAX = 2**31 - 1, 2**63 - 1


def rows_of(*runs):
    """A check that a result is, from the top, `count` rows of `value` for each (count, value)."""

    def check(result):
        column = result.new_tensor([value for count, value in runs for _ in range(count)])
        assert_equal(result, column[:, None].expand(-1, 64))

    return check


def require_free_memory(device, gibibytes):
    if device.type == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
            pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


def test_empty_experts(device):
    case = ones_case(device, [0, 3, 0, 0, 5, 0])
    check_every_kernel(case, expected=rows_of((3, 128), (5, 320)))


def test_nothing_to_do(device):
    check_every_kernel(ones_case(device, [0, 0]), out=None, expected=rows_of())
    check_every_kernel(ones_case(device, [2, 2], k=0), out=None, expected=rows_of((4, 0)))


@pytest.mark.parametrize("out", [None, "row"])
def test_unwritten_tail(device, out):
    case = ones_case(device, [3, 5], tail=8)
    assert case.x[8:].isnan().all()
    check_every_kernel(case, out=out, expected=rows_of((3, 64), (5, 128), (8, 0)))


@pytest.mark.parametrize("layout", ["row", "row_slice"])
def test_odd_sizes(device, layout):
    case = make_case("group_gemm", device, [1638, 1, 7], 63, 1025, x=layout, w=layout)
    check_every_kernel(case, out=layout)


def check_one_after_the_other(first, second):
    for kernel in every_kernel(first.problem()):
        with kernel:
            for case in (first, second, first):
                case.check(case())


@pytest.mark.parametrize("operand", ["x", "w", "bias"])
@pytest.mark.parametrize("op", ["group_gemm", "batched_gemm"])
def test_odd_pointer(device, op, operand):
    aligned = make_case(op, device, [3, 5], 64, 64, bias="row")
    shifted = make_case(
        op, device, [3, 5], 64, 64, **{"bias": "row", operand: "row_offset"}, seed=1
    )
    check_one_after_the_other(aligned, shifted)


def test_nothing_is_mapped_before_the_operands(cuda):
    """A descriptor whose base lies before its tensor faults, though it never reads there."""
    require_free_memory(cuda, 4)
    case = ones_case(cuda, [3, 5])
    before, x_memory, between, out_memory = (case.x.new_empty(2**28) for _ in range(4))
    del before, between
    torch.cuda.empty_cache()
    case = case.but(x=x_memory[: 8 * 64].view(8, 64).copy_(case.x))
    out = out_memory[: 8 * 64].view(8, 64)
    for kernel in every_kernel(case.problem(out=out)):
        with kernel:
            rows_of((3, 64), (5, 128))(case(out=poison(out)))


@pytest.mark.parametrize("operand", ["x", "w"])
@pytest.mark.parametrize("op", OPS)
def test_layout_missing_from_a_cache_key(device, op, operand):
    contiguous = make_case(op, device, [24, 40], 64, 64)
    transposed = make_case(op, device, [24, 40], 64, 64, **{operand: "col"}, seed=1)
    check_one_after_the_other(contiguous, transposed)


def test_out_missing_from_a_cache_key(device):
    case = make_case("group_gemm", device, [24, 40], 64, 64)
    outs = [case.new_out(layout) for layout in ("row", "row_offset", "col", "row_slice")]
    for kernel in every_kernel(case.problem()):
        with kernel:
            for out in outs:
                case(out=out.tensor)
                case.check(out.take())


def test_meaning_of_counts_missing_from_a_cache_key(device):
    counts = make_case("group_gemm", device, [3, 5], 64, 64, tail=4)
    values = counts.routing["expert_counts"]
    check_one_after_the_other(counts, counts.but(sizes=[3, 2], routing={"offsets": values}))
    check_one_after_the_other(counts, counts.but(routing={"expert_counts": values.long()}))
    check_one_after_the_other(counts, counts.but(routing={"expert_counts": values.cpu()}))


@pytest.mark.parametrize("op", ["group_gemm", "batched_gemm"])
def test_pointers_kept_from_an_earlier_call(device, op):
    first, second = (make_case(op, device, [3, 5], 64, 64, bias="row", seed=s) for s in (0, 1))
    check_one_after_the_other(first, second)


@pytest.mark.parametrize("layout", ["row", "row_offset", "col"])
@pytest.mark.parametrize("operand", ["x", "w"])
def test_a_masked_call_after_another(device, operand, layout):
    """With other pointers, an odd one, or another layout."""
    sizes = [24, 0, 40], 48, 64, 64
    second = make_masked(device, *sizes, **{operand: layout}, seed=1)
    check_one_after_the_other(make_masked(device, *sizes), second)


@pytest.mark.parametrize("layout", ["row", "row_offset", "col"])
@pytest.mark.parametrize("operand", ["a", "b"])
def test_a_prenorm_call_after_another(device, operand, layout):
    second = make_prenorm(device, 40, 24, 512, **{operand: layout}, seed=1)
    check_one_after_the_other(make_prenorm(device, 40, 24, 512), second)


def test_many_groups(device):
    check_every_kernel(make_case("group_gemm", device, [1] * 4097, 64, 64))


def test_a_batch_beyond_the_grid_limit(cuda):
    case = make_case("batched_gemm", cuda, [1] * 65537, 16, 64, bias="row")
    check_every_kernel(case, without=["torch"])


@pytest.mark.parametrize(("n", "k"), [(7168, 64), (64, 7168)], ids=["out", "x"])
def test_32_bit_offsets_in_rows(cuda, n, k):
    require_free_memory(cuda, 6)
    small = ones_case(cuda, [1, 1], n, k)
    counts = torch.tensor([299_999, 1], device=cuda)
    case = small.but(x=small.x.new_ones(300_000, k), routing={"expert_counts": counts})
    out = case.x.new_empty(case.out_shape)
    for kernel in every_kernel(case.problem(), without=["torch"]):
        with kernel:
            case(out=poison(out))
            assert [float(end) for end in out[:-1].aminmax()] == [k, k]
            assert_equal(out[-1], torch.full_like(out[-1], 2 * k))


def spread_past_32_bits(tensor, dim):
    """A copy whose last index along `dim` lies 2^31 elements in. The gaps are never touched."""
    strides = list(tensor.stride())
    strides[dim] = (2**31 // (tensor.shape[dim] - 1) // 4096 + 2) * 4096
    spread = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    return spread.copy_(tensor)


@pytest.mark.parametrize(
    ("operand", "dim", "w"),
    [
        *(("x", 0, "row"), ("out", 0, "row"), ("bias", 0, "row")),
        *(("w", 0, "row"), ("w", 1, "row"), ("w", 0, "col"), ("w", 2, "col")),
    ],
)
@pytest.mark.parametrize("op", ["group_gemm", "batched_gemm"])
def test_32_bit_offsets_in_any_tensor(cuda, op, operand, dim, w):
    require_free_memory(cuda, 6)
    dense = make_case(op, cuda, [9, 2, 6], 64, 64, w=w, bias="row")
    case, out = dense, dense.new_out().tensor
    if operand == "out":
        out = spread_past_32_bits(out, dim)
    else:
        tensor = getattr(dense, operand)
        case = dense.but(**{operand: spread_past_32_bits(tensor, dim)})
    for kernel in every_kernel(case.problem(out=out), without=["torch"]):
        with kernel:
            dense.check(case(out=poison(out)))


@pytest.mark.parametrize("operand", ["x", "out"])
def test_32_bit_offsets_between_masked_groups(cuda, operand):
    require_free_memory(cuda, 6)
    case = make_masked(cuda, [9, 2, 6], 16, 64, 64)
    out = case.new_out().tensor
    if operand == "out":
        out = spread_past_32_bits(out, 0)
    else:
        case.full = case.full.but(x=spread_past_32_bits(case.full.x, 0))
    for kernel in every_kernel(case.problem(out=out), without=["torch"]):
        with kernel:
            case.check(case(out=poison(out)))


@pytest.mark.parametrize("operand", "abds")
def test_32_bit_offsets_in_the_prenorm_gemm(cuda, operand):
    require_free_memory(cuda, 10)
    dense = make_prenorm(cuda, 17, 24, 512)
    tensors = dict(zip("abds", (dense.a, dense.b, *dense.blanks()), strict=True))
    a, b, d, s = (tensors | {operand: spread_past_32_bits(tensors[operand], 0)}).values()
    case = dense.but(a=a, b=b)
    for kernel in every_kernel(case.problem(out=(d, s)), without=["torch"]):
        with kernel:
            dense.check(case(out=(poison(d), poison(s))))


@pytest.mark.parametrize(
    ("argument", "dtype", "claimed", "sizes"),
    [
        ("expert_counts", torch.int32, [-5, 4, INT32_MAX], [0, 4, 12]),
        ("expert_counts", torch.int32, [INT32_MAX] * 3, [16, 0, 0]),
        ("expert_counts", torch.int32, [-INT32_MAX - 1, -1, 3], [0, 0, 3]),
        ("expert_counts", torch.int64, [2, 2**32 + 1, INT64_MAX], [2, 14, 0]),
        ("expert_counts", torch.int64, [5 - 2**32, 9, 9], [0, 9, 7]),
        ("offsets", torch.int32, [-5, 4, INT32_MAX], [0, 4, 12]),
        ("offsets", torch.int32, [9, 2, 11], [9, 0, 2]),
        ("offsets", torch.int64, [3, 2**32 + 4, 5], [3, 13, 0]),
    ],
)
def test_counts_that_lie(cuda, argument, dtype, claimed, sizes):
    case = ones_case(cuda, sizes, tail=16 - sum(sizes))
    case = case.but(routing={argument: torch.tensor(claimed, dtype=dtype, device=cuda)})
    runs = zip([*sizes, 16 - sum(sizes)], [64, 128, 192, 0], strict=True)
    check_every_kernel(case, expected=rows_of(*runs))


@pytest.mark.parametrize("dtype", HALVES)
def test_graph_replay(cuda, dtype):
    case = ones_case(cuda, [8, 8, 8, 8], dtype=dtype)
    larger = make_case("group_gemm", cuda, skewed(300, 6000), 256, 512, dtype)
    counts = case.routing["expert_counts"]
    for kernel in every_kernel(case.problem(), without=["torch"]):
        with kernel:
            counts.fill_(8)
            case()
            graph, result = capture(case)
            larger.check(larger())
            for routing, runs in [
                ([0, 32, 0, 0], [(32, 128)]),
                ([0, 0, 0, 5], [(5, 256), (27, 0)]),
            ]:
                counts.copy_(torch.tensor(routing))
                poison(result)
                graph.replay()
                rows_of(*runs)(result)


@pytest.mark.parametrize("op", ["group_gemm", "batched_gemm"])
def test_capture_of_a_shape_not_seen_before(cuda, op):
    case = make_case(op, cuda, [11, 2, 23], 88, 1048, bias="row")
    for kernel in every_kernel(case.problem(), without=["torch"]):
        with kernel:
            graph, result = capture(case)
            poison(result)
            graph.replay()
            case.check(result)


def call_on_two_streams(cases, streams, outs):
    """The two cases write `outs` in turn, each on its own stream, and all at once."""
    cases[0]()
    hold_stream(2)
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for turn, out in enumerate(outs):
        with torch.cuda.stream(streams[turn % 2]):
            cases[turn % 2](out=out)
    torch.cuda.synchronize()


def test_shared_scratch(cuda):
    cases = [ones_case(cuda, [4096, 0]), ones_case(cuda, [0, 4096])]
    streams = [torch.cuda.Stream() for _ in cases]
    for kernel in every_kernel(cases[0].problem(), without=["torch"]):
        with kernel:
            outs = [cases[0].new_out().tensor for _ in range(8)]
            call_on_two_streams(cases, streams, outs)
            for turn, out in enumerate(outs):
                assert_equal(out, torch.full_like(out, (64, 128)[turn % 2]))


def test_shared_scratch_in_the_prenorm_gemm(cuda):
    """So few rows split K among the blocks, whose shares wait in scratch."""
    cases = [make_prenorm(cuda, 13, 24, 1024, seed=seed) for seed in (0, 1)]
    streams = [torch.cuda.Stream() for _ in cases]
    for kernel in every_kernel(cases[0].problem(), without=["torch"]):
        with kernel:
            outs = [cases[0].blanks() for _ in range(8)]
            call_on_two_streams(cases, streams, outs)
            for turn, out in enumerate(outs):
                cases[turn % 2].check(out)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_wrong_device():
    with torch.cuda.device(0):
        for card in (torch.device("cuda", 0), torch.device("cuda", 1)):
            for op in OPS:
                check_every_kernel(make_case(op, card, [3, 70], 64, 64))
            check_every_kernel(make_masked(card, [3, 70], 70, 64, 64))
            check_every_kernel(make_prenorm(card, 13, 24, 1024))
            assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(
    ("rows", "n", "k"), [(700, 264, 520), (12, 136, 4104)], ids=["many tiles", "long K"]
)
def test_run_to_run_drift(device, rows, n, k):
    case = make_case("group_gemm", device, skewed(16, rows), n, k, bias="row", tail=5)
    # On a GPU, 20 replays of 50 calls: 1,000 repeats for the host time of 50.
    on_gpu = device.type == "cuda"
    outs = case.x.new_empty(50 if on_gpu else 2, *case.out_shape)

    def repeat():
        for out in outs:
            case(out=out)

    for kernel in every_kernel(case.problem(), without=["torch"] if on_gpu else []):
        with kernel:
            first = case()
            case.check(first)
            run = capture(repeat)[0].replay if on_gpu else repeat
            for _ in range(20 if on_gpu else 1):
                poison(outs)
                run()
                assert_equal(outs, first.expand_as(outs))
