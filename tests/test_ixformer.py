"""The `ixformer` backend, on stand-ins for the package."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import HALVES, make_case
from harness.ixformer import NEW, OLD, installed, write_package

import gemm_dispatch
from gemm_dispatch import available_backends, get_backend
from gemm_dispatch.backends import BACKENDS, ixformer
from gemm_dispatch.dispatch.plans import forget_plans
from gemm_dispatch.dispatch.table import forget_tables
from gemm_dispatch.dispatch.table_file import Entry, Timing
from gemm_dispatch.dispatch.table_key import Key
from gemm_dispatch.problem import Device
from gemm_dispatch.tune import search
from gemm_dispatch.tune.store import Store
from gemm_dispatch.tune.workloads.gemm import GemmWorkload

pytestmark = [pytest.mark.gpu] if torch.cuda.is_available() else []
FP16 = torch.float16


@pytest.fixture
def here():
    return Device.current()


@pytest.fixture
def package(tmp_path):
    with installed(tmp_path, NEW):
        yield


@pytest.mark.parametrize("files", [NEW, OLD], ids=["new", "old"])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(("w", "bias"), [("row", None), ("row", "row"), ("col", None)])
def test_forced_calls_are_right(here, files, dtype, rows, w, bias, tmp_path):
    with installed(tmp_path, files):
        case = make_case("gemm", here.handle, [rows], 24, 40, dtype, w=w, bias=bias)
        out = case.new_out("col_odd")
        case(out=out.tensor, backend="ixformer")
        case.check(out.take())
        x, weight = case.x[None], torch.nn.Parameter(case.w)
        with torch.no_grad():
            case.check(gemm_dispatch.linear(x, weight, case.bias, backend="ixformer")[0])


@pytest.mark.parametrize(
    ("op", "options", "reason"),
    [
        ("group_gemm", {}, "takes only gemm and linear"),
        ("batched_gemm", {}, "takes only gemm and linear"),
        ("gemm", {"dtype": torch.float32}, "not float32"),
        ("gemm", {"x": "row_offset"}, "x needs to be contiguous"),
        ("gemm", {"x": "col"}, "x needs to be contiguous"),
        ("gemm", {"w": "row_slice"}, "weights needs to be contiguous"),
        ("gemm", {"bias": "strided"}, "bias needs to be contiguous"),
        ("gemm", {"w": "col", "bias": "row"}, "adds a bias only to weights stored"),
    ],
)
def test_refusals_are_named(here, package, op, options, reason):
    with pytest.raises(ValueError, match=reason):
        make_case(op, here.handle, [3, 5], 24, 40, **{"dtype": FP16} | options)(backend="ixformer")


def test_a_result_of_the_wrong_shape_is_an_error(here, tmp_path):
    files = NEW | {"inference/functions.py": "def linear(x, w): return w[:, 0]"}
    with installed(tmp_path, files), pytest.raises(RuntimeError, match=r"not \S+ \[3, 24\]"):
        make_case("linear", here.handle, [3], 24, 40, FP16)(backend="ixformer")


def test_only_a_table_chooses_it(here, package):
    case = make_case("linear", here.handle, [4], 24, 40, FP16)
    case.check(case())
    assert "ixformer" not in sys.modules
    assert "ixformer" in available_backends() and get_backend() != "ixformer"
    assert case.explain().backend != "ixformer"
    assert "ixformer linear: not timed" in str(case.explain())

    store = Store(here)
    store.add(Key.of(case.problem()), 4, Entry((Timing("ixformer/linear", 1, 1.0),), "", 2.0))
    store.save()
    forget_tables()
    assert (case.explain().kernel, case.explain().source) == ("ixformer/linear", "user table")
    with pytest.MonkeyPatch.context() as uninstalled:
        uninstalled.delitem(BACKENDS, "ixformer")
        forget_plans()
        assert case.explain().source == "heuristic"


@pytest.mark.parametrize("is_right", [True, False])
def test_the_tuner_checks_it_and_then_times_it(here, is_right, tmp_path, monkeypatch):
    monkeypatch.setattr("gemm_dispatch.tune.workloads.base.MAX_CALLS", 2)
    wrong = {"inference/functions.py": "def linear(x, w): return x.new_ones(len(x), len(w))"}
    workload, failed = GemmWorkload(Key("batched_gemm", "float16", 1, 24, 40), here.handle), []
    with installed(tmp_path, NEW if is_right else NEW | wrong):
        entry = search.tune(workload, 4, 1, lambda kernel, what: failed.append(kernel))
    assert ("ixformer/linear" in [timing.kernel for timing in entry.timings]) == is_right
    assert failed == ([] if is_right else ["ixformer/linear"])
    assert not entry.heuristic.startswith("ixformer")


@pytest.mark.skipif(ixformer.api.is_installed(), reason="the real package is installed")
def test_without_the_package_only_forcing_it_mentions_it(here):
    case = make_case("gemm", here.handle, [4], 24, 40, FP16)
    assert "ixformer" not in f"{case.explain()} {list(BACKENDS)}"
    with pytest.raises(ValueError, match="the ixformer package is not installed"):
        case(backend="ixformer")


def test_a_package_that_does_not_import_is_listed_with_its_reason(tmp_path):
    write_package(tmp_path, {"__init__.py": "raise OSError('no libcuinfer.so')"})
    path = os.pathsep.join([str(tmp_path), str(Path(gemm_dispatch.__file__).parent.parent)])
    command, env = [sys.executable, "-m", "gemm_dispatch"], os.environ | {"PYTHONPATH": path}
    printed = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    assert "ixformer ixformer does not import: OSError: no libcuinfer.so" in printed
