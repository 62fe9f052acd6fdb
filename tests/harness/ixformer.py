"""Stand-ins for the two versions of the ixformer package."""

import contextlib
import sys
import textwrap

import pytest

from gemm_dispatch.backends import BACKENDS, ixformer

NEW = {
    "__init__.py": "",
    "inference/__init__.py": "",
    "inference/functions.py": """
        def matmul(input, other, *, transa=False, transb=False, alpha=1.0):
            assert input.is_contiguous() and other.is_contiguous()
            return (input.double() @ other.double()).to(input.dtype)

        def linear(input, weight, bias=None, output=None):
            assert input.is_contiguous() and weight.is_contiguous()
            product = input.double() @ weight.double().T
            return (product if bias is None else product + bias).to(input.dtype)""",
}
OLD = {
    "__init__.py": """
        class Tensor:
            def __init__(self, held):
                assert held.is_contiguous()
                self.held = held
                self.__dlpack__, self.__dlpack_device__ = held.__dlpack__, held.__dlpack_device__

        def matmul(a, b):
            return Tensor((a.held.double() @ b.held.double()).to(a.held.dtype))

        def linear(x, weight, bias=None):
            product = x.held.double() @ weight.held.double().T
            return Tensor((product if bias is None else product + bias.held).to(x.held.dtype))"""
}


def write_package(folder, files):
    for name, text in files.items():
        path = folder / "ixformer" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))


def _imported():
    return [name for name in sys.modules if name.partition(".")[0] == "ixformer"]


@contextlib.contextmanager
def installed(folder, files):
    """`import ixformer` finds `files` inside the block, whatever else is installed."""
    write_package(folder, files)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setitem(BACKENDS, "ixformer", ixformer.BACKEND)
        for name in _imported():
            patch.delitem(sys.modules, name)
        ixformer.api.find.cache_clear()
        try:
            yield
        finally:
            ixformer.api.find.cache_clear()
            for name in _imported():
                del sys.modules[name]
