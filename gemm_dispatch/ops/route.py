"""`route`: from a router's logits to each token's experts and their weights."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gemm_dispatch.backends.steps.route import (
    SCORINGS,
    KernelRouter,
    Rule,
    kernel_refusals,
    route_with_torch,
    why_no_steps,
)
from gemm_dispatch.dispatch.cache import Cache
from gemm_dispatch.dispatch.steering import backend_named, forced_backend
from gemm_dispatch.ops import checks
from gemm_dispatch.ops.operands import signature
from gemm_dispatch.ops.registration import LIBRARY, InferenceOnly, define_op, is_plain_call
from gemm_dispatch.problem import Device

_Router = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]
_routers: Cache[_Router] = Cache()


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    correction_bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Chooses each token's `top_k` experts, the best first. Ties go to the lowest id.

    Args:
        logits: `[T, E]`, with any strides.
        top_k: experts per token.
        scoring: `softmax`, `sigmoid` or `sqrtsoftplus`, which turns logits into scores.
        renormalize: whether a token's chosen scores are divided by their sum.
        correction_bias: `[E]`, added to the scores for choosing, but not to the weights.
        groups: the number of equal runs of consecutive experts.
        top_groups: how many groups a token may choose from; all by default. A group ranks by
            its best score or, with a correction bias, by the sum of its best two.
        scale: multiplies the weights, last of all.
        backend: the backend to force. All but `torch` share one kernel.

    Returns:
        `topk_weights[T, top_k]` in fp32 and `topk_ids[T, top_k]` in int32.
    """
    top_groups = groups if top_groups is None else top_groups
    options = top_k, scoring, renormalize, groups, top_groups, scale, backend
    if is_plain_call(logits, correction_bias):
        return _run(logits, correction_bias, *options)
    _require_types(logits, correction_bias, *options)
    return _OP(logits, correction_bias, *options)  # type: ignore[no-any-return]


def _require_types(logits: object, bias: object, *options: object) -> None:
    top_k, scoring, renormalize, groups, top_groups, scale, backend = options
    checks.require_tensors({"logits": logits}, {"correction_bias": bias})
    checks.require_backend_name(backend)
    for name, count in (("top_k", top_k), ("groups", groups), ("top_groups", top_groups)):
        checks.require_int(name, count)
    checks.require_flag("renormalize", renormalize)
    if not isinstance(scale, (float, int, Real)):
        raise TypeError(f"scale must be a number, got {type(scale).__name__}")
    if scoring not in SCORINGS:
        raise ValueError(f"scoring must be one of {', '.join(SCORINGS)}, got {scoring!r}")


def _require_fit(logits: Tensor, bias: Tensor | None, rule: Rule) -> None:
    checks.require_rank("logits", logits, "TE")
    checks.require_alike("logits", logits)
    experts = logits.shape[1]
    if bias is not None:
        checks.require_shape("correction_bias", bias, "E", (experts,))
        checks.require_alike("correction_bias", bias)
        if bias.device != logits.device:
            raise ValueError(
                f"correction_bias must be on logits' device {logits.device}, got {bias.device}"
            )
    if rule.groups < 1 or experts % rule.groups:
        raise ValueError(f"groups must divide logits' E = {experts}, got {rule.groups}")
    if not 1 <= rule.top_groups <= rule.groups:
        raise ValueError(
            f"top_groups must be from 1 to groups = {rule.groups}, got {rule.top_groups}"
        )
    allowed = experts // rule.groups * rule.top_groups
    if not 0 <= rule.top_k <= allowed:
        raise ValueError(
            f"top_k must be from 0 to the {allowed} experts on offer, got {rule.top_k}"
        )


def _blank_result(logits: Tensor, bias: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    rule = Rule(*options[:-1])
    _require_fit(logits, bias, rule)
    shape = logits.shape[0], rule.top_k
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _run(logits: Tensor, bias: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    options = *options[:-1], forced_backend(options[-1])
    key = signature(logits), signature(bias), options, *map(type, options)  # 3.0 equals 3
    if (router := _routers.get(key)) is None:
        _require_types(logits, bias, *options)
        router = _prepare(logits, bias, Rule(*options[:-1]), options[-1])
        _routers.put(key, router)
    return router(logits, bias)


def _prepare(logits: Tensor, bias: Tensor | None, rule: Rule, forced: str | None) -> _Router:
    _require_fit(logits, bias, rule)
    checks.require_small_sizes(logits=logits)
    device, refusals = Device.of(logits.device), kernel_refusals(logits, bias)
    if forced is None:
        missing = why_no_steps(device)
        if missing and device.is_cuda:
            _warn_of_torch(missing)
        uses_kernel = not missing and not refusals
    elif uses_kernel := forced != "torch":
        missing = backend_named(forced).missing(device) or why_no_steps(device)
        if reasons := [missing] if missing else refusals:
            raise ValueError(f"backend {forced!r} cannot take route: {'; '.join(reasons)}")
    if uses_kernel:
        return KernelRouter(logits, bias, rule)
    return functools.partial(route_with_torch, rule=rule)


@functools.cache
def _warn_of_torch(reason: str) -> None:
    message = f"gemm_dispatch is routing CUDA tensors with its torch backend: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


class _InferenceOnlyPair(InferenceOnly):
    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return InferenceOnly.backward(ctx, grad)


_OP = define_op(
    "route(Tensor logits, Tensor? correction_bias, SymInt top_k, str scoring, bool renormalize, "
    "SymInt groups, SymInt top_groups, float scale, str? backend) -> (Tensor, Tensor)",
    _run,
    _blank_result,
)
LIBRARY.impl("route", lambda *args: _InferenceOnlyPair.apply(_OP, *args), "Autograd")  # type: ignore[no-untyped-call, unused-ignore]
