"""One description of a `fused_moe` call, with the methods of a `Case`."""

import dataclasses
import functools

import torch

from gemm_dispatch import QuantizedTensor, explain, fused_moe
from gemm_dispatch.ops.layer import fused_moe_problem
from harness.layer_reference import LayerReference, local_experts
from harness.memory import Guarded


@dataclasses.dataclass
class LayerCase:
    hidden: torch.Tensor
    w13: torch.Tensor
    w2: torch.Tensor
    weights: torch.Tensor
    ids: torch.Tensor
    activation: str = "silu"
    w13_bias: torch.Tensor | None = None
    w2_bias: torch.Tensor | None = None
    expert_map: torch.Tensor | None = None
    weights_on_input: bool = False

    op = "fused_moe"

    @property
    def args(self):
        return self.hidden, self.w13, self.w2, self.weights, self.ids

    @property
    def kwargs(self):
        names = "activation", "w13_bias", "w2_bias", "expert_map"
        only_fused = {"weights_on_input": True} if self.weights_on_input else {}
        return {name: getattr(self, name) for name in names} | only_fused

    def __call__(self, **kwargs):
        return fused_moe(*self.args, **self.kwargs | kwargs)

    def problem(self, **kwargs):
        return fused_moe_problem(*self.args, **self.kwargs | kwargs)

    def explain(self, **kwargs):
        return explain(fused_moe, *self.args, **self.kwargs | kwargs)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def map(self, function):
        """This case with `function` applied to each of its tensors."""
        kinds = torch.Tensor, QuantizedTensor
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, kinds)}
        return self.but(**{name: function(value) for name, value in tensors.items()})

    def new_out(self, layout="row"):
        return Guarded(self.hidden.shape, self.hidden.dtype, self.hidden.device, layout)

    def check(self, result):
        self.reference.check(result)

    @functools.cached_property
    def reference(self):
        return LayerReference(self)

    def poison_unused(self):
        """Makes NaN of all that must not count: idle experts, and the invalid pairs' weights."""
        local = local_experts(self.ids, self.expert_map, len(self.w2))
        idle = sorted(set(range(len(self.w2))) - set(local))
        for tensor in (self.w13, self.w2, self.w13_bias, self.w2_bias):
            if tensor is not None:
                tensor[idle] = torch.nan
        invalid = torch.tensor(local, device=self.ids.device).view(self.ids.shape) < 0
        self.weights.masked_fill_(invalid, torch.nan)
        return self


def choose(tokens, top_k, experts, *, skew=0.0, seed=0):
    """Distinct experts for each token, as popular as Zipf's law with the exponent `skew` says."""
    generator = torch.Generator().manual_seed(seed)
    popularity = (torch.randperm(experts, generator=generator) + 1.0) ** -skew
    noise = torch.empty(tokens, experts).exponential_(generator=generator)
    return (popularity / noise).topk(top_k).indices.int()


def make_layer(
    device,
    ids,
    experts,
    hidden,
    intermediate,
    dtype=torch.bfloat16,
    *,
    activation="silu",
    x="row",
    w="row",
    bias=None,
    routing="row",
    weights_dtype=torch.float32,
    seed=0,
):
    """Random operands in guarded memory. `x`, `w`, `bias` and `routing` name their layouts.

    Gate and up have a deviation of 3, which reaches `swiglu_oai`'s limits.
    """
    generator = torch.Generator(device).manual_seed(seed)

    def random_tensor(shape, layout, scale=1.0, dtype=dtype):
        values = torch.randn(shape, generator=generator, device=device) * scale
        return Guarded(shape, dtype, device, layout).tensor.copy_(values)

    ids = torch.as_tensor(ids)
    projected = intermediate * (1 if activation == "relu2" else 2)
    return LayerCase(
        random_tensor((len(ids), hidden), x),
        random_tensor((experts, projected, hidden), w, 3 * max(hidden, 1) ** -0.5),
        random_tensor((experts, hidden, intermediate), w, max(intermediate, 1) ** -0.5 / 4),
        random_tensor(ids.shape, routing, dtype=weights_dtype),
        Guarded(ids.shape, ids.dtype, device, routing).tensor.copy_(ids),
        activation,
        *(bias and random_tensor((experts, n), bias) for n in (projected, hidden)),
    )
