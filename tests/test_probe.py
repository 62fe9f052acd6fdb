"""`python -m gemm_dispatch.probe`."""

import json
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from harness import ixformer
from torch.autograd import DeviceType

import gemm_dispatch
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.probe import launches, report, trial
from gemm_dispatch.probe.cli import main
from gemm_dispatch.probe.entrants import GROUPED, LOOP, ONE_MM, Entrant
from gemm_dispatch.probe.launches import Launch
from gemm_dispatch.problem import Device
from gemm_dispatch.tune import timer
from gemm_dispatch.tune.jobs.shapes import Shape
from gemm_dispatch.tune.workloads import base

SMALL = ["-m", "5", "-n", "48", "-k", "64", "--experts", "3"]
CPU = torch.device("cpu")


@pytest.fixture
def probe(device, monkeypatch, capsys):
    monkeypatch.setattr(Device, "current", lambda: Device.of(device))
    monkeypatch.setattr(base, "MAX_CALLS", 2)
    monkeypatch.setattr(timer, "MIN_LAP_US", 1)
    monkeypatch.setattr(trial, "SLOW_ROUND_US", 1e9)

    def run(*words, status=0):
        assert main([*SMALL, *words]) == status
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in words else printed

    return run


def by_name(section):
    return {result["name"]: result for result in section["results"]}


def test_every_call_is_timed_and_profiled_or_explained(probe, device):
    found = probe("--json")
    matmul, decode = by_name(found["matmul"]), by_name(found["moe_decode"])
    assert list(matmul)[:3] == ["torch.matmul", "torch.mm", "F.linear"]
    assert list(decode) == [LOOP, ONE_MM, GROUPED]
    for backend in BACKENDS:
        name = f'linear(backend="{backend}")'
        if name in matmul:
            assert matmul[name]["kernel"].startswith(f"{backend}/")
        else:
            assert {name, f"backend {backend}"} & set(found["matmul"]["absent"])
    for result in (matmul | decode).values():
        assert result["eager_us"] > 0 and result["error"] is None
        assert result["launches"], result["launches_note"]
    assert (decode[LOOP]["graph_us"] is not None) == (device.type == "cuda")
    assert sum(launch["count"] for launch in decode[LOOP]["launches"]) >= 3


def test_the_tables_show_each_figure_in_its_column(probe, device, monkeypatch):
    def measure(calls, device, eager):
        times = {LOOP: 100, ONE_MM: 10, GROUPED: 16, "F.linear": 2}
        return {name: times.get(name, 50) / (1 if eager else 2) for name in calls}

    monkeypatch.setattr(trial, "measure", measure)
    printed, graph = probe(), device.type == "cuda"
    assert "host's time is included" in printed and "Fastest eager: F.linear" in printed
    assert re.search(rf"^torch.mm +\[K, N\] +50.0{' +25.0' * graph}$", printed, re.MULTILINE)
    assert re.search(rf"^{LOOP} +30.0{' +15.0' * graph}$", printed, re.MULTILINE)
    assert re.search(rf"^{GROUPED} +2.0\b", printed, re.MULTILINE)


def test_a_slow_cpu_runs_each_call_once(probe, device, monkeypatch):
    monkeypatch.setattr(trial, "SLOW_ROUND_US", 0)
    assert ("a single, first call" in probe()) == (device == CPU)


@pytest.mark.parametrize("version", ["OLD", "NEW"])
def test_ixformer_joins_in(probe, tmp_path, version):
    files = dict(getattr(ixformer, version))
    files["__init__.py"] = re.sub(r"(?m)^ {8}", "", files["__init__.py"]) + "\nprint('hello')"
    with ixformer.installed(tmp_path, files):
        results = by_name(probe("--json")["matmul"])
    for result in (results["ixformer.matmul"], results["ixformer.linear"]):
        assert result["eager_us"] > 0 and result["graph_us"] is result["error"] is None


def test_a_broken_ixformer_is_explained(probe, tmp_path):
    with ixformer.installed(tmp_path, {"__init__.py": "raise OSError('no driver')"}):
        assert "ixformer.linear: ixformer does not import: OSError: no driver" in probe()


def test_wrong_and_failing_calls_are_marked_and_never_win(probe, monkeypatch):
    def refuse(*_):
        raise RuntimeError("not implemented for 'Half'")

    monkeypatch.setattr(torch, "matmul", refuse)
    monkeypatch.setattr(gemm_dispatch, "group_gemm", lambda x, *_, **__: x[:, :48] * 0)
    found = probe("--json", status=1)
    decode = found["moe_decode"]
    assert by_name(found["matmul"])["torch.matmul"]["error"] == "not implemented for 'Half'"
    assert by_name(decode)[GROUPED]["error"].startswith("wrong result: out[")
    assert GROUPED not in decode["fastest"].values()
    assert decode["overhead_per_expert"][GROUPED] == {"eager_us": None, "graph_us": None}


def test_only_device_events_count_as_kernels():
    def event(name, kind, start):
        return SimpleNamespace(name=name, device_type=kind, time_range=SimpleNamespace(start=start))

    host, card = DeviceType.CPU, DeviceType.CUDA
    events = [event("sum", card, 3), event("aten::mm", host, 0), event("cudaLaunchKernel", host, 1)]
    events += [event("gemm", card, 2), event("gemm", card, 4)]
    assert launches.launches_in(events, is_cuda=True) == [Launch("gemm", 2), Launch("sum", 1)]


def test_a_profiler_that_sees_no_kernels_is_reported(monkeypatch):
    monkeypatch.setattr(launches, "launches_in", lambda *_: [])
    result = trial.Result(LOOP, "", None, eager_us=9.0, graph_us=4.0)
    trial._list_kernels(Entrant(LOOP, "", [lambda: None]), result, CPU)
    section, card = trial.Section([result], {}), Device(torch.device("cuda"), "Some card")
    printed = report.text(report.document(card, Shape(1, 1, 1), section, section))
    assert result.launches is None
    assert f"  {LOOP}\n    the profiler recorded no device kernels" in printed
    assert re.search(rf"eager us +graph us.*\n{LOOP} +9.0 +4.0", printed)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-m 0", "whole number"),
        ("--dtype int8", "invalid choice"),
        ("-n 1000000 -k 1000000", "too large"),
        ("-m 16000000 -n 4096 -k 4096", "does not fit in the memory"),
    ],
)
def test_bad_arguments(capsys, monkeypatch, words, message):
    monkeypatch.setattr(Device, "current", lambda: Device.of(CPU))
    monkeypatch.setattr("gemm_dispatch.tune.host_memory._free_bytes", lambda: 1 << 30)
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(words.split()))
    assert message in capsys.readouterr().err


def test_an_unknown_forced_backend(capsys, monkeypatch):
    monkeypatch.setenv("GEMM_DISPATCH_BACKEND", "fast")
    assert main(SMALL) == 2
    assert "unknown backend 'fast'" in capsys.readouterr().err
