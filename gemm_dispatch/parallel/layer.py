"""`expert_parallel_moe`: its checks, and one rank's part of the layer."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from gemm_dispatch import settings
from gemm_dispatch.dispatch.steering import backend_named
from gemm_dispatch.ops import checks
from gemm_dispatch.ops.layer import checked_layer_shape, fused_moe
from gemm_dispatch.ops.registration import ReturningOp, is_plain_call
from gemm_dispatch.parallel.exchanges import exact_exchange, fixed_exchange
from gemm_dispatch.parallel.ranks import Ranks, Summary, require_agreement
from gemm_dispatch.quant.checks import FLOAT_DTYPES
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.torch_versions import is_compiling

_INPUTS = "hidden", "w13", "w2", "topk_weights", "topk_ids", "w13_bias", "w2_bias"
# Autograd cannot see through the exchange. This copy ties the result to a node that refuses.
_WITHOUT_GRADIENTS = ReturningOp(
    "without_gradients",
    ", ".join(["Tensor result", *(f"Tensor? {name}" for name in _INPUTS)]),
    lambda result, *inputs: result.clone(),
    lambda result, *inputs: torch.empty_like(result),
)


def expert_parallel_moe(
    hidden: Tensor,
    w13: Tensor | QuantizedTensor,
    w2: Tensor | QuantizedTensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    max_tokens: int | None = None,
    activation: str = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`fused_moe` of this rank's tokens with all the ranks' experts. Every rank must call it.

    Rank 0 holds the first experts, rank 1 the next, and so on. A rank may have any number of
    experts and of tokens, or none. Each rank's part of a token's result is rounded to `hidden`'s
    dtype; the parts are summed in fp32, in rank order.

    Args:
        hidden: `[T, H]`, this rank's tokens.
        w13: this rank's experts, as `fused_moe` takes them. So are `w2` and the biases.
        topk_weights: `[T, k]`, fp32 or `hidden`'s dtype.
        topk_ids: `[T, k]`, int32 or int64, among all the experts. Any other id contributes nothing.
        group: by default, every process.
        max_tokens: the same on every rank. None sends each token only where it is needed, and
            syncs once. A number, which no rank's T may exceed, sends that many rows to every rank:
            it never syncs, and a CUDA graph can hold it.
        activation: as for `fused_moe`.
        out: `[T, H]`, to write and return.
        backend: the backend to force on this rank.

    Returns:
        `[T, H]`.
    """
    inputs = hidden, w13, w2, topk_weights, topk_ids, w13_bias, w2_bias
    shape = checked_layer_shape((*inputs, None), activation, out)
    checks.require_backend_name(backend)
    if backend is not None:
        backend_named(backend)
    _require_room(hidden, max_tokens)
    ranks = Ranks(group)
    sizes = w2.shape[0], *shape, topk_ids.shape[1]
    call = Summary(*sizes, FLOAT_DTYPES.index(hidden.dtype), max_tokens or 0)
    if not is_compiling():
        if out is not None:
            checks.require_distinct_elements(out)
            checks.require_no_overlap(out, **dict(zip(_INPUTS, inputs, strict=True)))
        _require_a_possible_exchange(ranks, call, hidden)

    def own_experts(rows: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        # The map changes no id. Its length finds the table entries that `tune --ep` makes.
        length = ranks.count * call.experts
        identity = torch.arange(length, dtype=torch.int32, device=rows.device)
        return fused_moe(
            *(rows, w13, w2, weights, ids),
            activation=activation,
            w13_bias=w13_bias,
            w2_bias=w2_bias,
            expert_map=identity if ranks.count > 1 else None,
            backend=backend,
        )

    exchange = exact_exchange if max_tokens is None else fixed_exchange
    if max_tokens is None and is_compiling():  # traced, it would compile again for each routing
        exchange = torch.compiler.disable(exchange)
    with torch.no_grad():
        total = exchange(ranks, call, own_experts, hidden, topk_weights, topk_ids)
    if not is_plain_call(*inputs):
        leaves = [each.scales if isinstance(each, QuantizedTensor) else each for each in inputs]
        total = _WITHOUT_GRADIENTS(total, *leaves)
    return total.to(hidden.dtype) if out is None else out.copy_(total)


def _require_room(hidden: Tensor, max_tokens: int | None) -> None:
    if max_tokens is None:
        return
    if not isinstance(max_tokens, int) or isinstance(max_tokens, bool):
        raise TypeError(f"max_tokens must be an int or None, got {type(max_tokens).__name__}")
    if max_tokens < 1:
        raise ValueError(f"max_tokens must be at least 1, got {max_tokens}")
    if hidden.shape[0] > max_tokens:
        raise ValueError(
            f"hidden must have at most max_tokens = {max_tokens} rows, got {hidden.shape[0]}: "
            "raise max_tokens on every rank, or leave it out on every rank"
        )


def _require_a_possible_exchange(ranks: Ranks, call: Summary, hidden: Tensor) -> None:
    if hidden.is_cuda and torch.cuda.is_current_stream_capturing():
        if not call.max_tokens:
            raise ValueError("max_tokens must be given in a CUDA graph: without it the call syncs")
    elif settings.checks_device_counts():
        require_agreement([Summary(*row) for row in call.gather(ranks, hidden.device).tolist()])
