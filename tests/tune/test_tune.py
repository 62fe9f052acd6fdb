"""The search and the command."""

import functools
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gemm_dispatch import explain, gemm, group_gemm
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.backends.torch_ops import gemm as torch_gemm
from gemm_dispatch.dispatch.candidates import automatic_candidates
from gemm_dispatch.dispatch.resolver import resolve
from gemm_dispatch.dispatch.table import table_paths
from gemm_dispatch.dispatch.table_file import Entry, Timing, read_table
from gemm_dispatch.dispatch.table_key import Key
from gemm_dispatch.problem import Device
from gemm_dispatch.tune import cli, host_memory, search, session
from gemm_dispatch.tune.cli import main
from gemm_dispatch.tune.jobs import Job
from gemm_dispatch.tune.store import Store
from gemm_dispatch.tune.timer import measure
from gemm_dispatch.tune.workloads.gemm import GemmWorkload
from gemm_dispatch.tune.workloads.routing import lopsided_counts

CPU = Device.of(torch.device("cpu"))
TINY = {"hidden_size": 64, "intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}


def entries(device=CPU):
    table = read_table(table_paths(device)["user table"])
    return [Entry.from_json(stored) for buckets in table.values() for stored in buckets.values()]


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(Device, "current", lambda: CPU)
    monkeypatch.setattr("gemm_dispatch.tune.workloads.base.MAX_CALLS", 2)


@pytest.fixture
def tiny(on_cpu, tmp_path):
    """Arguments that tune four entries for GEMMs, then two for the layer."""
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    return ["--model", str(tmp_path / "config.json"), "--tokens", "1,4"]


def raise_on_call(monkeypatch, number, error):
    calls = []

    def tune(*args):
        calls.append(args)
        if len(calls) == number:
            raise error
        return search.tune(*args)

    monkeypatch.setattr(session, "tune", tune)


def test_the_heuristic_stays_unless_clearly_beaten_under_every_routing():
    times = {
        "heuristic": (100, 100),
        "tie": (98, 98),
        "good": (96, 96),
        "bad when skewed": (50, 110),
        "best": (80, 101),
    }
    assert search.challengers(times, "heuristic") == ["best", "good"]


@pytest.mark.parametrize(("lopsided_us", "wins"), [(100, True), (150, False)])
def test_a_winner_must_cope_with_lopsided_routing(on_cpu, monkeypatch, lopsided_us, wins):
    times = {"torch/direct": [100, 100], "torch/swapped": [50, 50]}
    monkeypatch.setattr(search, "_race", lambda *_: (times | {"torch": [1, 1]}, list(times)))
    lopsided = {"torch/direct": 100, "torch/swapped": lopsided_us}
    monkeypatch.setattr(search, "measure", lambda *_, **__: lopsided)
    workload = GemmWorkload(Key("group_gemm", "float32", 4, 8, 8), CPU.handle)
    entry = search.tune(workload, 64, 2, pytest.fail)
    assert entry.timings[0].kernel == ("torch/swapped" if wins else "torch/direct")
    assert entry.heuristic_over_best == pytest.approx(2)


def test_a_fresh_process_picks_up_the_winner(tiny, monkeypatch, capsys):
    def slowly(strategy, *args):
        for _ in range(20):
            strategy(*args)

    for name in ("direct", "widened"):
        slow = functools.partial(slowly, torch_gemm._STRATEGIES[name])
        monkeypatch.setitem(torch_gemm._STRATEGIES, name, slow)
    assert main(tiny) == 0
    out, err = capsys.readouterr()
    assert out.count("torch/swapped") == 4
    assert "over torch" in out and str(table_paths(CPU)["user table"]) in out
    assert "6/6" in err
    script = (
        "import torch, gemm_dispatch as g; w = torch.ones(4, 32, 64).bfloat16();"
        "e = g.explain(g.group_gemm, w[0, :8], w, [8, 0, 0, 0]); print(e.kernel, e.source)"
    )
    fresh = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2])
    assert fresh.decode().strip() == "torch/swapped user table"


def test_ctrl_c_keeps_finished_entries_and_the_next_run_resumes(tiny, monkeypatch, capsys):
    raise_on_call(monkeypatch, 4, KeyboardInterrupt)
    assert main(tiny) == 130
    finished = entries()
    assert len(finished) == 3
    assert main(tiny) == 0
    assert "3 entries to tune, 3 already done" in capsys.readouterr().out
    assert len(entries()) == 6 and set(finished) < set(entries())


def test_stale_entries_and_forced_ones_are_tuned_again(tiny, monkeypatch, capsys):
    main(tiny)
    main([*tiny, "--force"])
    (gemms,) = (family for family in BACKENDS["torch"].families if family.kind == "gemm")
    monkeypatch.setattr(gemms, "revisions", {None: 99})  # and so its layers' too
    main(tiny)
    assert capsys.readouterr().out.count("6 entries to tune") == 3
    assert {entry.timings[0].revision for entry in entries()} == {99}


@pytest.mark.parametrize(("kind", "stale"), [("composed", 2), ("prenorm", 0)])
def test_a_revision_spares_other_families_and_formats(tiny, monkeypatch, capsys, kind, stale):
    words = [*tiny, "--format", "none", "int4-g32"]
    main(words)
    (family,) = (family for family in BACKENDS["torch"].families if family.kind == kind)
    monkeypatch.setattr(family, "revisions", {"int4": 99})
    main(words)
    assert f": {stale} entries to tune, {12 - stale} already done" in capsys.readouterr().out
    assert [entry.timings[0].revision for entry in entries()].count(99) == stale


def test_running_out_of_memory_skips_one_entry(tiny, monkeypatch, capsys):
    raise_on_call(monkeypatch, 2, torch.cuda.OutOfMemoryError)
    assert main(tiny) == 0
    assert "K=64, 8 rows: it does not fit in memory" in capsys.readouterr().err
    assert len(entries()) == 5


def test_a_shape_beyond_host_memory_is_never_allocated(on_cpu, tmp_path, capsys):
    huge = TINY | {"hidden_size": 2**20, "intermediate_size": 2**20}
    (tmp_path / "config.json").write_text(json.dumps(huge))
    assert main(["--model", str(tmp_path), "--tokens", "1"]) == 1
    assert "3 entries were skipped" in capsys.readouterr().out


@pytest.mark.parametrize("where", ["operands", "kernel"])
def test_an_allocation_that_the_estimate_missed_is_skipped(tiny, monkeypatch, capsys, where):
    def too_much(*_):
        torch.empty(2**60, dtype=torch.uint8)

    if where == "kernel":
        monkeypatch.setitem(torch_gemm._STRATEGIES, "direct", too_much)
    else:
        monkeypatch.setattr(GemmWorkload, "calls", too_much)
    main(tiny)
    out, err = capsys.readouterr()
    assert "K=64, 8 rows: it does not fit in memory" in err and "FAILED CHECK" not in err
    assert "entries were skipped" in out


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux grants what it cannot hold")
def test_more_than_is_free_is_refused_before_it_is_touched(tiny, monkeypatch, capsys):
    def greedy(*_):
        torch.empty(2**30, dtype=torch.uint8)

    monkeypatch.setattr(host_memory, "_free_bytes", lambda: 2**29)
    monkeypatch.setattr(session, "tune", greedy)
    assert main(tiny) == 1
    assert "6 entries were skipped" in capsys.readouterr().out
    torch.empty(2**30, dtype=torch.uint8)  # the limit is lifted


def test_other_errors_do_not_pass_for_a_lack_of_memory(tiny, monkeypatch):
    raise_on_call(monkeypatch, 1, RuntimeError("something else"))
    with pytest.raises(RuntimeError, match="something else"):
        main(tiny)


def test_wrong_kernels_are_reported_and_left_out(tiny, monkeypatch, capsys):
    monkeypatch.setitem(torch_gemm._STRATEGIES, "direct", lambda *_: None)
    monkeypatch.setitem(torch_gemm._STRATEGIES, "swapped", lambda x, *_: x.view(7, 7))
    assert main(tiny) == 1
    err = capsys.readouterr().err
    assert "FAILED CHECK: torch/direct" in err and "FAILED CHECK: torch/swapped" in err
    stored = [[timing.kernel for timing in entry.timings] for entry in entries()]
    assert stored == [["torch/composed_widened+widened"]] * 2 + [["torch/widened"]] * 4


def test_the_default_set_stops_at_its_deadline(on_cpu, monkeypatch, capsys):
    monkeypatch.setattr(cli, "_DEFAULT_SET_SECONDS", -1)
    main([])
    assert "21 entries are left" in capsys.readouterr().out


def test_a_forced_run_has_no_deadline_since_it_cannot_resume(on_cpu, monkeypatch):
    limits = []
    monkeypatch.setattr(cli.Session, "run", lambda self, jobs, seconds: limits.append(seconds))
    main([])
    main(["--force"])
    assert limits == [120, float("inf")]


@pytest.mark.parametrize(("dtype", "is_done"), [("float64", True), ("float32", False)])
def test_beside_kernels_torch_finishes_only_what_none_of_them_takes(monkeypatch, dtype, is_done):
    monkeypatch.setattr(session.BACKENDS["hgemm"], "missing", lambda device: None)
    job, store = Job(Key("group_gemm", dtype, 4, 8, 8), 8), Store(CPU)
    store.add(job.key, job.rows, Entry((Timing("torch/direct", 1, 1),), "torch/direct", 1))
    assert session.Session(SimpleNamespace(device=CPU), store).is_done(job) is is_done


def test_from_misses(on_cpu, monkeypatch, capsys):
    assert main(["--from-misses"]) == 0
    assert "GEMM_DISPATCH_RECORD_MISSES=1" in capsys.readouterr().out
    monkeypatch.setenv("GEMM_DISPATCH_RECORD_MISSES", "1")
    calls = [
        (group_gemm, torch.ones(9, 8), torch.ones(2, 8, 8).mT, [4, 5]),
        (gemm, torch.ones(1, 33).half(), torch.ones(33, 7).half()),
    ]
    for op, *args in calls:
        op(*args)
    assert main(["--from-misses"]) == 0
    assert [explain(*call).source for call in calls] == ["user table"] * 2


def test_show(tiny, capsys):
    main([*tiny, "--dtype", "fp32", "--tp", "2", "--ep", "2"])
    capsys.readouterr()
    assert main(["--show"]) == 0
    out = capsys.readouterr().out
    assert "6 entries" in out and "group_gemm float32 E=2 N=16 K=64" in out


@pytest.mark.parametrize("content", ["{", '{"format": 2}'])
def test_a_bad_table_is_not_overwritten(tiny, capsys, content):
    path = table_paths(CPU)["user table"]
    path.write_text(content)
    assert main(tiny) == main(["--show"]) == 2
    assert capsys.readouterr().err.count(f"error: {path}") == 2
    assert path.read_text() == content


def test_an_unwritable_folder_is_found_before_any_work(tiny, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("GEMM_DISPATCH_CACHE_DIR", str(tmp_path / "config.json" / "tables"))
    assert main(tiny) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.startswith("error: cannot write to") and err.count("\n") == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--model mixtrall", "qwen3-30b"),
        ("--model mixtral --ep 3", "--ep 3 does not divide"),
        ("--tp 0", "whole number"),
        ("--tokens 1,024", "got '024'"),
        ("--dtype int8", "invalid choice"),
        ("--from-misses --tp 2", "do not apply"),
    ],
)
def test_bad_arguments(on_cpu, capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(words.split()))
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_tuning_on_a_gpu(cuda, dtype):
    assert main(["--model", "granite-1b", "--tokens", "1,512", "--dtype", dtype]) == 0
    tuned = entries(Device.of(cuda))
    assert len(tuned) == 6
    assert all(1 < entry.timings[0].microseconds < 5 * entry.torch_us for entry in tuned)


@pytest.mark.parametrize("tuned_here", [False, True], ids=["as shipped", "tuned here"])
def test_tuned_on_the_wrong_routing(cuda, tuned_here):
    if tuned_here:
        assert main(["--model", "qwen3-30b", "--tokens", "512"]) == 0
    workload = GemmWorkload(Key("group_gemm", "bfloat16", 128, 1536, 2048), cuda)
    calls = workload.calls_with(lopsided_counts(4096, 128))
    problem = calls[0].problem()
    if (choice := resolve(problem)).match is None and not tuned_here:
        pytest.skip("no table is shipped for this card")
    candidates = {"tuned": choice.candidate, "untuned": automatic_candidates(problem)[0]}
    contestants = {
        name: [functools.partial(candidate.prepare(problem), *call) for call in calls]
        for name, candidate in candidates.items()
    }
    times = measure(contestants, cuda)
    assert times["tuned"] <= 1.08 * times["untuned"]  # the tuner's margin, and timing noise
