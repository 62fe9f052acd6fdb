"""The router's two implementations: one kernel, and the same steps in torch's ops."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gemm_dispatch.backends.native.extension import kernels, why_no_steps
from gemm_dispatch.backends.native.launch import address
from gemm_dispatch.backends.native.shapes import native_dtype

__all__ = [
    "SCORINGS",
    "KernelRouter",
    "Rule",
    "kernel_refusals",
    "route_with_torch",
    "why_no_steps",
]

SCORINGS = "softmax", "sigmoid", "sqrtsoftplus"
MAX_EXPERTS = 4096
"""The kernel keeps up to 12 bytes for each in the 48 KiB of shared memory that every card has."""


class Rule(NamedTuple):
    top_k: int
    scoring: str
    renormalize: bool
    groups: int
    top_groups: int
    scale: float


def kernel_refusals(logits: Tensor, bias: Tensor | None) -> list[str]:
    reasons = []
    if logits.shape[1] > MAX_EXPERTS:
        reasons.append(f"takes at most {MAX_EXPERTS} experts, not {logits.shape[1]}")
    if any(tensor is not None and tensor.dtype == torch.float64 for tensor in (logits, bias)):
        reasons.append("takes float16, bfloat16 or float32, not float64")
    return reasons


class KernelRouter:
    """The kernel, bound to arguments of these shapes, strides and dtypes."""

    def __init__(self, logits: Tensor, bias: Tensor | None, rule: Rule) -> None:
        self._launch = kernels().route
        self._index = logits.device.index
        self._out_shape = logits.shape[0], rule.top_k
        self._logits = native_dtype(logits.dtype), *logits.shape, *logits.stride()
        self._bias = (
            (native_dtype(torch.float32), 0)
            if bias is None
            else (native_dtype(bias.dtype), bias.stride(0))
        )
        self._rule = rule.top_k, getattr(kernels().Scoring, rule.scoring), *rule[2:]

    def __call__(self, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        if torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self(logits, bias)
        weights = logits.new_empty(size=self._out_shape, dtype=torch.float32)
        ids = logits.new_empty(size=self._out_shape, dtype=torch.int32)
        if all(self._out_shape):
            self._launch(
                logits.data_ptr(),
                *self._logits,
                address(bias),
                *self._bias,
                *self._rule,
                weights.data_ptr(),
                ids.data_ptr(),
                self._index,
                torch._C._cuda_getCurrentRawStream(self._index),
            )
        return weights, ids


def route_with_torch(logits: Tensor, bias: Tensor | None, rule: Rule) -> tuple[Tensor, Tensor]:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).contiguous()
    scores = _scores(logits, rule.scoring)
    keys = _as_keys(logits if bias is None else scores + bias)
    if rule.top_groups < rule.groups:
        allowed = _experts_of_best_groups(keys, rule, best_of_each=1 if bias is None else 2)
        ids = allowed.gather(1, _best(keys.gather(1, allowed), rule.top_k))
    else:
        ids = _best(keys, rule.top_k)
    weights = scores.gather(1, ids)
    if rule.renormalize and rule.top_k:
        weights = _shares(logits.gather(1, ids), rule).where(~weights.isnan(), math.nan)
    return (weights * rule.scale).float().contiguous(), ids.int().contiguous()


def _scores(logits: Tensor, scoring: str) -> Tensor:
    if scoring == "sqrtsoftplus":
        exponents, factors = _apart(logits, scoring)
        return exponents.exp() * factors
    return logits.sigmoid() if scoring == "sigmoid" else logits.softmax(dim=1)


def _apart(logits: Tensor, scoring: str) -> tuple[Tensor, Tensor | float]:
    """Scores are in proportion to `exp(first) * second`, whose second part never underflows."""
    if scoring == "softmax":
        return logits, 1
    if scoring == "sigmoid":
        return logits.clamp(max=0), logits.abs().sigmoid()
    small = (-logits.abs()).exp().clamp(min=torch.finfo(logits.dtype).eps ** 2)
    squares = (small.log1p() / small).where(logits < 0, logits + small.log1p())
    return logits.clamp(max=0) / 2, squares.sqrt()


def _shares(chosen: Tensor, rule: Rule) -> Tensor:
    """Each score over their sum, from the logits, since the scores themselves may underflow."""
    exponents, factors = _apart(chosen, rule.scoring)
    highest = exponents.amax(dim=1, keepdim=True)
    scores = (exponents - highest.masked_fill(highest == -math.inf, 0)).exp() * factors
    total = scores.sum(dim=1, keepdim=True)
    return scores / total.masked_fill(total == 0, 1)


def _as_keys(values: Tensor) -> Tensor:
    """NaN ranks as -inf. Adding zero makes -0 tie with +0, even in a sort that compares bits."""
    return values.masked_fill(values.isnan(), -math.inf) + 0.0


def _best(keys: Tensor, count: int) -> Tensor:
    """Unlike `topk`, a stable sort gives ties to the lowest index."""
    return keys.argsort(dim=1, descending=True, stable=True)[:, :count]


def _experts_of_best_groups(keys: Tensor, rule: Rule, best_of_each: int) -> Tensor:
    size = keys.shape[1] // rule.groups
    leaders = keys.unflatten(1, (rule.groups, size)).topk(min(best_of_each, size)).values
    groups = _best(_as_keys(leaders.sum(dim=2)), rule.top_groups).sort().values
    return (groups[..., None] * size + torch.arange(size, device=keys.device)).flatten(1)
