"""What a `fused_moe` call asks for, without its data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemm_dispatch.activations import Activation
from gemm_dispatch.formats import activation_format
from gemm_dispatch.problem import (
    Allocation,
    Changeable,
    Device,
    Operand,
    Problem,
    Scaled,
    dtype_name,
)


class LayerTensors(NamedTuple):
    """A call's tensors. `hidden` and the weights are a caller's, or else `Array`s for a kernel."""

    hidden: Any
    w13: Any
    w2: Any
    topk_weights: Tensor
    topk_ids: Tensor
    w13_bias: Tensor | None = None
    w2_bias: Tensor | None = None
    expert_map: Tensor | None = None
    out: Any = None
    """None until the op has allocated it."""

    def of_tokens(self, some: slice) -> LayerTensors:
        hidden = self.hidden.rows(some) if isinstance(self.hidden, Scaled) else self.hidden[some]
        others = {name: getattr(self, name)[some] for name in ("topk_weights", "topk_ids", "out")}
        return self._replace(hidden=hidden, **others)


class Choices(NamedTuple):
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
class LayerProblem(Changeable):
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
    weighs_inputs: bool = False
    """Whether the routing weights multiply the experts' inputs, and not their outputs."""
    derived: dict[str, Any] = field(default_factory=dict, init=False, compare=False, repr=False)
    """What backends have worked out from it, or from the one that it was `resized` from."""

    op = "fused_moe"

    @property
    def rows(self) -> int:
        """One for each choice of each token."""
        return self.tokens * self.top_k

    @property
    def own_share(self) -> float:
        """Of those, how many to expect that are not another rank's."""
        mapped = self.choices.map_size
        return self.experts / mapped if 0 < self.experts < mapped else 1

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
        return self.dtype == torch.float16 and not self.weighs_inputs

    @property
    def formats(self) -> set[str | None]:
        """Of its weights."""
        return {self.w13.format, self.w2.format}

    @property
    def is_quantized(self) -> bool:
        return bool(self.w13.quantization or self.w2.quantization)

    def but(self, **changes: Any) -> LayerProblem:
        return Changeable.but(self, derived={}, **changes)

    def resized(self, tokens: int) -> LayerProblem:
        return Changeable.but(self, tokens=tokens, derived=self.derived.copy())

    def with_rows(self, rows: int) -> LayerProblem | None:
        """The same call on as many tokens as have at most `rows` choices."""
        return self.resized(rows // self.top_k)

    def on_fresh_rows(self, rows: int, allocate: Allocation) -> LayerProblem:
        """The same weights on so many tokens that torch has just allocated."""
        tokens = allocate(rows, self.hidden, self.dtype, None)
        return self.but(tokens=rows, x=tokens, out=tokens)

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
