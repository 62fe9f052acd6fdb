"""Ordering and independence: streams, graphs, threads and overlapping launches."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import OPS, capture, every_kernel, hold_stream, make_case, poison, skewed
from harness.ordering import SYNCING, SlowCopy, check_back_to_back, returns_while_the_stream_is_busy

from gemm_dispatch.dispatch.plans import forget_plans

SIZES = [5, 0, 70, 1, 19]


@pytest.mark.parametrize("op", ["group_gemm", "batched_gemm"])
def test_a_call_never_waits_for_the_device(cuda, op):
    case = make_case(op, cuda, SIZES, 72, 1032, bias="row")

    def plan_and_run():
        forget_plans()
        case()

    for kernel in every_kernel(case.problem(), without=SYNCING):
        with kernel:
            case()  # CUDA itself may wait while it loads a kernel
            # A busy host can miss the window, but a call that waits misses it every time.
            assert any(returns_while_the_stream_is_busy(plan_and_run) for _ in range(8))


@pytest.mark.parametrize("op", OPS)
def test_runs_on_the_current_stream(cuda, op):
    ready = make_case(op, cuda, SIZES, 72, 136)
    late, stream = ready.but(x=ready.x.clone()), torch.cuda.Stream()
    for kernel in every_kernel(late.problem()):
        with kernel:
            poison(late.x)
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                hold_stream(1)
                late.x.copy_(ready.x)
                ready.check(late())


@pytest.mark.parametrize("argument", ["expert_counts", "offsets"])
def test_a_graph_follows_new_routing(cuda, argument):
    filled = make_case("group_gemm", cuda, [25] * 24, 136, 264, bias="row")
    routing = torch.zeros(24, dtype=torch.int32, device=cuda)
    captured = filled.but(routing={argument: routing})
    replays = [filled.but(sizes=s) for s in (skewed(24, 600), skewed(24, 9, seed=1), [0] * 24)]
    for kernel in every_kernel(captured.problem(), without=SYNCING):
        with kernel:
            graph, result = capture(captured)
            for case in replays:
                counts = torch.tensor(case.sizes)
                routing.copy_(counts.cumsum(0) if argument == "offsets" else counts)
                poison(result)
                graph.replay()
                case.check(result)


def test_host_counts_are_read_before_the_call_returns(cuda):
    counts = torch.empty(len(SIZES), dtype=torch.int64).pin_memory()
    case = make_case("group_gemm", cuda, SIZES, 72, 136).but(routing={"expert_counts": counts})
    for kernel in every_kernel(case.problem(), without=SYNCING):
        with kernel:
            counts.copy_(torch.tensor(SIZES))
            graph, replayed = capture(case)
            hold_stream(1)
            eager = case()
            counts.zero_()
            poison(replayed)
            graph.replay()
            case.check(eager)
            case.check(replayed)


@pytest.mark.parametrize("op", ["group_gemm", "batched_gemm"])
def test_threads_share_a_plan(device, op):
    cases = [make_case(op, device, SIZES, 72, 1032, bias="row", seed=seed) for seed in range(3)]
    together = threading.Barrier(len(cases), timeout=60)

    def work(case):
        # The first thread's call is its first use of CUDA; the others have their own streams.
        own_stream = device.type == "cuda" and case is not cases[0]
        together.wait()
        if not own_stream:
            return [case() for _ in range(3)]
        with torch.cuda.stream(torch.cuda.Stream()):
            return [case() for _ in range(3)]

    def settle():
        if device.type == "cuda":
            torch.cuda.synchronize()

    for kernel in every_kernel(cases[0].problem()):
        with kernel, ThreadPoolExecutor(len(cases)) as pool:
            settle()
            results = list(pool.map(work, cases))
            settle()
            for case, repeats in zip(cases, results, strict=True):
                for result in repeats:
                    case.check(result)


# With programmatic dependent launch, a kernel starts while the one before it is still running.


def chain_case(device):
    sizes = [3, 0, 9, 1] + [0] * 27 + [2]  # 32 int32 counts fill one row of a SlowCopy
    case = make_case("group_gemm", device, sizes, 64, 64, torch.float16, bias="row")
    case.w.nan_to_num_()
    return case


def operand_of(case, name):
    return case.routing[name] if name == "expert_counts" else getattr(case, name)


@pytest.mark.parametrize("writer", ["torch", "ours", "ours, then an idle call"])
@pytest.mark.parametrize("written", ["x", "w", "bias", "expert_counts"])
def test_the_previous_kernel_may_write_any_input(cuda, written, writer):
    case = chain_case(cuda)
    case.check(case())  # fixes the reference before any input is spoilt
    target = operand_of(case, written)
    source = target.clone()
    write = (
        (lambda: torch.mul(source, 1, out=target))
        if writer == "torch"
        else SlowCopy(source, target)
    )
    # A kernel with next to no work must still not let its successor overtake its predecessor.
    idle = make_case("group_gemm", cuda, [0], 8, 8, torch.float16, tail=1)

    def chain():
        write()
        if writer.endswith("idle call"):
            idle()
        return case()

    check_back_to_back(case, lambda: poison(target), chain)


def test_the_next_kernel_may_overwrite_an_input(cuda):
    case = make_case("group_gemm", cuda, [6], 64, 16384, torch.float16)
    case.check(case())
    read_last = case.x[:, -64:]
    original = read_last.clone()
    # No expert owns these rows, so the kernel has nothing to do but store zeros.
    eraser = make_case("group_gemm", cuda, [0], 64, 64, torch.float16, tail=6)

    def chain():
        result = case()
        eraser(out=read_last)
        return result

    check_back_to_back(case, lambda: read_last.copy_(original), chain)


def test_the_last_kernel_to_write_an_output_wins(cuda):
    slow = make_case("group_gemm", cuda, [6], 64, 16384, torch.float16)
    quick = make_case("group_gemm", cuda, [2], 64, 64, torch.float16, tail=4)
    check_back_to_back(quick, lambda: None, lambda: quick(out=slow()))
