"""Random operands for an expert layer's table key."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gemm_dispatch.dispatch.table_key import LayerKey, unquantized
from gemm_dispatch.layer_problem import ACTIVATIONS, Activation, LayerProblem
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.ops.layer import fused_moe_problem
from gemm_dispatch.problem import Array
from gemm_dispatch.tune.arrays import for_kernels
from gemm_dispatch.tune.routing import lopsided_ids, sample_ids
from gemm_dispatch.tune.workload import CACHES_PER_LAP, Supply


@dataclass(frozen=True)
class LayerOperands:
    """One call. It unpacks to its tensors, as layer kernels take them."""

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

    def __iter__(self) -> Iterator[Array | None]:
        yield from (self.x, for_kernels(self.w13), for_kernels(self.w2))
        yield from (self.topk_weights, self.topk_ids)
        yield from (self.w13_bias, self.w2_bias, self.expert_map, self.out)

    def problem(self) -> LayerProblem:
        return fused_moe_problem(
            self.x,
            self.w13,
            self.w2,
            self.topk_weights,
            self.topk_ids,
            activation=self.activation.name,
            w13_bias=self.w13_bias,
            w2_bias=self.w2_bias,
            expert_map=self.expert_map,
            out=self.out,
        )

    def local_ids(self) -> Tensor:
        """The choices among these experts, with the number of experts for another rank's."""
        if self.expert_map is None:
            return self.topk_ids
        ids = self.expert_map[self.topk_ids]
        return ids.masked_fill_(ids < 0, len(self.w2))


class LayerWorkload(Supply):
    """One key's weights, kept for every number of tokens. Each GEMM keeps its input's variance.

    With an expert map, the first of all the ranks' experts are this one's.
    """

    def __init__(
        self, key: LayerKey, device: torch.device, seed: int = 0, caches: int = CACHES_PER_LAP
    ) -> None:
        self._activation = next(a for a in ACTIVATIONS.values() if a.gating == key.gating)
        experts, hidden, inner = key.experts, key.hidden, key.intermediate
        up = self._activation.width * inner
        super().__init__(key, device, seed, caches)
        self.key = key
        self._weights = [
            (
                self._random.weights((experts, up, hidden), key.w13_layout, key.w13_scheme),
                self._random.weights((experts, hidden, inner), key.w2_layout, key.w2_scheme),
            )
            for _ in range(self._copies(experts, routed=True))
        ]
        self._biases = (
            self._random.normal((experts, up), "row", std=0.5) if key.w13_bias else None,
            self._random.normal((experts, hidden), "row", std=0.5) if key.w2_bias else None,
        )
        self._all_experts = key.map_size or experts
        ids = torch.arange(key.map_size, dtype=torch.int32, device=device)
        self._expert_map = ids.where(ids < experts, -1) if key.map_size else None
        self._per_token: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    @functools.cached_property
    def unquantized(self) -> LayerWorkload:
        """A second workload, of the same shapes in plain tensors."""
        return LayerWorkload(unquantized(self.key), self.device)

    def calls(
        self, rows: int, routing: str = "uniform", seed: int = 0, at_least: int = 1
    ) -> list[LayerOperands]:
        """Calls with different routing that together read several times the cache's size."""
        key = self.key
        fewest_read = key.top_k * key.experts // self._all_experts
        samples = max(self._calls_to_flush(fewest_read), at_least)
        sizes = -(-rows // key.top_k), self._all_experts, key.top_k
        ids = sample_ids(routing, *sizes, samples=samples, seed=seed, device=self.device)
        return self.calls_with(ids[: max(self._calls_needed(ids), at_least)])

    def lopsided_calls(self, rows: int) -> list[LayerOperands]:
        top_k = self.key.top_k
        return self.calls_with(lopsided_ids(-(-rows // top_k), self._all_experts, top_k))

    def calls_with(self, ids: Tensor) -> list[LayerOperands]:
        """Calls that take `ids[samples, tokens, top_k]` in turn, and share `x` and `out`."""
        x, topk_weights, out = self._per_token_of(ids.shape[1])
        # Each is its own allocation, and so aligned as a router's result is.
        choices = [sample.to(self.device, torch.int32, copy=True) for sample in ids]
        return [
            LayerOperands(
                x,
                *self._weights[i % len(self._weights)],
                topk_weights,
                choices[i % len(choices)],
                *self._biases,
                self._expert_map,
                out,
                self._activation,
            )
            for i in range(max(self._calls_needed(ids), len(ids)))
        ]

    def _calls_needed(self, ids: Tensor) -> int:
        chosen = ids.new_zeros(len(ids), self._all_experts).scatter_(1, ids.flatten(1).long(), 1)
        return self._calls_to_flush(int(chosen[:, : self.key.experts].sum()) // len(ids))

    def _per_token_of(self, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        if tokens not in self._per_token:
            self._per_token.clear()
            key, generator = self.key, self._random.generator
            logits = torch.randn(tokens, key.top_k, generator=generator, device=self.device)
            self._per_token[tokens] = (
                self._random.normal((tokens, key.hidden), key.x_layout),
                logits.softmax(1),
                self._random.normal((tokens, key.hidden), key.out_layout),
            )
        return self._per_token[tokens]
