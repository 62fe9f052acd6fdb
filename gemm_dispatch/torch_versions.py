"""What differs between the supported versions of torch. Each choice is made once, on import."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.torch_version import TorchVersion
from torch.utils import _pytree as pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_at_least(release: str) -> bool:
    """Pre-releases and vendors' builds count as their release."""
    return bool(TorchVersion(".".join(torch.__version__.split(".")[:2])) >= release)


is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling

_guards = getattr(torch._C._dynamo, "guards", None)
empty_on_current_card: Callable[..., Tensor] | None = getattr(_guards, "_empty_strided_cuda", None)
"""Takes sizes, strides and a dtype. It skips torch's dispatcher, as compiled models do with it."""

E8M0_DTYPES = (torch.float8_e8m0fnu,) if hasattr(torch, "float8_e8m0fnu") else ()
COMPILES_OPS = is_at_least("2.8")
HAS_CPU_HALF_MATMUL = is_at_least("2.2")
HAS_GROUPED_MM = is_at_least("2.8")


def outside_old_compilers(function: _Function) -> _Function:
    """`function` itself or, where `torch.compile` cannot trace the ops, a break in its graph."""
    if COMPILES_OPS:
        return function
    hidden = cast("Any", torch.compiler.disable(function))
    for link in ("_torchdynamo_orig_callable", "get_compiler_config"):
        vars(hidden).pop(link, None)  # or compiling it directly would unwrap it
    return cast("_Function", hidden)


def hide_from_old_compilers(module: dict[str, Any]) -> None:
    """Does that to each public function, given a module's globals."""
    for name in () if COMPILES_OPS else module["__all__"]:
        if inspect.isfunction(module[name]):
            module[name] = outside_old_compilers(module[name])
            module[name].__module__ = module["__name__"]  # where pickle looks for it


def register_fake(library: torch.library.Library, name: str, fake: Callable[..., Any]) -> None:
    if hasattr(torch.library, "register_fake"):
        torch.library.register_fake(f"{library.ns}::{name}", fake, lib=library)
    else:
        library.impl(name, fake, "Meta")


def register_container(
    kind: type,
    fields: Sequence[str],
    flatten: Callable[[Any], tuple[list[Tensor], Any]],
    unflatten: Callable[[Iterable[Tensor], Any], Any],
    context_to_json: Callable[[Any], Any],
    context_from_json: Callable[[Any], Any],
) -> None:
    """Shows tracers the tensors in `fields`, and lets `torch.load` and exports hold a `kind`."""

    def flatten_with_keys(container: Any) -> tuple[list[tuple[Any, Tensor]], Any]:
        leaves, context = flatten(container)
        return list(zip(map(pytree.GetAttrKey, fields), leaves, strict=True)), context

    if hasattr(pytree, "GetAttrKey"):
        pytree.register_pytree_node(
            kind,
            flatten,
            unflatten,
            serialized_type_name=f"gemm_dispatch.{kind.__name__}",
            to_dumpable_context=context_to_json,
            from_dumpable_context=context_from_json,
            flatten_with_keys_fn=flatten_with_keys,
        )
    else:
        pytree._register_pytree_node(kind, flatten, unflatten)
    if hasattr(torch.serialization, "add_safe_globals"):
        torch.serialization.add_safe_globals([kind])
