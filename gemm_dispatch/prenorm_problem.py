"""What a `tf32_hc_prenorm_gemm` call asks for, without its data."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from gemm_dispatch.problem import Operand, Problem

PRENORM_OP = "tf32_hc_prenorm_gemm"
PART_BLOCK = 128


@dataclass(frozen=True)
class PrenormProblem(Problem):
    """`x` is the bf16 `a`, `w` the fp32 `b` and `out` is `d`. Its groups are the parts of K."""

    squares: Operand = field(kw_only=True)

    @property
    def op(self) -> str:
        return PRENORM_OP

    @property
    def alignment(self) -> int:
        return min(self.x.alignment, self.w.alignment)

    @property
    def is_empty(self) -> bool:
        return self.rows == 0

    def __str__(self) -> str:
        return f"{self.op} M={self.rows} N={self.n} K={self.k}, K in {self.groups} part(s)"


def parts_of_k(k: int, parts: int) -> list[slice]:
    """Each is a nearly equal number of blocks."""
    blocks = -(-k // PART_BLOCK)
    edges = (min(blocks * part // parts * PART_BLOCK, k) for part in range(parts + 1))
    return list(itertools.starmap(slice, itertools.pairwise(edges)))
