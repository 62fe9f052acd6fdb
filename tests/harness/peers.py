"""Runs the benchmarks' peers without a GPU, under Triton's interpreter."""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from harness.versions import require_torch

PEERS_FOLDER = Path(__file__).parents[2] / "build" / "peers"
needs_peers = pytest.mark.skipif(
    not PEERS_FOLDER.exists(), reason="needs `benchmarks fetch build/peers`"
)


def mend_interpreter():
    """Triton 3.6 takes `int()` of a loop bound's one-element array, which numpy 2.4 refuses."""
    interpreter = importlib.import_module("triton.runtime.interpreter")
    patch = interpreter._patch_lang_tensor

    def mended(tensor, *scope):
        patch(tensor, *scope)
        tensor.__index__ = lambda self: self.handle.data.item()

    interpreter._patch_lang_tensor = mended


def interpreted(function, *args):
    """Runs a function in a new process, since Triton reads the setting when it is imported."""
    if not all(map(importlib.util.find_spec, ("triton", "numpy"))):
        pytest.skip("needs triton and numpy")
    require_torch("2.8", "Triton that interprets these kernels")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), mend_interpreter) as pool:
            return pool.submit(function, *args).result()
