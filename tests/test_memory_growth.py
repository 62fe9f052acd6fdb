"""A server's life: calls whose shapes keep changing. `--calls` sets how many."""

import collections
import functools
import gc
import itertools
import math
import mmap
import statistics
import sys
from pathlib import Path

import pytest
import torch
from harness import choose

from gemm_dispatch import formats, fused_moe, group_gemm, linear, quantize, route
from gemm_dispatch.backends.layer.fused import plan_gemms
from gemm_dispatch.backends.native.shapes import native_layout
from gemm_dispatch.backends.steps.quantize import plan_quantizer
from gemm_dispatch.dispatch import plans
from gemm_dispatch.ops import route as routing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

EXPERTS, MOST_ROWS, MOST_K, N = 4, 1021, 8 * 31, 32
SHAPES_IN_USE, STRETCHES = 20, 10
# What a stretch may add. Its own sample is six objects, and cuBLASLt keeps a bounded cache.
NOISE = {"Python objects": 6, "host bytes": 2**20}


def new_shapes(device):
    """Calls of each op in turn, none with a shape that has been seen before."""
    # oneDNN would keep a kernel for each of a CPU's last thousand 16-bit shapes.
    like = {"dtype": torch.bfloat16 if device.type == "cuda" else torch.float32, "device": device}
    all_x, all_w = (
        torch.randn(MOST_ROWS, MOST_K, **like),
        torch.randn(EXPERTS, 2 * N, MOST_K, **like),
    )
    all_w2, int8 = torch.randn(EXPERTS, MOST_K, N, **like), quantize(all_w[..., :64], "int8")
    all_ids = choose(MOST_ROWS, 2, EXPERTS).to(device)
    all_weights = torch.rand(MOST_ROWS, 2, device=device)
    for turn in itertools.count():
        rows, k = 1 + 389 * turn % MOST_ROWS, 8 + 8 * turn % MOST_K
        x, w = all_x[:rows, :k], all_w[..., :k]
        counts = torch.tensor([rows // 2, 0, rows // 3, rows // 7], device=device)
        yield functools.partial(group_gemm, x, w, counts)
        yield functools.partial(group_gemm, all_x[:rows, :64], int8, counts)
        yield functools.partial(linear, x, w[0])
        yield functools.partial(route, x, 2)
        yield functools.partial(fused_moe, x, w, all_w2[:, :k], all_weights[:rows], all_ids[:rows])


def empty_bounded_caches():
    """What they hold at the moment is noise."""
    assert all(len(cache) <= cache.capacity for cache in (plans._plans, routing._routers))
    for cached in (plan_gemms, plan_quantizer, native_layout, formats._few_rows):
        assert cached.cache_info().maxsize
    plans.forget_plans()
    native_layout.cache_clear()
    formats._few_rows.cache_clear()
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()


def memory_in_use(device):
    empty_bounded_caches()
    gc.collect()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    used = {
        "Python objects": sys.getallocatedblocks(),
        "host bytes": resident_pages * mmap.PAGESIZE,
    }
    if device.type == "cuda":
        torch.cuda.synchronize()
        used["bytes from torch's allocator"] = torch.cuda.memory_allocated()
        used["bytes of the card"] = -torch.cuda.mem_get_info()[0]
    return used


def leaks(device, calls):
    """What grows in three stretches of four. Loading a kernel is a step, and a leak a slope.

    The card's free memory counts every process, so no other may be using it.
    """
    shapes, samples = new_shapes(device), []
    in_use = collections.deque(itertools.islice(shapes, SHAPES_IN_USE), SHAPES_IN_USE)
    for _ in range(STRETCHES):
        for _ in range(math.ceil(calls / STRETCHES / SHAPES_IN_USE)):
            in_use.append(next(shapes))
            for call in in_use:
                call()
        samples.append(memory_in_use(device))
    growth = {
        name: statistics.quantiles(b[name] - a[name] for a, b in itertools.pairwise(samples))[0]
        for name in samples[0]
    }
    return {name: amount for name, amount in growth.items() if amount > NOISE.get(name, 0)}


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    """So that even a short run evicts."""
    empty_bounded_caches()
    monkeypatch.setattr(plans._plans, "capacity", SHAPES_IN_USE + 2)
    monkeypatch.setattr(routing._routers, "capacity", SHAPES_IN_USE // 4)
    gc.freeze()  # or each collection would walk all of torch
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("card_to_itself")
def test_changing_shapes_leak_nothing(device, pytestconfig):
    assert leaks(device, pytestconfig.getoption("calls")) == {}


def test_a_leak_would_show(monkeypatch):
    kept = []
    monkeypatch.setattr(plans, "record_miss", kept.append)
    assert "Python objects" in leaks(torch.device("cpu"), 1000)
