"""An expert layer's operands, reference and baseline."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from gemm_dispatch.activations import ACTIVATIONS, Activation
from gemm_dispatch.backends.layer.chunks import layer_gemms
from gemm_dispatch.backends.steps.in_torch import activate
from gemm_dispatch.dispatch.table_key import LayerKey
from gemm_dispatch.formats import FORMATS, activation_format
from gemm_dispatch.layer_problem import LayerProblem, LayerTensors
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.ops.layer import layer_problem
from gemm_dispatch.problem import Problem
from gemm_dispatch.tune.workloads import baseline
from gemm_dispatch.tune.workloads.arrays import SCALE_SPREAD, for_kernels, format_of, plain
from gemm_dispatch.tune.workloads.base import Operands, Pieces, Workload, require
from gemm_dispatch.tune.workloads.reference import is_summed_short, summing_slack, wide, widened
from gemm_dispatch.tune.workloads.routing import lopsided_ids, sample_ids

BY_GATING = {str(each.gating): each for each in reversed(ACTIVATIONS.values())}
"""The activation that stands for its class: the first."""
_CHUNK_ELEMENTS = 1 << 28
_SHORT_SUM_EPS = 2**-8
"""A rounding that outweighs what short sums drop."""
_DEVIATIONS = 7
"""A normal error exceeds so many once in 4e11 elements."""

Experts = Iterator[tuple[slice, int, Tensor]]
"""The rows, the index and the wide weights of each expert that has rows."""


@dataclass(frozen=True)
class LayerOperands(Operands):
    x: Tensor
    w13: AnyTensor
    w2: AnyTensor
    topk_weights: Tensor
    topk_ids: Tensor
    w13_bias: Tensor | None
    w2_bias: Tensor | None
    expert_map: Tensor | None
    out: Tensor
    activation: Activation

    def __iter__(self) -> Iterator[LayerTensors]:
        yield self._tensors(for_kernels(self.w13), for_kernels(self.w2))

    def problem(self) -> LayerProblem:
        return layer_problem(self._tensors(self.w13, self.w2), self.activation)

    def _tensors(self, w13: Any, w2: Any) -> LayerTensors:
        rest = {name: getattr(self, name) for name in LayerTensors._fields[3:]}
        return LayerTensors(self.x, w13, w2, **rest)

    def gemms(self) -> list[Problem]:
        """Over all its chunks, and without the biases, which the baseline adds apart."""
        problem = self.problem()
        return [replace(gemm, rows=problem.rows, bias=None) for gemm in layer_gemms(problem)]

    def weight_bytes_read(self) -> int:
        chosen = int((self.local_ids().unique() < len(self.w2)).sum())
        return chosen * (self.w13[0].nbytes + self.w2[0].nbytes)

    def local_ids(self) -> Tensor:
        """The choices among these experts, with the number of experts for another rank's."""
        if self.expert_map is None:
            return self.topk_ids
        ids = self.expert_map[self.topk_ids]
        return ids.masked_fill_(ids < 0, len(self.w2))

    def exact(self, strict: bool) -> Pieces:
        """A range of tokens at a time. There is always room for roundings between the steps."""
        (experts, up, hidden), top_k = self.w13.shape, self.topk_ids.shape[1]
        dtype, all_ids = self.x.dtype, self.local_ids()
        x_format, inner_format = (activation_format(format_of(w)) for w in (self.w13, self.w2))
        eps = max(torch.finfo(dtype).eps, _SHORT_SUM_EPS if is_summed_short(x_format) else 0)
        step = max(_CHUNK_ELEMENTS // (top_k * max(up, hidden)), 1)
        for first in range(0, len(self.x), step):
            tokens = slice(first, first + step)
            _, order, ends = _sort_choices(all_ids[tokens], experts)
            spans = list(itertools.pairwise([0, *ends.tolist()]))
            weights, unsort = self.topk_weights[tokens], order.argsort().view(-1, top_k)

            rows = _as_multiplied(self.x[tokens], x_format)[order // top_k]
            rows = _ragged(rows, _experts(self.w13, dtype, spans), self.w13_bias, up)
            activated = activate(self.activation, rows)
            rows = _ragged(activated, _experts(self.w2, dtype, spans), self.w2_bias, hidden)
            rows = rows[unsort].mul_(weights[..., None])
            exact = rows.sum(1)

            # Experts' errors are independent. A term may be rounded before and after its weight.
            noise = _rounding_noise(activated) * (SCALE_SPREAD if format_of(self.w2) else 1)
            roundings = (noise[unsort] * weights).norm(dim=1, keepdim=True) + 2 * rows.abs_().sum(1)
            slack = eps * roundings + summing_slack(hidden + self.w2.shape[2], dtype)
            if inner_format:
                squares = ((at, e, w.square()) for at, e, w in _experts(self.w2, dtype, spans))
                rows = _ragged(_quantizing_variance(activated, inner_format), squares, None, hidden)
                variance = rows[unsort].mul_(weights[..., None].square()).sum(1)
                slack += _DEVIATIONS * variance.sqrt_()
            yield (tokens,), exact, slack

    def _in_torch(self, problem: LayerProblem) -> Callable[[], Tensor]:
        return functools.partial(self._composed, all(map(baseline.grouped_mm_takes, self.gemms())))

    def _composed(self, is_grouped: bool) -> Tensor:
        experts, (tokens, top_k) = len(self.w2), self.topk_ids.shape
        row_experts, order, ends = _sort_choices(self.local_ids(), experts)
        counts = None if is_grouped else ends.diff(prepend=ends.new_zeros(1)).cpu()

        def gemm(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
            if counts is not None:
                return baseline.loop(x, w, bias, counts)
            product = torch._grouped_mm(x, w.mT, ends)
            return (
                product if bias is None else product.add_(bias[row_experts.clamp(max=experts - 1)])
            )

        rows = gemm(self.x[order // top_k], plain(self.w13), self.w13_bias)
        rows = gemm(activate(self.activation, rows), plain(self.w2), self.w2_bias)
        if self.expert_map is not None:
            rows.masked_fill_((row_experts == experts)[:, None], 0)
        terms = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top_k, -1)
        return terms.mul_(self.topk_weights[..., None]).sum(1)


class LayerWorkload(Workload):
    """Each GEMM keeps its input's variance. Of an expert map's experts, the first are these."""

    key: LayerKey
    solves = LayerProblem
    # It has a candidate for each pair of GEMM kernels, and each lap is two GEMMs long.
    rounds, most_candidates = 3, 12

    @staticmethod
    def key_from(op: str, **fields: Any) -> LayerKey:
        return LayerKey(**fields)

    def _describe(self) -> None:
        key = self.key
        self.groups, self.routed_experts = key.experts, key.map_size or key.experts
        sizes = key.experts, self.routed_experts, key.top_k, key.hidden, key.intermediate
        self._require_sizes(*sizes, narrowest=self.dtype)
        require(key.gating in BY_GATING and self.dtype.is_floating_point, "no layer computes it")
        self._activation = BY_GATING[key.gating]
        w13 = self._activation.width * self._itemsize(key.w13_scheme)
        self.group_bytes = key.hidden * key.intermediate * (w13 + self._itemsize(key.w2_scheme))
        self.row_elements = 6 * (key.hidden + key.intermediate)  # the reference's wide rows
        self._per_token: dict[int, dict[str, Any]] = {}

    @functools.cached_property
    def _weights(self) -> list[dict[str, Any]]:
        """Each copy, with the one expert map and pair of biases."""
        key, random = self.key, self._random
        experts, hidden, inner = key.experts, key.hidden, key.intermediate
        up = self._activation.width * inner
        copies = [
            {
                "w13": random.weights((experts, up, hidden), key.w13_layout, key.w13_scheme),
                "w2": random.weights((experts, hidden, inner), key.w2_layout, key.w2_scheme),
            }
            for _ in range(self._weight_copies())
        ]
        ids = torch.arange(key.map_size, dtype=torch.int32, device=self.device)
        shared = {
            "w13_bias": random.normal((experts, up), "row", std=0.5) if key.w13_bias else None,
            "w2_bias": random.normal((experts, hidden), "row", std=0.5) if key.w2_bias else None,
            "expert_map": ids.where(ids < experts, -1) if key.map_size else None,
        }
        return [{**copy, **shared, "activation": self._activation} for copy in copies]

    def calls(
        self, rows: int, routing: str = "uniform", top_k: int = 1, seed: int = 0, at_least: int = 1
    ) -> list[LayerOperands]:
        key = self.key
        fewest_read = key.top_k * key.experts // self.routed_experts
        samples = max(self._calls_to_flush(fewest_read), at_least)
        sizes = -(-rows // key.top_k), self.routed_experts, key.top_k
        ids = sample_ids(routing, *sizes, samples=samples, seed=seed, device=self.device)
        return self.calls_with(ids[: max(self._calls_needed(ids), at_least)])

    def lopsided_calls(self, rows: int) -> list[LayerOperands]:
        top_k = self.key.top_k
        return self.calls_with(lopsided_ids(-(-rows // top_k), self.routed_experts, top_k))

    def calls_with(self, ids: Tensor) -> list[LayerOperands]:
        """Calls that take `ids[samples, tokens, top_k]` in turn, and share `x` and `out`."""
        weights, per_token = self._weights, self._per_token_of(ids.shape[1])
        # Each is its own allocation, and so aligned as a router's result is.
        choices = [sample.to(self.device, torch.int32, copy=True) for sample in ids]
        return [
            LayerOperands(**per_token, **weights[i % len(weights)], topk_ids=choices[i % len(ids)])
            for i in range(max(self._calls_needed(ids), len(ids)))
        ]

    def _calls_needed(self, ids: Tensor) -> int:
        chosen = ids.new_zeros(len(ids), self.routed_experts).scatter_(1, ids.flatten(1).long(), 1)
        return self._calls_to_flush(int(chosen[:, : self.key.experts].sum()) // len(ids))

    def _per_token_of(self, tokens: int) -> dict[str, Any]:
        if tokens not in self._per_token:
            self._per_token.clear()
            key, generator = self.key, self._random.generator
            logits = torch.randn(tokens, key.top_k, generator=generator, device=self.device)
            self._per_token[tokens] = {
                "x": self._random.normal((tokens, key.hidden), key.x_layout),
                "topk_weights": logits.softmax(1),
                "out": self._random.normal((tokens, key.hidden), key.out_layout),
            }
        return self._per_token[tokens]


def _sort_choices(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each sorted row's expert and flat index in `ids`, and where each expert's rows end."""
    row_experts, order = ids.flatten().sort()
    each = torch.arange(experts, dtype=ids.dtype, device=ids.device)
    return row_experts, order, torch.searchsorted(row_experts, each, right=True, out_int32=True)


def _as_multiplied(x: Tensor, format: str | None) -> Tensor:
    """A layer's input, wide. Every kernel quantises it to the same bits."""
    if format is None:
        return x.to(wide(x.dtype))
    described, blocking = FORMATS[format], (FORMATS[format].group_sizes[0], 1)
    parts = described.encode(x.contiguous(), *blocking)
    return described.decode(parts, x.shape[1], *blocking, wide(x.dtype))


def _rounding_noise(activated: Tensor) -> Tensor:
    """By row, the most epsilons by which rounding gate, up and `activated` moves an output.

    `w2` averages many small errors to their root mean square; the largest one is counted apart.
    """
    size = 3 * activated.norm(dim=1) + 4 * (activated.abs().amax(1) + 1)
    return cast(Tensor, size * activated.shape[1] ** -0.5)


def _quantizing_variance(activated: Tensor, format: str) -> Tensor:
    """Of each value's error, which is uniform over one step of the format.

    The least change to a value can tip it to the next step, so the reference leaves these values
    as they are. A float's step is from half an epsilon of the value to a whole one.
    """
    sizes, dtype = activated.abs(), FORMATS[format].values_dtype
    if dtype.is_floating_point:  # old versions of torch have no `finfo` of it
        after_one = (torch.ones(1).to(dtype).view(torch.uint8) + 1).view(dtype)
        steps = sizes * (0.75 * (float(after_one.float()) - 1))
    else:
        steps = sizes.amax(1, keepdim=True) / (2 ** (FORMATS[format].bits - 1) - 1)
    return (steps.square() / 12).expand_as(sizes).contiguous()


def _experts(w: AnyTensor, dtype: torch.dtype, spans: Sequence[tuple[int, int]]) -> Experts:
    for expert, (start, end) in enumerate(spans):
        if end > start:
            yield slice(start, end), expert, widened(w[expert], dtype)


def _ragged(x: Tensor, experts: Experts, bias: Tensor | None, n: int) -> Tensor:
    """Zero in the rows that no expert has."""
    out = x.new_zeros(len(x), n)
    for at, expert, w in experts:
        rows = torch.mm(x[at], w.T, out=out[at])
        if bias is not None:
            rows += bias[expert]
    return out
