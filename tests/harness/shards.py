"""A whole layer cut into the ranks' parts. Every rank makes the same one, and takes its own."""

import dataclasses
import itertools

import torch
import torch.distributed as dist

from gemm_dispatch.parallel import expert_parallel_moe
from harness.layers import LayerCase, choose, make_layer
from harness.reference import describe_errors


def _spans(counts):
    return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(counts)])]


@dataclasses.dataclass
class Shards:
    whole: LayerCase
    tokens: list[int]
    experts: list[int]
    group: object = None

    @property
    def own_tokens(self):
        return _spans(self.tokens)[dist.get_rank(self.group)]

    @property
    def own(self):
        """This rank's tokens and experts, with global ids."""
        case = self._with_experts(_spans(self.experts)[dist.get_rank(self.group)])
        names = "hidden", "weights", "ids"
        return case.but(**{name: getattr(case, name)[self.own_tokens] for name in names})

    def __call__(self, exchange, **changes):
        """`changes` are the call's other keywords, or replace this rank's tensors."""
        keywords = {n: changes.pop(n) for n in ("out", "backend", "max_tokens") if n in changes}
        if exchange == "fixed":
            keywords.setdefault("max_tokens", max(*self.tokens, 1))
        own = self.own.but(**changes)
        keywords |= {name: value for name, value in own.kwargs.items() if name != "expert_map"}
        return expert_parallel_moe(*own.args, group=self.group, **keywords)

    def check(self, result):
        """It must lie between the sums of the least and the most that each rank may return."""
        hidden = self.whole.hidden
        wide = torch.promote_types(hidden.dtype, torch.float32)
        bounds = hidden.new_zeros(2, *hidden.shape, dtype=wide)
        for span in _spans(self.experts):
            if span.stop > span.start:
                part = self._with_experts(span).but(ids=self.whole.ids.long() - span.start)
                bounds += torch.stack(part.reference.bounds)
        low, high = bounds[:, self.own_tokens].to(hidden.dtype)
        assert (result.shape, result.dtype, result.device) == (low.shape, low.dtype, low.device)
        right = (low <= result) & (result <= high)
        assert right.all(), describe_errors(~right, result, (low.double() + high.double()) / 2)

    def check_against_one_process(self, result):
        expected = self.whole()[self.own_tokens].double()
        largest = expected.abs().max() if expected.numel() else 0
        tolerance = float(largest) * max(2 * torch.finfo(result.dtype).eps, 1e-5)
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=tolerance)

    def _with_experts(self, span):
        tensors = {n: getattr(self.whole, n) for n in ("w13", "w2", "w13_bias", "w2_bias")}
        return self.whole.but(**{n: t[span] for n, t in tensors.items() if t is not None})


def make_shards(device, tokens, experts, *, ids=None, top_k=3, sizes=(64, 32), **options):
    """`tokens` and `experts` are per rank. A smaller group takes the first few."""
    count = dist.get_world_size()
    tokens, experts = list(tokens[:count]), list(experts[:count])
    if ids is None:
        ids = choose(sum(tokens), top_k, sum(experts))
    return Shards(make_layer(device, ids, sum(experts), *sizes, **options), tokens, experts)
