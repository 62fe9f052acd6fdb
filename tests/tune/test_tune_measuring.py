"""The parts that the tuner and the benchmarks measure with."""

import functools
import time

import pytest
import torch
from harness.examples import seeded
from hypothesis import given, settings
from hypothesis import strategies as st

from gemm_dispatch.dispatch.resolver import resolve
from gemm_dispatch.dispatch.table_key import Key
from gemm_dispatch.tune.timer import MIN_LAP_US, Race, measure
from gemm_dispatch.tune.workloads import reference
from gemm_dispatch.tune.workloads.gemm import GemmWorkload
from gemm_dispatch.tune.workloads.reference import Reference
from gemm_dispatch.tune.workloads.routing import lopsided_counts, sample_counts

CPU = torch.device("cpu")
layouts = st.sampled_from(["row", "col", "strided"])
sizes = st.integers(2, 40)


@settings(seeded, max_examples=60)
@given(st.sampled_from(["uniform", "skewed"]), st.integers(1, 500), sizes, st.integers(1, 8))
def test_counts_are_those_of_a_top_k_router(routing, rows, experts, top_k):
    top_k = min(top_k, experts)
    counts = sample_counts(routing, rows, experts, top_k, samples=3)
    assert counts.sum(1).tolist() == [rows] * 3
    assert counts.max() <= -(-rows // top_k)
    assert counts.equal(sample_counts(routing, rows, experts, top_k, samples=3))


def test_routing_is_uneven_and_skew_is_more_so(device):
    uniform, skewed = (
        sample_counts(routing, 4096, 128, 8, samples=4, device=device)
        for routing in ("uniform", "skewed")
    )
    assert 32 < uniform.max() < 64 < 256 < skewed.max()
    assert len(set(skewed.argmax(1).tolist())) > 1
    assert lopsided_counts(4096, 128).tolist() == [[3969] + [1] * 127]


@settings(seeded, max_examples=60)
@given(
    st.builds(
        Key,
        st.sampled_from(["group_gemm", "batched_gemm"]),
        st.sampled_from(["bfloat16", "float16", "float32"]),
        st.integers(1, 5),
        sizes,
        sizes,
        layouts,
        layouts,
        layouts,
        st.sampled_from([4, 8, 16]),
        st.booleans(),
    ),
    sizes,
)
def test_a_workload_has_its_key_and_right_results_pass(key, rows):
    call = GemmWorkload(key, CPU).calls(rows)[0]
    problem = call.problem()
    assert (Key.of(problem), problem.rows) == (key, rows)
    assert Reference(call).check(lambda: resolve(problem).candidate.prepare(problem)(*call)) is None
    result = call.baseline()()
    assert Reference(call, strict=False).mismatch(result.view(call.out.shape)) is None


def test_calls_read_several_times_the_cache(monkeypatch):
    monkeypatch.setattr("gemm_dispatch.tune.timer._ASSUMED_CACHE_BYTES", 1 << 16)
    workload = GemmWorkload(Key("group_gemm", "bfloat16", 16, 64, 64), CPU)
    calls = workload.calls(2, "skewed", top_k=2)
    read = {call.w[e].data_ptr() for call in calls for e in call.counts.nonzero().flatten()}
    assert len(read) * 64 * 64 * 2 >= 3 << 16
    assert workload.calls(500)[0].w is calls[0].w


def exact(call, terms=slice(None)):
    experts = torch.repeat_interleave(call.counts)
    return torch.einsum("tk,tnk->tn", call.x[:, terms].double(), call.w[experts, :, terms].double())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_check_finds_small_faults(device, dtype, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK_ELEMENTS", 600)
    call = GemmWorkload(Key("group_gemm", dtype, 3, 40, 256), device).calls(50)[0]
    check, right = Reference(call), exact(call).to(call.out.dtype)
    assert check.check(lambda: call.out.copy_(right)) is None
    assert "out[0, 0] is nan" in check.check(lambda: None)
    assert "shape" in check.mismatch(right[1:])
    one_off = right.clone()
    one_off[49, 39] += 0.03
    assert "out[49, 39]" in check.mismatch(one_off)
    assert check.mismatch(exact(call, slice(1, None)).to(right.dtype))
    if dtype != "float32":
        halves = [exact(call, terms).to(right.dtype) for terms in (slice(128), slice(128, None))]
        assert check.mismatch(sum(halves))
        assert Reference(call, strict=False).mismatch(sum(halves)) is None


def test_the_timer_interleaves_and_takes_the_median_per_call(monkeypatch):
    clock, log = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def call(name, us):
        log.append(name)
        clock[0] += us * 1e-6 * (100 if name == "long" and log.count(name) == 4 else 1)

    contestants = {
        "short": [functools.partial(call, "short", us) for us in (5, 15)],
        "long": [functools.partial(call, "long", 5000)],
    }
    assert measure(contestants, CPU, rounds=5) == pytest.approx({"short": 10, "long": 5000})
    assert log.count("long") == 3 + 5
    assert log.count("short") >= 5 * MIN_LAP_US / 10
    assert "long" in log[-60:] and "short" in log[-60:]


@pytest.mark.parametrize("us", [10, 5000])
@pytest.mark.parametrize("held_up", [1, 2, 3, 60])
def test_one_stall_does_not_spoil_a_first_look(monkeypatch, us, held_up):
    laps = []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(laps) / 1e6)
    calls = [lambda: laps.append(us + 30_000 * (len(laps) == held_up))]
    assert Race({"only": calls}, CPU).first_look == pytest.approx({"only": us})


@pytest.mark.usefixtures("card_to_itself")
def test_graphs_time_the_gpu_and_eager_mode_the_host_too(cuda):
    def spin(cycles):
        time.sleep(1e-3)
        torch.cuda._sleep(cycles)

    cycles = {"short": 40_000, "long": 4_000_000, "eager": 40_000}
    calls = {name: [functools.partial(spin, count)] for name, count in cycles.items()}
    times = measure(calls, cuda, eager=["eager"])
    assert 70 < times["long"] / times["short"] < 130
    assert times["short"] < 100 < 900 < times["eager"]
