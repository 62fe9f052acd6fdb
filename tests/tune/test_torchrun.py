"""The example and the tuner, started by `torchrun`."""

import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from harness.ranks import ROOT, torchrun
from harness.versions import require_full_graphs

from gemm_dispatch.dispatch.table import table_paths
from gemm_dispatch.dispatch.table_file import read_table
from gemm_dispatch.problem import Device
from gemm_dispatch.tune import team
from gemm_dispatch.tune.cli import main

TINY = {"hidden_size": 64, "intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
on_the_default_device = pytest.mark.gpu if torch.cuda.is_available() else lambda test: test

# Each rank has a folder of its own, as on two machines, and a kernel that fails on rank 1.
SPYING_TUNER = """
import os, sys
from gemm_dispatch.tune import cli, session
from gemm_dispatch.tune.workloads import base

rank, tune = os.environ["RANK"], session.tune
os.environ["GEMM_DISPATCH_CACHE_DIR"] += "/" + rank
base.MAX_CALLS = 2

def spy(load, rows, top_k, fail):
    print(f"\\nrank {rank} tunes {load.key}, {rows}\\n", end="", flush=True)
    if rank == "1":
        fail("some/kernel", "it is wrong")
    return tune(load, rows, top_k, fail)

session.tune = spy
sys.exit(cli.main())
"""


def entries_in(path):
    return {
        (key, rows): e for key, buckets in read_table(path).items() for rows, e in buckets.items()
    }


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    return ["--model", str(tmp_path / "config.json"), "--tokens"]


@on_the_default_device
def test_the_example():
    finished = torchrun(2, ROOT / "examples" / "expert_parallel.py")
    assert finished.returncode == 0, finished.stderr
    lines = re.findall(r"rank (\d) of 2 .*: (\w+) of \d+ tokens matches", finished.stdout)
    assert sorted(lines) == [(rank, step) for rank in "01" for step in ("decode", "prefill")]


def test_the_tuner_fills_one_table_and_reports_once(tiny):
    finished = torchrun(2, "-m", "gemm_dispatch.tune", *tiny, "1", CUDA_VISIBLE_DEVICES="")
    assert finished.returncode == 0, finished.stderr
    assert len(entries_in(table_paths(Device.of(torch.device("cpu")))["user table"])) == 3
    for text in ("2 ranks: 3 entries to tune", "geometric mean", "Saved in"):
        assert finished.stdout.count(text) == 1
    assert "left" not in finished.stdout


def test_the_ranks_divide_the_shapes_when_one_is_warm_and_one_cold(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Device, "current", lambda: Device.of(torch.device("cpu")))
    monkeypatch.setattr("gemm_dispatch.tune.workloads.base.MAX_CALLS", 2)
    monkeypatch.setenv("GEMM_DISPATCH_CACHE_DIR", str(tmp_path / "0"))
    assert main([*tiny, "1"]) == 0
    monkeypatch.setenv("GEMM_DISPATCH_CACHE_DIR", str(tmp_path))
    (tmp_path / "tuner.py").write_text(SPYING_TUNER)

    finished = torchrun(2, tmp_path / "tuner.py", *tiny, "1,4", CUDA_VISIBLE_DEVICES="")
    tuned = re.findall(r"rank (\d) tunes (.*)", finished.stdout)
    assert sorted(rank for rank, _ in tuned) == list("000111"), finished.stderr
    assert len({shape for _, shape in tuned}) == 6
    first, second = (entries_in(path) for path in tmp_path.glob("[01]/*.json"))
    assert first == second and len(first) == 6
    assert finished.returncode == 1 and "Saved in" in finished.stdout
    report = r"(FAILED CHECK: some/kernel.*\n){3}These kernels were left out"
    assert re.search(report, finished.stderr)


def test_ranks_team_up_by_card_and_never_time_on_the_same_one(monkeypatch):
    """Threads stand for five ranks: two cards of one model, one of another, and two to spare."""
    store, state, cards = dist.HashStore(), threading.local(), ["A", "B", "A"]

    class Environment(dict):
        def __missing__(self, name):
            return str(state.rank)

    environment = Environment(TORCHELASTIC_RUN_ID="run", TORCHELASTIC_RESTART_COUNT="0")
    monkeypatch.setattr(team, "os", SimpleNamespace(environ=environment))
    monkeypatch.setattr(dist, "rendezvous", lambda url: iter([(store, state.rank, 5)]))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(state, "card", index))
    monkeypatch.setattr(Device, "current", lambda: Device(torch.device("cpu"), cards[state.card]))

    def rank_main(rank):
        state.rank = rank
        own = team.Team()
        return own.leads, own.pool([rank]), list(own.share(range(4))), str(own)

    with ThreadPoolExecutor(5) as threads:
        leads, pools, shares, names = zip(*threads.map(rank_main, range(5)), strict=True)
    assert leads == (True, True, False, False, False)
    assert pools == ([0, 2, 3], [1, 4], [0, 2, 3], [0, 2, 3], [1, 4])
    assert shares == ([0, 2], [0, 1, 2, 3], [1, 3], [], [])
    assert names[0] == "A, 3 ranks (1 with no card of their own stay idle)"


def test_importing_the_package_loads_no_more_of_torch_distributed():
    script = """if True:
        import sys, torch
        before = set(sys.modules)
        import gemm_dispatch
        assert "gemm_dispatch.parallel" not in sys.modules
        print(*(name for name in set(sys.modules) - before if "distributed" in name))"""
    require_full_graphs()  # older versions load torch's compiler, which does
    assert not subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).strip()
