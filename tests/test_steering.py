"""Seeing and steering the choice of kernel."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from harness import OPS, make_case
from harness.versions import require_full_graphs

import gemm_dispatch
from gemm_dispatch import available_backends, explain, get_backend, use_backend
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.backends.contract import Candidate
from gemm_dispatch.dispatch import plans
from gemm_dispatch.dispatch.candidates import refusals

CPU = torch.device("cpu")
COMPILED = [name for name in BACKENDS if name != "torch"]


@pytest.fixture
def prepared(monkeypatch):
    """The kernels that calls have really been bound to."""
    kernels, prepare = [], Candidate.prepare

    def recording(candidate, problem):
        kernels.append(candidate.kernel)
        return prepare(candidate, problem)

    monkeypatch.setattr(Candidate, "prepare", recording)
    return kernels


def small_case(op="group_gemm", device=CPU):
    return make_case(op, device, [3, 0, 8], 24, 40, bias="row")


def test_the_backends_have_their_documented_names():
    documented = {"hopper", "gemv", "mma", "cutlass", "cublas", "hgemm", "torch"}
    assert set(BACKENDS) - {"ixformer"} == documented
    assert get_backend() == available_backends()[0]
    assert [name for name in available_backends() if name != "ixformer"][-1] == "torch"


@pytest.mark.filterwarnings("ignore:gemm_dispatch is serving CUDA tensors")
@pytest.mark.parametrize("op", OPS)
def test_explain_names_the_kernel_that_runs(device, op, prepared):
    case = small_case(op, device)
    explanation = case.explain()
    assert prepared == []
    for _ in range(2):
        case.check(case())
    assert prepared == [explanation.kernel]
    assert all(text in str(explanation) for text in [explanation.kernel, *BACKENDS])
    assert str(explain(op, *case.args, **case.kwargs)) == str(explanation)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("op", OPS)
def test_a_forced_backend_runs_or_gives_its_reasons(device, op, backend, prepared):
    case = small_case(op, device)
    if reasons := refusals(BACKENDS[backend], case.problem()):
        with pytest.raises(ValueError, match=f"backend '{backend}' cannot take") as error:
            case(backend=backend)
        assert all(reason in str(error.value) for reason in reasons)
        assert reasons[0] in case.explain().backends[backend]
        assert prepared == []
    else:
        case.check(case(backend=backend))
        explanation = case.explain(backend=backend)
        assert (explanation.backend, explanation.source) == (backend, "forced")
        assert prepared == [explanation.kernel]


def test_the_argument_beats_the_scope_which_beats_the_process(monkeypatch):
    case = small_case()
    case()  # a cached plan must not outlive a change of backend
    monkeypatch.setenv("GEMM_DISPATCH_BACKEND", "hgemm")
    assert get_backend() == "hgemm"
    with pytest.raises(ValueError, match="'hgemm' cannot take"):
        case()
    with use_backend("gemv"):
        with use_backend("torch"):
            case.check(case())
        assert get_backend() == "gemv"
        with pytest.raises(ValueError, match="'gemv' cannot take"):
            case()
        case.check(case(backend="torch"))


def test_a_scope_ends_with_an_error_and_stays_on_its_thread():
    usual = get_backend()
    other = next(name for name in COMPILED if name != usual)
    with pytest.raises(KeyError), use_backend(other), ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_backend).result() == usual
        raise KeyError
    assert get_backend() == usual


def test_a_scope_steers_code_that_was_compiled_before():
    case = small_case("gemm")
    require_full_graphs()
    function = torch.compile(case.function, backend="eager", fullgraph=True)
    case.check(function(*case.args, **case.kwargs))
    with use_backend("hgemm"), pytest.raises(ValueError, match="'hgemm' cannot take"):
        function(*case.args, **case.kwargs)


def test_unknown_names_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="unknown backend 'fast'"), use_backend("fast"):
        pass
    with pytest.raises(ValueError, match="op must be one of group_gemm"):
        explain(torch.mm, torch.ones(2, 2), torch.ones(2, 2))
    monkeypatch.setenv("GEMM_DISPATCH_BACKEND", "fast")
    for call in (get_backend, small_case()):
        with pytest.raises(ValueError, match="unknown backend 'fast' in GEMM_DISPATCH_BACKEND"):
            call()


def test_the_plan_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(plans._plans, "capacity", 3)
    for rows in [1, 2, 3, 4, 5, 1]:
        case = make_case("gemm", CPU, [rows], 8, 8)
        case.check(case())
    assert len(plans._plans) == 3


def test_torch_warns_once_when_it_has_to_serve_a_gpu(cuda, monkeypatch):
    monkeypatch.setattr(plans, "_warned_of_torch", False)
    for name in COMPILED:
        monkeypatch.setattr(BACKENDS[name], "missing", lambda device: "not built")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for case in (small_case(op, cuda) for op in OPS):
            case.check(case())
    assert sum("not built" in str(warning.message) for warning in caught) == 1


WATCHED_IMPORT = """
import sys, torch

seen = []
watched = ("subprocess.", "os.system", "os.exec", "os.fork", "os.posix_spawn", "socket.")
sys.addaudithook(lambda event, args: event.startswith(watched) and seen.append(event))
for name in ("_lazy_init", "is_available", "device_count"):
    setattr(torch.cuda, name, lambda name=name: seen.append(name))

import gemm_dispatch

heavy = {"gemm_dispatch._kernels", "gemm_dispatch.tune", "torch.utils.cpp_extension"}
print(seen, heavy & sys.modules.keys(), torch.cuda.is_initialized())
"""


def test_importing_starts_no_cuda_compiler_or_connection():
    root = Path(gemm_dispatch.__file__).parent.parent
    printed = subprocess.check_output([sys.executable, "-c", WATCHED_IMPORT], cwd=root, text=True)
    assert printed.strip() == "[] set() False"
