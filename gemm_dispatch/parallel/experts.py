"""One rank's experts: whether `fused_moe` will take a batch for them, and the call itself."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemm_dispatch import settings
from gemm_dispatch.activations import Activation, as_activation
from gemm_dispatch.backends.layer.chunks import chunk_tokens
from gemm_dispatch.dispatch.cache import Cache
from gemm_dispatch.dispatch.resolver import resolve
from gemm_dispatch.dispatch.steering import forced_backend
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.ops.layer import fused_moe, fused_moe_problem
from gemm_dispatch.ops.operands import signature
from gemm_dispatch.ops.registration import ReturningOp, is_plain_call
from gemm_dispatch.parallel.headroom import headroom
from gemm_dispatch.parallel.packets import Packing

_accepted: Cache[bool] = Cache()


class Experts(NamedTuple):
    w13: AnyTensor
    w2: AnyTensor
    w13_bias: Tensor | None
    w2_bias: Tensor | None
    activation: Activation
    weights_on_input: bool
    backend: str | None
    ranks: int

    def uses_headroom(self, dtype: torch.dtype, top_k: int) -> bool:
        """Not if a part is always one term or the whole sum. Other dtypes reach as far as the sum.

        Weights on the input pass through the activation, so dividing them would not divide a part.
        """
        return dtype == torch.float16 and top_k > 2 and self.ranks > 1 and not self.weights_on_input

    def parts(self, hidden: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """This rank's part of each token, over its `headroom`. The first expert here is id 0."""
        if self.uses_headroom(hidden.dtype, ids.shape[1]):
            weights = weights / headroom(ids, 0, self.w2.shape[0])
        arguments = hidden, self.w13, self.w2, weights, ids
        return fused_moe(*arguments, **self._keywords(), backend=self.backend)

    def cleared(self, packets: Tensor, hidden: Tensor, top_k: int, max_tokens: int) -> Tensor:
        """`packets`, to send. Raises now what `parts` would raise when it is too late to retry."""
        if not is_plain_call(packets, hidden, self.w13, self.w2, self.w13_bias, self.w2_bias):
            options = self.activation.name, self.weights_on_input, self.backend, self.ranks
            return _CLEARED(packets, hidden, top_k, max_tokens, *self[:4], *options)
        self._require_a_kernel(hidden, top_k, max_tokens)
        return packets

    def _require_a_kernel(self, hidden: Tensor, top_k: int, max_tokens: int) -> None:
        backend = forced_backend(self.backend)
        options = self.activation, self.weights_on_input, backend, settings.is_batch_invariant()
        tensors = self.w13, self.w2, self.w13_bias, self.w2_bias
        key = options, hidden.dtype, top_k, max_tokens, self.ranks, *map(signature, tensors)
        if _accepted.get(key):
            return
        packing = Packing(hidden, top_k)
        batch = packing.fields(packing.empty(2))  # the fewest rows that have a stride
        arguments = batch.hidden, self.w13, self.w2, batch.weights, batch.ids
        problem = fused_moe_problem(*arguments, **self._keywords())
        # The exact exchange may bring any number of tokens, but a kernel gets at most a chunk.
        tokens = self.ranks * max_tokens or chunk_tokens(top_k)
        resolve(problem.resized(tokens), backend)
        _accepted.put(key, True)

    def _keywords(self) -> dict[str, Any]:
        # The map changes no id. Its length finds the table entries that `tune --ep` makes.
        length = self.ranks * self.w2.shape[0]
        identity = torch.arange(length, dtype=torch.int32, device=self.w2.device)
        return {
            "activation": self.activation,
            "weights_on_input": self.weights_on_input,
            "w13_bias": self.w13_bias,
            "w2_bias": self.w2_bias,
            "expert_map": identity if self.ranks > 1 else None,
        }


def _cleared(packets: Tensor, hidden: Tensor, top_k: int, max_tokens: int, *rest: Any) -> Tensor:
    Experts._make([*rest[:4], as_activation(rest[4]), *rest[5:]])._require_a_kernel(
        hidden, top_k, max_tokens
    )
    return packets.clone()


# Compiled code learns the forced backend only as it runs. Sending this op's result orders it first.
_CLEARED = ReturningOp(
    "cleared_packets",
    "Tensor packets, Tensor hidden, SymInt top_k, SymInt max_tokens, Array w13, Array w2, "
    "Tensor? w13_bias, Tensor? w2_bias, str activation, bool weights_on_input, str? backend, "
    "SymInt ranks",
    _cleared,
    lambda packets, *others: torch.empty_like(packets),
)
