"""The two ways to take tokens to their experts' ranks, and to add up what comes back."""

from __future__ import annotations

import torch
from torch import Tensor

from gemm_dispatch import settings
from gemm_dispatch.parallel.experts import Experts
from gemm_dispatch.parallel.headroom import headroom
from gemm_dispatch.parallel.packets import Packing
from gemm_dispatch.parallel.ranks import Ranks, Summary, require_agreement
from gemm_dispatch.torch_versions import is_compiling


def exact_exchange(
    ranks: Ranks, call: Summary, experts: Experts, hidden: Tensor, weights: Tensor, ids: Tensor
) -> Tensor:
    """Sends a token only to the ranks that it needs, after one sync to learn how many go where."""
    packing, packets = _ready_to_send(ranks, call, experts, hidden, weights, ids)
    gathered = call.gather(ranks, hidden.device)
    shares = gathered[:, Summary._fields.index("experts")]
    wanted = _wanted(ids, ends=shares.cumsum(0))
    counts = wanted.sum(1, keepdim=True)
    table = torch.cat([gathered, counts, ranks.swap(counts)], 1).cpu().tolist()
    summaries = [Summary(*row[:-2]) for row in table]
    require_agreement(summaries)
    sent_rows, received_rows = [row[-2] for row in table], [row[-1] for row in table]
    sent, received = sum(sent_rows), sum(received_rows)

    # By rank, then by token. `nonzero` would sync again.
    order = (1 - wanted).flatten().argsort(stable=True)[:sent]
    tokens = order % max(call.tokens, 1)
    batch = packing.empty(received)
    ranks.swap_rows(packets.index_select(0, tokens), sent_rows, batch, received_rows)

    fields = packing.fields(batch)
    first_expert = sum(summary.experts for summary in summaries[: ranks.own])
    results = experts.parts(fields.hidden, fields.weights, fields.ids - first_expert)
    returned = hidden.new_empty(sent, call.hidden_size)
    ranks.swap_rows(results, received_rows, returned, sent_rows)
    if experts.uses_headroom(hidden.dtype, call.top_k):
        returned = returned * _headrooms(ids, shares).flatten(0, 1)[order]

    total = _wide_zeros(hidden)
    # One rank's part holds a token at most once, so no two of its additions race.
    for owners, part in zip(tokens.split(sent_rows), returned.split(sent_rows), strict=True):
        total.index_add_(0, owners, part.to(total.dtype))
    return total


def fixed_exchange(
    ranks: Ranks, call: Summary, experts: Experts, hidden: Tensor, weights: Tensor, ids: Tensor
) -> Tensor:
    """Gives every token a slot on every rank, so no routing overflows and no size needs a sync."""
    packing, packets = _ready_to_send(ranks, call, experts, hidden, weights, ids)
    fields, slots = packing.fields(ranks.gather(packets).flatten(0, 1)), call.max_tokens
    shares = fields.sender_experts[::slots]
    first_expert = shares[: ranks.own].sum(dtype=torch.int32)
    results = experts.parts(fields.hidden, fields.weights, fields.ids - first_expert)
    returned = ranks.swap(results.view(ranks.count, slots, call.hidden_size))[:, : call.tokens]
    if experts.uses_headroom(hidden.dtype, call.top_k):
        returned = returned * _headrooms(ids, shares)

    total = _wide_zeros(hidden)
    for part in returned.unbind():
        total += part
    return total


def _ready_to_send(
    ranks: Ranks, call: Summary, experts: Experts, hidden: Tensor, weights: Tensor, ids: Tensor
) -> tuple[Packing, Tensor]:
    """This rank's packets, once nothing stands in the way of the whole exchange."""
    packing = Packing(hidden, call.top_k)
    packets = packing.pack(hidden, weights, ids, call.experts, call.max_tokens or call.tokens)
    packets = experts.cleared(packets, hidden, call.top_k, call.max_tokens)
    if is_compiling():
        return packing, packets
    if hidden.is_cuda and torch.cuda.is_current_stream_capturing():
        if not call.max_tokens:
            raise ValueError("max_tokens must be given in a CUDA graph: without it the call syncs")
    elif settings.checks_device_counts():
        require_agreement([Summary(*row) for row in call.gather(ranks, hidden.device).tolist()])
    return packing, packets


def _headrooms(ids: Tensor, shares: Tensor) -> Tensor:
    """`[ranks, tokens, 1]`, where rank r holds `shares[r]` experts."""
    ends = shares.cumsum(0)
    return headroom(ids, (ends - shares)[:, None, None], ends[:, None, None])


def _wanted(ids: Tensor, ends: Tensor) -> Tensor:
    """`[ranks, tokens]`: 1 where a token chose one of the experts that end at `ends[rank]`."""
    nobody = len(ends)
    owners = torch.bucketize(ids.T.long().contiguous(), ends, right=True)
    wanted = torch.zeros(nobody + 1, len(ids), dtype=torch.uint8, device=ids.device)
    return wanted.scatter_(0, owners.masked_fill_(ids.T < 0, nobody), 1)[:nobody]


def _wide_zeros(hidden: Tensor) -> Tensor:
    return hidden.new_zeros(hidden.shape, dtype=torch.promote_types(hidden.dtype, torch.float32))
