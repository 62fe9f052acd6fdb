"""One description of a call that serves all four ops."""

import dataclasses
import functools
import itertools
import random

import pytest
import torch

import gemm_dispatch
from gemm_dispatch.ops.explain import PROBLEM_OF
from harness.memory import Guarded, poison
from harness.reference import Reference

OPS = ["group_gemm", "batched_gemm", "gemm", "linear"]
HALVES = [pytest.param(torch.float16, id="fp16"), pytest.param(torch.bfloat16, id="bf16")]
DTYPES = [*HALVES, pytest.param(torch.float32, id="fp32")]


@dataclasses.dataclass
class Case:
    op: str
    x: torch.Tensor
    w: torch.Tensor
    """Always `[..., N, K]`, whichever way the op takes it."""
    bias: torch.Tensor | None = None
    sizes: list[int] | None = None
    """The rows that each expert really has, whatever `routing` claims."""
    routing: dict = dataclasses.field(default_factory=dict)
    """`expert_counts` or `offsets`, as `group_gemm` gets it."""

    @property
    def function(self):
        return getattr(gemm_dispatch, self.op)

    @property
    def args(self):
        return self.x, self.w.mT if self.op in ("batched_gemm", "gemm") else self.w

    @property
    def kwargs(self):
        return {"bias": self.bias, **self.routing}

    @property
    def out_shape(self):
        return (*self.x.shape[:-1], self.w.shape[-2])

    def __call__(self, **kwargs):
        return self.function(*self.args, **self.kwargs, **kwargs)

    def problem(self, **kwargs):
        return PROBLEM_OF[self.op](*self.args, **self.kwargs, **kwargs)

    def explain(self, **kwargs):
        return gemm_dispatch.explain(self.function, *self.args, **self.kwargs, **kwargs)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def new_out(self, layout="row"):
        return Guarded(self.out_shape, self.x.dtype, self.x.device, layout)

    def check(self, result):
        self.reference.check(result)

    @functools.cached_property
    def reference(self):
        x, w = self.x.detach().double(), self.w.detach().double()
        bias = w.new_zeros(w.shape[:-1]) if self.bias is None else self.bias.detach().double()
        magnitude = self._multiply(x.abs(), w.abs(), bias.abs())
        return Reference(self._multiply(x, w, bias), magnitude, x.shape[-1], self.x.dtype)

    def _multiply(self, x, w, bias):
        if self.sizes is None:
            return x @ w.mT + bias.unsqueeze(-2)
        result = x.new_zeros(self.out_shape)
        ranges = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        for expert, (start, end) in enumerate(ranges):
            if end > start:
                result[start:end] = x[start:end] @ w[expert].T + bias[expert]
        return result


def make_case(
    op, device, sizes, n, k, dtype=torch.bfloat16, *, x="row", w="row", bias=None, tail=0, seed=0
):
    """Random operands in guarded memory. `x`, `w` and `bias` name their layouts.

    `group_gemm` gets `sizes` as int32 counts on `device`, and `tail` more rows that no expert owns;
    those rows and the idle experts' weights are NaN. `batched_gemm` gets a batch of the largest
    size for each size, and `gemm` and `linear` get all the rows at once.
    """
    generator = torch.Generator(device).manual_seed(seed)

    def random_tensor(shape, layout):
        values = torch.randn(shape, generator=generator, device=device)
        return Guarded(shape, dtype, device, layout).tensor.copy_(values)

    groups = () if op in ("gemm", "linear") else (len(sizes),)
    rows = (*groups, max(sizes, default=0)) if op == "batched_gemm" else (sum(sizes) + tail,)
    case = Case(op, random_tensor((*rows, k), x), random_tensor((*groups, n, k), w))
    if bias:
        case.bias = random_tensor((*groups, n), bias)
    if op == "group_gemm":
        counts = torch.tensor(sizes, dtype=torch.int32, device=device)
        case.sizes, case.routing = list(sizes), {"expert_counts": counts}
        poison(case.x[sum(sizes) :])
        case.w.masked_fill_((counts == 0)[:, None, None], torch.nan)
    return case


def ones_case(device, sizes, n=64, k=64, dtype=torch.bfloat16, tail=0):
    """A `group_gemm` in which expert e gives K * (e + 1) everywhere."""
    case = make_case("group_gemm", device, sizes, n, k, dtype, tail=tail)
    case.x[: sum(sizes)] = 1
    case.w.copy_(torch.arange(1, len(sizes) + 1, device=device)[:, None, None])
    return case


def skewed(experts, rows, seed=0):
    """Zipf-distributed counts, with the popular experts anywhere."""
    generator = random.Random(seed)
    popularity = [rank**-1.5 for rank in generator.sample(range(1, experts + 1), experts)]
    picks = generator.choices(range(experts), popularity, k=rows)
    return [picks.count(expert) for expert in range(experts)]
