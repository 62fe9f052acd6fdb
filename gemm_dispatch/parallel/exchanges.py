"""The two ways to take tokens to their experts' ranks, and to add up what comes back."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from gemm_dispatch.formats import DECODE_TOKENS
from gemm_dispatch.parallel.packets import Packing
from gemm_dispatch.parallel.ranks import Ranks, Summary, require_agreement

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""This rank's part of the layer. Takes `hidden, weights, ids`, with its first expert as id 0."""


def exact_exchange(
    ranks: Ranks, call: Summary, experts: Experts, hidden: Tensor, weights: Tensor, ids: Tensor
) -> Tensor:
    """Sends a token only to the ranks that it needs, after one sync to learn how many go where."""
    gathered = call.gather(ranks, hidden.device)
    wanted = _wanted(ids, ends=gathered[:, Summary._fields.index("experts")].cumsum(0))
    counts = wanted.sum(1, keepdim=True)
    table = torch.cat([gathered, counts, ranks.swap(counts)], 1).cpu().tolist()
    summaries = [Summary(*row[:-2]) for row in table]
    require_agreement(summaries)
    sent_rows, received_rows = [row[-2] for row in table], [row[-1] for row in table]
    sent, received = sum(sent_rows), sum(received_rows)

    # By rank, then by token. `nonzero` would sync again.
    tokens = (1 - wanted).flatten().argsort(stable=True)[:sent] % max(call.tokens, 1)
    packing = Packing(hidden, call.top_k)
    packets = packing.pack(hidden, weights, ids, call.experts, call.tokens).index_select(0, tokens)
    batch = packing.empty(_batch_size(received, sum(summary.tokens for summary in summaries)))
    packing.blank(batch[received:])
    ranks.swap_rows(packets, sent_rows, batch[:received], received_rows)

    fields = packing.fields(batch)
    first_expert = sum(summary.experts for summary in summaries[: ranks.own])
    results = experts(fields.hidden, fields.weights, fields.ids - first_expert)
    returned = hidden.new_empty(sent, call.hidden_size)
    ranks.swap_rows(results[:received], received_rows, returned, sent_rows)

    total = _wide_zeros(hidden)
    # One rank's part holds a token at most once, so no two of its additions race.
    for owners, part in zip(tokens.split(sent_rows), returned.split(sent_rows), strict=True):
        total.index_add_(0, owners, part.to(total.dtype))
    return total


def fixed_exchange(
    ranks: Ranks, call: Summary, experts: Experts, hidden: Tensor, weights: Tensor, ids: Tensor
) -> Tensor:
    """Gives every token a slot on every rank, so no routing overflows and no size needs a sync."""
    packing, slots = Packing(hidden, call.top_k), call.max_tokens
    batch = ranks.gather(packing.pack(hidden, weights, ids, call.experts, slots))

    fields = packing.fields(batch.flatten(0, 1))
    first_expert = fields.sender_experts[: ranks.own * slots : slots].sum(dtype=torch.int32)
    results = experts(fields.hidden, fields.weights, fields.ids - first_expert)
    returned = ranks.swap(results.view(ranks.count, slots, call.hidden_size))

    total = _wide_zeros(hidden)
    for part in returned[:, : call.tokens].unbind():
        total += part
    return total


def _wanted(ids: Tensor, ends: Tensor) -> Tensor:
    """`[ranks, tokens]`: 1 where a token chose one of the experts that end at `ends[rank]`."""
    nobody = len(ends)
    owners = torch.bucketize(ids.T.long().contiguous(), ends, right=True)
    wanted = torch.zeros(nobody + 1, len(ids), dtype=torch.uint8, device=ids.device)
    return wanted.scatter_(0, owners.masked_fill_(ids.T < 0, nobody), 1)[:nobody]


def _batch_size(received: int, all_tokens: int) -> int:
    """A few rows of a large batch are padded, or `fp8_block` would take them for a decode step.

    Whether a token is quantised then does not depend on where the others were routed.
    """
    return DECODE_TOKENS + 1 if 0 < received <= DECODE_TOKENS < all_tokens else received


def _wide_zeros(hidden: Tensor) -> Tensor:
    return hidden.new_zeros(hidden.shape, dtype=torch.promote_types(hidden.dtype, torch.float32))
