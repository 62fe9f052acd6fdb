"""`python -m gemm_dispatch` and the example, on the default device."""

import functools
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gemm_dispatch
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.dispatch.table import table_paths
from gemm_dispatch.problem import Device

ROOT = Path(__file__).parent.parent
pytestmark = [pytest.mark.gpu] if torch.cuda.is_available() else []


@pytest.fixture(autouse=True)
def no_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["command"])


@pytest.fixture
def wrong_last_row(monkeypatch):
    def spoilt(right, *args):
        result = right(*args)
        result[-1] += 8
        return result

    for op in (gemm_dispatch.group_gemm, gemm_dispatch.fused_moe):
        monkeypatch.setattr(gemm_dispatch, op.__name__, functools.partial(spoilt, op))


def run_package(module="gemm_dispatch"):
    with pytest.raises(SystemExit) as stop:
        runpy.run_module(module, run_name="__main__")
    return stop.value.code


def run_example():
    runpy.run_path(str(ROOT / "examples" / "moe_layer.py"), run_name="__main__")


def test_the_package_describes_itself_and_passes_its_check(capsys):
    assert run_package() == 0
    printed, device = capsys.readouterr().out, Device.current()
    for name, backend in BACKENDS.items():
        assert f"{name:<8} {backend.missing(device) or 'ready'}" in printed
    assert all(str(path) in printed for path in table_paths(device).values())
    assert device.name in printed and "OK: all" in printed


def test_the_package_fails_on_a_wrong_result(wrong_last_row, capsys):
    assert run_package() == 1
    assert re.search(r"FAILED: \d+ of \d+ elements are wrong; \[219, 0\]", capsys.readouterr().err)


def test_the_package_fails_on_an_unknown_backend(monkeypatch, capsys):
    monkeypatch.setenv("GEMM_DISPATCH_BACKEND", "fast")
    assert run_package() == 1
    assert "unknown backend 'fast' in GEMM_DISPATCH_BACKEND" in capsys.readouterr().err


def test_the_package_reports_a_corrupt_table_and_carries_on(capsys):
    table_paths(Device.current())["user table"].write_text("{")
    with pytest.warns(RuntimeWarning, match="corrupt"):
        assert run_package() == 0
    assert re.search("user table: ignored: .* is corrupt", capsys.readouterr().out)


@pytest.mark.parametrize("module", ["gemm_dispatch", "gemm_dispatch.tune", "gemm_dispatch.probe"])
def test_each_command_tells_the_version(module, capsys):
    sys.argv.append("--version")
    assert run_package(module) == 0
    assert capsys.readouterr() == (f"gemm_dispatch {gemm_dispatch.__version__}\n", "")


@pytest.mark.parametrize("words", ["tune", "tune --help", "probe -m 1", "compat 'my script.py'"])
def test_a_command_after_a_space_is_spelled_out(words, capsys):
    sys.argv += shlex.split(words)
    assert run_package() == 2
    out, err = capsys.readouterr()
    assert out == "" and f"run `python -m gemm_dispatch.{words}`" in err


@pytest.mark.parametrize(
    "words", ["", ".tune --show", ".tune --help", ".compat --help", ".probe -m 8 -n 8 -k 8"]
)
def test_a_command_leaves_quietly_when_its_reader_has(words, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", *f"gemm_dispatch{words}".split()]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, check=False)
    os.close(writer)
    assert done.returncode == 141
    assert "BrokenPipeError" not in done.stderr


def test_the_example_prints_kernels_and_times(capsys):
    run_example()
    printed = capsys.readouterr().out
    assert printed.count("matches fp32") == 2
    assert len(re.findall(r"\w+/\S+ \(.+\): [\d.]+ us; .+: [\d.]+ us", printed)) == 4


def test_the_example_notices_a_wrong_result(wrong_last_row):
    with pytest.raises(AssertionError, match="not close"):
        run_example()
