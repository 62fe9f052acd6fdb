"""What a table entry is filed under: a problem's class, and the bucket of its rows."""

from __future__ import annotations

from dataclasses import dataclass

from gemm_dispatch.problem import VECTOR_BYTES, Problem, dtype_name


@dataclass(frozen=True)
class Key:
    """All of a problem but its rows and its exact strides. The defaults are the usual call."""

    op: str
    dtype: str
    groups: int
    n: int
    k: int
    x_layout: str = "row"
    w_layout: str = "row"
    out_layout: str = "row"
    alignment: int = VECTOR_BYTES
    bias: bool = False
    host_counts: bool = False
    """Whether a GPU's counts come from the host, which admits other kernels."""

    @staticmethod
    def of(problem: Problem) -> Key:
        return Key(
            problem.op,
            dtype_name(problem.dtype),
            problem.groups,
            problem.n,
            problem.k,
            problem.x.layout,
            problem.w.layout,
            problem.out.layout,
            problem.alignment,
            bias=problem.bias is not None,
            host_counts=bool(problem.counts and problem.counts.on_host and problem.device.is_cuda),
        )

    @property
    def is_ragged(self) -> bool:
        return self.op == "group_gemm"

    def __str__(self) -> str:
        """Its spelling in tables. Defaults are left out, so a new field keeps old keys valid."""
        words = [self.op, self.dtype, f"E={self.groups}", f"N={self.n}", f"K={self.k}"]
        layouts = {"x": self.x_layout, "w": self.w_layout, "out": self.out_layout}
        words += [f"{name}={layout}" for name, layout in layouts.items() if layout != "row"]
        if self.alignment != VECTOR_BYTES:
            words.append(f"align={self.alignment}")
        if self.bias:
            words.append("bias")
        if self.host_counts:
            words.append("counts=host")
        return " ".join(words)


def bucket(rows: int) -> int:
    """Rounds up to a power of two or, past 64, to 1.5 times one if that is nearer."""
    power = 1 << max(rows - 1, 0).bit_length()
    between = power * 3 // 4
    return between if 64 < rows <= between else power
