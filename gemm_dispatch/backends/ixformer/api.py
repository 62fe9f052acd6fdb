"""Finds `matmul` and `linear` in ixformer, Iluvatar's optional package, whose versions differ."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

NOT_INSTALLED = "the ixformer package is not installed"
_FUNCTIONS = "ixformer.inference.functions"


def is_installed() -> bool:
    """Whether there is a package to import. It imports nothing."""
    if "ixformer" in sys.modules:
        return sys.modules["ixformer"] is not None
    return importlib.util.find_spec("ixformer") is not None


@functools.cache
def find(name: Literal["matmul", "linear"]) -> Callable[..., Any] | str:
    """`matmul(a, b)` or `linear(x, weight[, bias])` on torch tensors, or why there is none.

    A call that fails raises `RuntimeError`. Its result may be of the package's own type, which
    `as_tensor` converts.
    """
    if not is_installed():
        return NOT_INSTALLED
    try:
        package = importlib.import_module("ixformer")
    except Exception as error:  # it loads the vendor's libraries, which can fail in any way
        return f"ixformer does not import: {type(error).__name__}: {error}"
    try:
        function = getattr(importlib.import_module(_FUNCTIONS), name)
    except Exception as error:
        if hasattr(package, name) and hasattr(package, "Tensor"):
            return functools.partial(_call, name, getattr(package, name), package.Tensor)
        return f"there is neither ixformer.{name} nor {_FUNCTIONS}.{name} ({error})"
    return functools.partial(_call, name, function, lambda tensor: tensor)


def as_tensor(result: Any) -> Tensor:
    if isinstance(result, Tensor):
        return result
    if hasattr(result, "__dlpack__"):
        return from_dlpack(result)
    if hasattr(result, "__cuda_array_interface__"):
        return torch.as_tensor(result, device="cuda")
    raise RuntimeError(
        f"ixformer returned a {type(result).__name__} that torch cannot read: "
        "it has neither __dlpack__ nor __cuda_array_interface__"
    )


def _call(
    name: str, function: Callable[..., Any], wrap: Callable[[Tensor], Any], *tensors: Tensor
) -> Any:
    try:
        return function(*map(wrap, tensors))
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:
        raise RuntimeError(f"ixformer's {name} failed: {type(error).__name__}: {error}") from error
