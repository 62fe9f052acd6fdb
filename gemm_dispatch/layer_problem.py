"""What a `fused_moe` call asks for, without its data."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from gemm_dispatch.formats import activation_format
from gemm_dispatch.problem import Device, Operand, Problem, dtype_name


@dataclass(frozen=True)
class Activation:
    name: str
    gating: str
    """Where `w13` keeps gate and up: in `halves`, `interleaved`, or `none` if it has only one."""

    @property
    def width(self) -> int:
        """Rows of `w13` for each intermediate value."""
        return 1 if self.gating == "none" else 2


ACTIVATIONS = {
    activation.name: activation
    for activation in (
        Activation("silu", "halves"),
        Activation("gelu", "halves"),
        Activation("gelu_tanh", "halves"),
        Activation("relu2", "none"),
        Activation("swiglu_oai", "interleaved"),
    )
}


@dataclass(frozen=True)
class Choices:
    """How the `[tokens, top_k]` ids and weights, and any expert map, lie in memory."""

    ids_dtype: torch.dtype
    ids_strides: tuple[int, int]
    weights_dtype: torch.dtype
    weights_strides: tuple[int, int]
    map_dtype: torch.dtype | None = None
    """None without an expert map."""
    map_size: int = 0
    map_stride: int = 1


@dataclass(frozen=True)
class LayerProblem:
    """`w13` and `w2` are seen as `[expert, n, k]`, like a `Problem`'s weights."""

    device: Device
    dtype: torch.dtype
    tokens: int
    top_k: int
    experts: int
    hidden: int
    intermediate: int
    activation: Activation
    choices: Choices
    x: Operand
    w13: Operand
    w2: Operand
    out: Operand
    w13_bias: Operand | None = None
    w2_bias: Operand | None = None
    batch_invariant: bool = False

    op = "fused_moe"

    @property
    def rows(self) -> int:
        """One for each choice of each token."""
        return self.tokens * self.top_k

    @property
    def projected(self) -> int:
        """The rows of an expert's `w13`."""
        return self.activation.width * self.intermediate

    @property
    def is_empty(self) -> bool:
        return self.tokens == 0 or self.hidden == 0

    @property
    def is_zero(self) -> bool:
        """Whether the sizes alone say that nothing is added to the result."""
        return 0 in (self.top_k, self.experts) or (self.intermediate == 0 and not self.w2_bias)

    @property
    def multiplies(self) -> bool:
        return 0 not in (self.rows, self.experts, self.hidden, self.intermediate)

    @property
    def weighs_products(self) -> bool:
        """Whether the second GEMM applies the routing weights, which is otherwise free later on.

        In float16 an expert's output may overflow where its weighted term does not.
        """
        return self.dtype == torch.float16

    @property
    def is_quantized(self) -> bool:
        return bool(self.w13.quantization or self.w2.quantization)

    def __str__(self) -> str:
        formats = "".join(
            f", {w.quantization} {name} on {activation_format(w.format) or 'unquantised'} "
            "activations"
            for name, w in (("w13", self.w13), ("w2", self.w2))
            if w.quantization
        )
        return (
            f"{self.op} {dtype_name(self.dtype)} {self.activation.name} E={self.experts} "
            f"T={self.tokens} top {self.top_k} H={self.hidden} I={self.intermediate}{formats}"
        )


AnyProblem = Problem | LayerProblem
