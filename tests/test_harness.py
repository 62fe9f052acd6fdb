"""The checks that the other tests rely on do fail when a kernel is wrong."""

import collections
import re

import pytest
import torch
from harness import HALVES, check_every_kernel, kernels, make_case
from harness.versions import require_torch

from gemm_dispatch.backends.torch_ops import gemm as torch_gemm

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def unreported_trials(monkeypatch):
    monkeypatch.setattr(kernels, "selection", re.compile(""))
    monkeypatch.setattr(kernels, "trials", collections.Counter())
    monkeypatch.setattr(kernels, "failures", collections.Counter())


def drops_a_term(x, w, bias, out):
    out.copy_(x[:, 1:].float() @ w[:, 1:].float().T + bias)


def rounds_before_the_bias(x, w, bias, out):
    out.copy_((x.float() @ w.float().T).to(out.dtype) + bias)


def skips_an_element(x, w, bias, out):
    skipped = out[-1, -1].clone()
    out.copy_(x.float() @ w.float().T + bias)
    out[-1, -1] = skipped


def writes_past_the_end(x, w, bias, out):
    out.copy_(x.float() @ w.float().T + bias)
    out.as_strided((1,), (1,), out.storage_offset() + out.numel()).fill_(torch.nan)


@pytest.mark.parametrize(
    ("fault", "out", "report"),
    [
        (drops_a_term, "row", "elements are wrong"),
        (rounds_before_the_bias, "row", "elements are wrong"),
        (skips_an_element, "row", r"1 of 160 elements are wrong \(1 NaN\).* \[4, 31\] is nan"),
        (skips_an_element, None, r"\[4, 31\] is nan"),
        (writes_past_the_end, "row", r"written outside out .* offsets \[160\]"),
    ],
)
@pytest.mark.parametrize("dtype", HALVES)
def test_each_faulty_kernel_is_named(monkeypatch, dtype, fault, out, report):
    if dtype == torch.float16:
        require_torch("2.2", "fp16 matmul on the CPU")
    for name in ("direct", "widened"):
        monkeypatch.setitem(torch_gemm._STRATEGIES, name, fault)
    with pytest.raises(AssertionError, match="2 of 3 kernels failed") as failure:
        check_every_kernel(make_case("gemm", CPU, [5], 32, 512, dtype, bias="row"), out=out)
    for name in ("direct", "widened"):
        assert re.search(f"torch/{name}: .*{report}", str(failure.value))
