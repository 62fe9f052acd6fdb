"""What a table entry is filed under: a problem's class, and the bucket of its rows."""

from __future__ import annotations

from dataclasses import dataclass

from gemm_dispatch.formats import FORMATS, Format, kernels_format
from gemm_dispatch.layer_problem import AnyProblem, LayerProblem
from gemm_dispatch.problem import VECTOR_BYTES, Operand, Problem, dtype_name


def scheme_name(format: str, group_size: int) -> str:
    """A format and its group size. Smaller groups have more scales to read, and so cost more."""
    name, is_usual = str(kernels_format(format)), FORMATS[format].group_sizes[0] == group_size
    return name if is_usual or not group_size else f"{name}-g{group_size}"


def schemes() -> dict[str, tuple[Format, int]]:
    """By name, the first format and group size that has it."""
    named: dict[str, tuple[Format, int]] = {}
    for format in FORMATS.values():
        for group_size in format.group_sizes:
            named.setdefault(scheme_name(format.name, group_size), (format, group_size))
    return named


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
    x_scheme: str = ""
    """One of `schemes()`, or empty for a plain operand."""
    w_scheme: str = ""
    aligned: str = ""
    """Below a full `alignment`, the inputs that have one all the same: `x`, `x,w` or none."""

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
            x_scheme=_scheme_of(problem.x),
            w_scheme=_scheme_of(problem.w),
            aligned=aligned_inputs(problem.x.alignment, problem.w.alignment, problem.alignment),
        )

    def alignment_of(self, operand: str) -> int:
        return VECTOR_BYTES if operand in self.aligned.split(",") else self.alignment

    @property
    def layouts(self) -> dict[str, str]:
        return {"x": self.x_layout, "w": self.w_layout, "out": self.out_layout}

    @property
    def schemes(self) -> dict[str, str]:
        return {"x": self.x_scheme, "w": self.w_scheme}

    @property
    def is_ragged(self) -> bool:
        return self.op == "group_gemm"

    def __str__(self) -> str:
        """Its spelling in tables. Defaults are left out, so a new field keeps old keys valid."""
        words = [self.op, self.dtype, f"E={self.groups}", f"N={self.n}", f"K={self.k}"]
        words += _unusual_operands(self)
        if self.aligned:
            words.append(f"aligned={self.aligned}")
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
    w13_scheme: str = ""
    w2_scheme: str = ""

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
            w13_scheme=_scheme_of(problem.w13),
            w2_scheme=_scheme_of(problem.w2),
        )

    @property
    def layouts(self) -> dict[str, str]:
        weights = {"w13": self.w13_layout, "w2": self.w2_layout}
        return {"x": self.x_layout, **weights, "out": self.out_layout}

    @property
    def schemes(self) -> dict[str, str]:
        """Those of the activations follow from these."""
        return {"w13": self.w13_scheme, "w2": self.w2_scheme}

    def __str__(self) -> str:
        words = [self.op, self.dtype, f"E={self.experts}", f"top={self.top_k}"]
        words += [f"H={self.hidden}", f"I={self.intermediate}"]
        if self.gating != "halves":
            words.append(f"gating={self.gating}")
        words += _unusual_operands(self)
        words += [name for name in ("w13_bias", "w2_bias") if getattr(self, name)]
        if self.map_size:
            words.append(f"map={self.map_size}")
        return " ".join(words)


AnyKey = Key | LayerKey


def key_of(problem: AnyProblem) -> AnyKey:
    return LayerKey.of(problem) if isinstance(problem, LayerProblem) else Key.of(problem)


def aligned_inputs(x: int, w: int, least: int) -> str:
    """`Key.aligned`, from alignments. No kernel gains from aligned weights beside a crooked x."""
    if least == VECTOR_BYTES or x < VECTOR_BYTES:
        return ""
    return "x,w" if w == VECTOR_BYTES else "x"


def _scheme_of(operand: Operand) -> str:
    quantization = operand.quantization
    return scheme_name(quantization.format, quantization.group_size) if quantization else ""


def _unusual_operands(key: AnyKey) -> list[str]:
    words = [f"{name}:{scheme}" for name, scheme in key.schemes.items() if scheme]
    words += [f"{name}={layout}" for name, layout in key.layouts.items() if layout != "row"]
    return words if key.alignment == VECTOR_BYTES else [*words, f"align={key.alignment}"]


def bucket(rows: int) -> int:
    """Rounds up to a power of two or, past 64, to 1.5 times one if that is nearer."""
    power = 1 << max(rows - 1, 0).bit_length()
    between = power * 3 // 4
    return between if 64 < rows <= between else power
