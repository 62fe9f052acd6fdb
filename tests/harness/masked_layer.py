"""Cases of `masked_moe`."""

import torch

from gemm_dispatch import masked_moe
from harness.layers import make_layer
from harness.memory import poison
from harness.quantized import quantized_layer

COUNTS, CAPACITY = [0, 150, 1, 67], 150


class Buffers:
    """The tokens of a layer in which each has one expert, at a weight of 1."""

    def __init__(
        self,
        device,
        format=None,
        dtype=torch.bfloat16,
        *,
        counts=COUNTS,
        capacity=CAPACITY,
        hidden=272,
        inner=160,
        bias="row",
        **options,
    ):
        self.counts = torch.tensor(counts, dtype=torch.int32, device=device)
        ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))[:, None]
        case = make_layer(device, ids, len(counts), hidden, inner, dtype, bias=bias, **options)
        case.weights.fill_(1)
        self.case = case = quantized_layer(case, format) if format else case
        self.valid = torch.arange(capacity, device=device) < self.counts[:, None]
        self.hidden = poison(case.hidden.new_empty(len(counts), capacity, hidden))
        self.hidden[self.valid] = case.hidden

    def __call__(self, hidden=None, counts=None, op=masked_moe, **options):
        case, options = self.case, self.case.kwargs | options
        del options["expert_map"]
        counts = self.counts if counts is None else counts
        return op(self.hidden if hidden is None else hidden, case.w13, case.w2, counts, **options)

    def check(self, result):
        self.case.check(result[self.valid])
