"""One description of a `tf32_hc_prenorm_gemm` call, as a `Case` whose result is `(d, s)`."""

import dataclasses

import torch

from gemm_dispatch import tf32_hc_prenorm_gemm
from gemm_dispatch.ops.prenorm import prenorm_problem
from harness.memory import Guarded, poison
from harness.reference import Reference


def _in_tf32(b):
    """11 significant bits, with ties away from zero."""
    mantissa, exponent = torch.frexp(b.double())
    return torch.ldexp((mantissa.abs() * 2048 + 0.5).floor() * mantissa.sign() / 2048, exponent)


class _GuardedPair:
    def __init__(self, *parts):
        self._parts, self.tensor = parts, tuple(part.tensor for part in parts)

    def take(self):
        return tuple(part.take() for part in self._parts)


@dataclasses.dataclass
class PrenormCase:
    a: torch.Tensor
    b: torch.Tensor
    splits: int | None = None

    op = "tf32_hc_prenorm_gemm"

    @property
    def shapes(self):
        rows = (len(self.a),) if self.splits is None else (self.splits, len(self.a))
        return (*rows, len(self.b)), rows

    def blanks(self):
        return tuple(poison(self.b.new_empty(shape)) for shape in self.shapes)

    def __call__(self, function=tf32_hc_prenorm_gemm, out=None, **kwargs):
        out = out or self.blanks()
        assert function(self.a, self.b, *out, self.splits, **kwargs) is None
        return out

    def problem(self, out=None):
        return prenorm_problem(self.a, self.b, *(out or self.blanks()), self.splits)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def new_out(self, layout="row"):
        """`layout` is that of both results, or a pair."""
        layouts = (layout, layout) if isinstance(layout, str) else layout
        each = zip(self.shapes, layouts, strict=True)
        return _GuardedPair(
            *(Guarded(shape, self.b.dtype, self.b.device, at) for shape, at in each)
        )

    def check(self, result):
        d, s = (tensor.detach() for tensor in result)
        a, b, k = self.a.detach().double(), _in_tf32(self.b.detach()), self.a.shape[1]
        blocks, parts = -(-k // 128), self.splits or 1
        for part in range(parts):
            ks = slice(blocks * part // parts * 128, blocks * (part + 1) // parts * 128)
            x, w, at = a[:, ks], b[:, ks], part if self.splits else ...
            Reference(x @ w.T, x.abs() @ w.abs().T, k, torch.float32).check(d[at])
            Reference(x.square().sum(1), x.square().sum(1), k, torch.float32).check(s[at])


def make_prenorm(device, m, n, k, splits=None, *, a="row", b="row", seed=0):
    """Random operands in guarded memory. `a` and `b` name their layouts."""
    generator = torch.Generator(device).manual_seed(seed)

    def normal(shape, dtype, layout):
        values = torch.randn(shape, generator=generator, device=device)
        return Guarded(shape, dtype, device, layout).tensor.copy_(values)

    return PrenormCase(normal((m, k), torch.bfloat16, a), normal((n, k), torch.float32, b), splits)
