"""`expert_parallel_moe`: its arguments, and the choice of exchange."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from gemm_dispatch.activations import Activation, as_activation
from gemm_dispatch.layer_problem import LayerTensors
from gemm_dispatch.ops import checks
from gemm_dispatch.ops.layer import checked_layer_shape, require_separate_out
from gemm_dispatch.ops.registration import ReturningOp, is_plain_call
from gemm_dispatch.parallel.exchanges import exact_exchange, fixed_exchange
from gemm_dispatch.parallel.experts import Experts
from gemm_dispatch.parallel.ranks import Ranks, Summary
from gemm_dispatch.quant.checks import FLOAT_DTYPES
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.torch_versions import is_compiling

# Autograd cannot see through the exchange. This copy ties the result to a node that refuses.
_WITHOUT_GRADIENTS = ReturningOp(
    "without_gradients",
    ", ".join(["Tensor result", *(f"Tensor? {name}" for name in LayerTensors._fields[:-1])]),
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
    activation: str | Activation = "silu",
    weights_on_input: bool = False,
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
        activation: as for `fused_moe`, and the same on every rank.
        weights_on_input: likewise.
        out: `[T, H]`, to write and return. It may be `hidden`.
        backend: the backend to force on this rank.

    Returns:
        `[T, H]`.
    """
    checks.require_tensors({"hidden": hidden}, {})
    tensors = LayerTensors(hidden, w13, w2, topk_weights, topk_ids, w13_bias, w2_bias, out=out)
    shape, inputs = checked_layer_shape(tensors, activation), tensors[:-1]
    checks.require_backend_name(backend)
    checks.require_flag("weights_on_input", weights_on_input)
    _require_room(hidden, max_tokens)
    ranks = Ranks(group)
    sizes = w2.shape[0], *shape, topk_ids.shape[1]
    activation = as_activation(activation)
    options = activation.checksum, int(weights_on_input), max_tokens or 0
    call = Summary(*sizes, FLOAT_DTYPES.index(hidden.dtype), *options)
    if out is not None and not is_compiling():
        checks.require_distinct_elements(out)
        require_separate_out(tensors)

    arrays = w13, w2, w13_bias, w2_bias
    experts = Experts(*arrays, activation, weights_on_input, backend, ranks.count)
    exchange = exact_exchange if max_tokens is None else fixed_exchange
    if max_tokens is None and is_compiling():  # traced, it would compile again for each routing
        exchange = torch.compiler.disable(exchange)
    with torch.no_grad():
        total = exchange(ranks, call, experts, hidden, topk_weights, topk_ids)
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
