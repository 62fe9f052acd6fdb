"""The module names of existing CoreX code, and the command that runs a script with them."""

import importlib.util
import os
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import pytest
import torch
from harness import make_case

import gemm_dispatch
from gemm_dispatch import compat
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.compat import __main__ as command
from gemm_dispatch.compat import _preference
from gemm_dispatch.dispatch import plans
from gemm_dispatch.problem import Device

CPU, FP16 = torch.device("cpu"), torch.float16
cuinfer = compat.cuinfer_gemm_wrapper


def ragged(case):
    return case.x, case.w, case.routing["expert_counts"]


def stored_kn(case):
    return case.x, case.w.mT.contiguous()


CALLS = [
    ("gemm", "hgemm", lambda c: compat.hgemm.hgemm(*stored_kn(c))),
    ("group_gemm", "hgemm", lambda c: compat.hgemm.moe_expert_gemm(*ragged(c))),
    ("group_gemm", "cutlass", lambda c: compat.gemm_grouped.moe_group_gemm(*ragged(c))),
    ("batched_gemm", "cublas", lambda c: compat.corex_batched_gemm.batched_gemm_fp16(*c.args)),
    ("gemm", "cublas", lambda c: cuinfer.cuinfer_gemm(*stored_kn(c), False)),
    ("gemm", "cublas", lambda c: cuinfer.cuinfer_gemm(c.x, c.w, True)),
    ("batched_gemm", "cublas", lambda c: cuinfer.cuinfer_gemm_batched(*stored_kn(c), False)),
    ("batched_gemm", "cublas", lambda c: cuinfer.cuinfer_gemm_batched(c.x, c.w, trans_b=True)),
    ("group_gemm", "cublas", lambda c: compat.ix_moe_bridge.group_gemm(*ragged(c), 24)),
]


@pytest.fixture(autouse=True)
def not_yet_warned(monkeypatch):
    monkeypatch.setattr(_preference, "_warned", set())


@pytest.mark.parametrize(("op", "backend", "call"), CALLS)
def test_each_function_uses_its_backend_or_warns_once(device, op, backend, call, monkeypatch):
    forced, resolve = [], plans.resolve
    monkeypatch.setattr(plans, "resolve", lambda p, name: forced.append(name) or resolve(p, name))
    case = make_case(op, device, [3, 0, 9], 24, 40, FP16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        case.check(call(case))
        case.check(call(case))
    messages = [str(each.message) for each in caught if "compat" in str(each.message)]
    if missing := BACKENDS[backend].missing(Device.of(case.x.device)):
        (message,) = messages
        assert repr(backend) in message and missing in message and forced == [None]
    else:
        assert (messages, forced) == ([], [backend])


def test_a_call_that_the_backend_refuses_goes_elsewhere(monkeypatch):
    monkeypatch.setattr(_preference, "_missing", lambda *_: None)
    monkeypatch.setattr(BACKENDS["hgemm"], "missing", lambda device: None)
    case = make_case("gemm", CPU, [3], 24, 40, torch.float64)
    with pytest.warns(RuntimeWarning, match="'hgemm' cannot take .* not float64"):
        case.check(compat.hgemm.hgemm(*case.args))


@pytest.mark.filterwarnings("error")
def test_bad_arguments_are_named():
    a = torch.ones(2, 3)
    with pytest.raises(TypeError, match="a must be a tensor, got list"):
        compat.hgemm.hgemm([1.0], a)
    with pytest.raises(ValueError, match=r"b must have shape \[K, N\], got \[3\]"):
        cuinfer.cuinfer_gemm(a, a[0], True)
    with pytest.raises(ValueError, match="output_dim must equal"):
        compat.ix_moe_bridge.group_gemm(a, a[None], [2], 5)


def test_no_name_is_taken_at_top_level():
    assert [name for name in compat.__all__ if importlib.util.find_spec(name)] == []


def test_a_script_runs_unchanged(tmp_path):
    (tmp_path / "neighbour.py").write_text("VALUE = 3.0")
    script = """
        import multiprocessing, sys, torch
        import corex_batched_gemm, cuinfer_gemm_wrapper, gemm_grouped, ix_moe_bridge, neighbour
        from hgemm import hgemm

        def square():
            a = torch.tensor([[neighbour.VALUE]])
            print(hgemm(a, a).item(), flush=True)

        if __name__ == "__main__":
            print(sys.argv)
            square()
            child = multiprocessing.get_context("spawn").Process(target=square)
            child.start()
            child.join()
            sys.exit(7)"""
    (tmp_path / "old.py").write_text(textwrap.dedent(script))
    argv = [str(tmp_path / "old.py"), "--help", "--", "a b"]
    done = subprocess.run(
        [sys.executable, "-m", "gemm_dispatch.compat", *argv],
        env=os.environ | {"PYTHONPATH": str(Path(gemm_dispatch.__file__).parent.parent)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (7, f"{argv}\n9.0\n9.0\n"), done.stderr


@pytest.mark.parametrize(("words", "error"), [([], "required: script"), (["no.py"], "not a file")])
def test_the_command_needs_a_script(words, error, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["compat", *words])
    with pytest.raises(SystemExit, match="2"):
        command.main()
    assert error in capsys.readouterr().err
