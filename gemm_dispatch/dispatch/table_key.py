"""What a table entry is filed under: a problem's class, and the bucket of its rows."""

from __future__ import annotations

from dataclasses import dataclass

from gemm_dispatch.layer_problem import AnyProblem, LayerProblem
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
    def layouts(self) -> dict[str, str]:
        return {"x": self.x_layout, "w": self.w_layout, "out": self.out_layout}

    @property
    def is_ragged(self) -> bool:
        return self.op == "group_gemm"

    def __str__(self) -> str:
        """Its spelling in tables. Defaults are left out, so a new field keeps old keys valid."""
        words = [self.op, self.dtype, f"E={self.groups}", f"N={self.n}", f"K={self.k}"]
        words += _unusual_memory(self)
        if self.bias:
            words.append("bias")
        if self.host_counts:
            words.append("counts=host")
        return " ".join(words)


@dataclass(frozen=True)
class LayerKey:
    """The same for a whole expert layer, whose rows are its tokens times `top_k`."""

    dtype: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    gating: str = "halves"
    """The activation's class: those that read `w13` alike cost alike."""
    x_layout: str = "row"
    w13_layout: str = "row"
    w2_layout: str = "row"
    out_layout: str = "row"
    alignment: int = VECTOR_BYTES
    w13_bias: bool = False
    w2_bias: bool = False
    map_size: int = 0
    """The experts of all ranks, of which these are a share; 0 without an expert map."""

    op = LayerProblem.op

    @staticmethod
    def of(problem: LayerProblem) -> LayerKey:
        operands = problem.x, problem.w13, problem.w2, problem.out
        return LayerKey(
            dtype_name(problem.dtype),
            problem.experts,
            problem.top_k,
            problem.hidden,
            problem.intermediate,
            problem.activation.gating,
            problem.x.layout,
            problem.w13.layout,
            problem.w2.layout,
            problem.out.layout,
            min(operand.alignment for operand in operands),
            w13_bias=problem.w13_bias is not None,
            w2_bias=problem.w2_bias is not None,
            map_size=problem.choices.map_size,
        )

    @property
    def layouts(self) -> dict[str, str]:
        weights = {"w13": self.w13_layout, "w2": self.w2_layout}
        return {"x": self.x_layout, **weights, "out": self.out_layout}

    def __str__(self) -> str:
        words = [self.op, self.dtype, f"E={self.experts}", f"top={self.top_k}"]
        words += [f"H={self.hidden}", f"I={self.intermediate}"]
        if self.gating != "halves":
            words.append(f"gating={self.gating}")
        words += _unusual_memory(self)
        words += [name for name in ("w13_bias", "w2_bias") if getattr(self, name)]
        if self.map_size:
            words.append(f"map={self.map_size}")
        return " ".join(words)


AnyKey = Key | LayerKey


def key_of(problem: AnyProblem) -> AnyKey:
    return LayerKey.of(problem) if isinstance(problem, LayerProblem) else Key.of(problem)


def _unusual_memory(key: AnyKey) -> list[str]:
    words = [f"{name}={layout}" for name, layout in key.layouts.items() if layout != "row"]
    return words if key.alignment == VECTOR_BYTES else [*words, f"align={key.alignment}"]


def bucket(rows: int) -> int:
    """Rounds up to a power of two or, past 64, to 1.5 times one if that is nearer."""
    power = 1 << max(rows - 1, 0).bit_length()
    between = power * 3 // 4
    return between if 64 < rows <= between else power
