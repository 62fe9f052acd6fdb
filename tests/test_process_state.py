"""What a process's past may not change: a full card, a green context, or old bytes in scratch."""

import json
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from harness import choose, every_kernel, make_case, make_layer, skewed
from harness.cards import A100

from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.backends.native import extension
from gemm_dispatch.problem import Device

FULL_CARD = """
import sys, torch
from harness import choose, make_layer
from gemm_dispatch import available_backends

case = make_layer(torch.device("cuda"), choose(2048, 2, 8), 8, 256, 128)
case.reference
if sys.argv[1] == "warm":
    case.but(hidden=case.hidden[:1], weights=case.weights[:1], ids=case.ids[:1])()
filler, size = [], 1 << 36
while size >= 512:
    try:
        filler.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    except torch.cuda.OutOfMemoryError:
        size //= 2
for attempt in range(2):
    try:
        case()
    except torch.cuda.OutOfMemoryError:
        continue
    sys.exit("the card was not full")
del filler  # torch's allocator keeps it
case.check(case())
assert case.explain().backend == available_backends()[0] != "torch"
"""

FIRST_CALL_CAPTURED = """
import torch
from harness import capture, choose, make_layer

case = make_layer(torch.device("cuda"), choose(300, 2, 8), 8, 256, 128)
graph, result = capture(case)
graph.replay()
case.check(result)
"""


def run_in_a_new_process(script, *arguments):
    tests = Path(__file__).parent
    setup = f"import sys; sys.path[:0] = {[str(tests), str(tests.parent)]!r}\n"
    command = [sys.executable, "-c", setup + script, *arguments]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert finished.returncode == 0, finished.stderr[-3000:]


@pytest.mark.usefixtures("card_to_itself")
@pytest.mark.parametrize("start", ["cold", "warm"])
def test_a_call_that_finds_the_card_full_works_once_there_is_room(cuda, start):
    run_in_a_new_process(FULL_CARD, start)


def test_the_first_call_of_a_process_can_be_captured(cuda):
    run_in_a_new_process(FIRST_CALL_CAPTURED)


@pytest.fixture
def probes(monkeypatch):
    """An extension whose probes answer as the test says."""
    module = types.SimpleNamespace(why_not_runnable=lambda card: "")
    monkeypatch.setattr(extension, "_load", lambda: module)
    monkeypatch.setattr(torch.cuda, "device", lambda card: torch.no_grad())
    extension._lasting_failure.cache_clear()
    yield module
    extension._lasting_failure.cache_clear()


def test_a_passing_failure_disables_nothing(probes):
    def full(card):
        raise torch.cuda.OutOfMemoryError

    probes.why_not_runnable, working = full, probes.why_not_runnable
    with pytest.raises(torch.cuda.OutOfMemoryError):
        BACKENDS["hgemm"].missing(A100)
    probes.why_not_runnable = working
    assert BACKENDS["hgemm"].missing(A100) is None


def test_a_backend_is_offered_only_if_its_own_kernels_load(probes):
    probes.why_no_gemv = lambda card: "no kernel image is available"
    assert BACKENDS["hgemm"].missing(A100) is None
    assert "no kernel image" in BACKENDS["gemv"].missing(A100)
    assert "left out of this build" in BACKENDS["cutlass"].missing(A100)
    assert "--no-cache-dir" in BACKENDS["gemv"].missing(A100)


def grids_of(function, folder):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(folder / "trace.json"))
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return [event["args"]["grid"][0] for event in events if event.get("cat") == "kernel"]


def test_every_kernel_keeps_a_green_context(cuda, green_context):
    gemm = make_case("group_gemm", cuda, skewed(20, 900), 392, 512)
    layer = make_layer(cuda, choose(3, 2, 4), 4, 256, 128)
    dense = make_case("linear", cuda, [40], 256, 256)
    for case in (gemm, layer, dense):
        for kernel in every_kernel(case.problem()):
            with kernel:
                green_context.set_context()
                try:
                    result = case()
                    torch.cuda.synchronize()
                finally:
                    green_context.pop_context()
                case.check(result)


def test_a_grid_fits_the_context_of_each_call(cuda, green_context, tmp_path):
    if BACKENDS["hopper"].missing(Device.of(cuda)):
        pytest.skip("needs the hopper backend, which has one block for each multiprocessor")
    case = make_case("group_gemm", cuda, [4096] * 4, 2048, 256)
    green_context.set_context()
    try:
        (inside,) = grids_of(lambda: case(backend="hopper"), tmp_path)
    finally:
        green_context.pop_context()
    (outside,) = grids_of(lambda: case(backend="hopper"), tmp_path)
    assert 8 < inside <= 16 and outside > 100


@pytest.mark.parametrize("words", [[0xFF937FC9, 0xFFB17FA5, 7, 0], [1], [40], [0x7FFFFFFF], [0]])
def test_no_result_depends_on_what_scratch_held(cuda, words):
    case = make_case("group_gemm", cuda, skewed(150, 9000), 1032, 128)
    pattern = torch.tensor(words * (128 // len(words)), device=cuda).to(torch.int32)
    for kernel in every_kernel(case.problem(), without=["torch", "hgemm", "gemv"]):
        with kernel:
            for _ in range(3):
                blocks = [pattern.clone() for _ in range(2000)]  # all of the small free ones
                del blocks
                case.check(case())
