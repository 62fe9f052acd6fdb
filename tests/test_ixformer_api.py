"""Finding ixformer's functions, in stand-ins for its versions."""

import sys

import pytest
import torch
from harness.ixformer import NEW, OLD, installed

from gemm_dispatch.backends.ixformer.api import as_tensor, find, is_installed

A, B = torch.tensor([[1.0, 2.0]]), torch.tensor([[1.0, 10.0], [100.0, 1000.0]])
MIXED = NEW | OLD | {"inference/functions.py": ""}


@pytest.mark.parametrize("files", [NEW, OLD, MIXED], ids=["new", "old", "mixed"])
def test_either_version_multiplies_torch_tensors(files, tmp_path):
    with installed(tmp_path, files):
        assert is_installed() and "ixformer" not in sys.modules
        assert as_tensor(find("matmul")(A, B)).tolist() == [[201, 2010]]
        assert as_tensor(find("linear")(A, B)).tolist() == [[21, 2100]]
        assert as_tensor(find("linear")(A, B, A[0])).tolist() == [[22, 2102]]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise OSError('no libcuinfer.so')", "does not import: OSError: no libcuinfer.so"),
        ("", "neither ixformer.matmul nor ixformer.inference.functions.matmul"),
    ],
)
def test_an_unusable_package_gives_its_reason(source, reason, tmp_path):
    with installed(tmp_path, {"__init__.py": source}):
        assert reason in find("matmul")


def test_no_package_gives_its_reason(tmp_path):
    with installed(tmp_path, {}):
        sys.modules["ixformer"] = None
        assert find("linear") == "the ixformer package is not installed"


def test_failures_and_unreadable_results_are_runtime_errors(tmp_path):
    with installed(tmp_path, NEW), pytest.raises(RuntimeError, match="matmul failed: Assertion"):
        find("matmul")(A, B.T)
    with pytest.raises(RuntimeError, match="returned a list that torch cannot read"):
        as_tensor([1.0])
