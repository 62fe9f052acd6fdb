"""The ops that a shape list can name, and the table entries that its rows stand for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gemm_dispatch.dispatch.table_key import Key
from gemm_dispatch.ops.dense import batched_gemm_problem, gemm_problem, permute102_problem
from gemm_dispatch.ops.grouped import group_gemm_problem
from gemm_dispatch.ops.integer import int_matmul_problem, int_scaled_matmul_problem
from gemm_dispatch.ops.linear import linear_problem
from gemm_dispatch.ops.prenorm import prenorm_problem
from gemm_dispatch.problem import Problem
from gemm_dispatch.tune.jobs import Job

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
FLOATS = tuple(DTYPES.values())
MAX_TYPED_SIZE = 1 << 24
_MAX_EXPERTS = 1 << 16
_MAX_ELEMENTS = 1 << 36


def dtype_named(text: str) -> str:
    """Torch's name for a dtype in any usual spelling. Other text passes through."""
    name = text.lower().removeprefix("torch.")
    return (DTYPES | {"half": "float16", "float": "float32"}).get(name, name)


@dataclass(frozen=True)
class Shape:
    """`[m, k] @ [k, n]`, where `m` is for each of a batch, but for all the experts together."""

    m: int
    k: int
    n: int
    op: str = ""
    dtype: str = ""
    batch: int | None = None
    experts: int | None = None

    @property
    def groups(self) -> int:
        return (self.batch or 1) * (self.experts or 1)

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in vars(self).items() if value)


class Op(NamedTuple):
    problem: Callable[[Shape, Callable[..., Tensor]], Problem]
    """That of the usual call, given a function that makes a tensor of the shape's dtype."""
    groups: str = ""
    """The column that it needs besides m, k and n."""
    dtypes: tuple[str, ...] = FLOATS


def _group_gemm(s: Shape, new: Callable[..., Tensor]) -> Problem:
    counts = new(s.groups, dtype=torch.int32)
    return group_gemm_problem(new(s.m, s.k), new(s.groups, s.n, s.k), counts)


def _batched_gemm(s: Shape, new: Callable[..., Tensor]) -> Problem:
    return batched_gemm_problem(new(s.groups, s.m, s.k), new(s.groups, s.k, s.n))


def _permute102(s: Shape, new: Callable[..., Tensor]) -> Problem:
    return permute102_problem(new(s.groups, s.n), new(s.m, s.groups, s.k), new(s.groups, s.k, s.n))


def _prenorm(s: Shape, new: Callable[..., Tensor]) -> Problem:
    wide = functools.partial(new, dtype=torch.float32)
    a = new(s.m, s.k, dtype=torch.bfloat16)
    return prenorm_problem(a, wide(s.n, s.k), wide(s.m, s.n), wide(s.m))


def _integers(s: Shape, new: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
    """`b` is stored `[N, K]`, as in torchao's benchmark."""
    return new(s.m, s.k, dtype=torch.int8), new(s.n, s.k, dtype=torch.int8).T


OPS = {
    "group_gemm": Op(_group_gemm, "experts"),
    "batched_gemm": Op(_batched_gemm, "batch"),
    "permute102_baddbmm_permute102": Op(_permute102, "batch"),
    "gemm": Op(lambda s, new: gemm_problem(new(s.m, s.k), new(s.k, s.n))),
    "linear": Op(lambda s, new: linear_problem(new(s.m, s.k), new(s.n, s.k))),
    "tf32_hc_prenorm_gemm": Op(_prenorm, dtypes=("bfloat16",)),
    "int_matmul": Op(
        lambda s, new: int_matmul_problem(*_integers(s, new)), dtypes=(*FLOATS, "int8", "int32")
    ),
    "int_scaled_matmul": Op(
        lambda s, new: int_scaled_matmul_problem(*_integers(s, new), new(s.m, 1)),
        dtypes=(*FLOATS, "int8"),
    ),
}
INT8_OPS = ("int_matmul", "int_scaled_matmul")


def ops_of(shape: Shape) -> Sequence[str]:
    """The op that it names, or those that its other columns imply."""
    if shape.op:
        return [shape.op]
    if shape.groups > 1:
        return ["group_gemm" if shape.groups == shape.experts else "batched_gemm"]
    # Nothing says how the weights are stored, and each way has its own entries.
    return INT8_OPS if shape.dtype == "int8" else ["linear", "gemm"]


def require_sound(shape: Shape) -> None:
    """Raises `ValueError` if its fields contradict each other, or no machine could hold it."""
    if shape.op and shape.op not in OPS:
        raise ValueError(f"op must be one of {', '.join(OPS)}, got {shape.op!r:.60}")
    counts = {"batch": shape.batch, "experts": shape.experts}
    if not shape.op and shape.groups not in (shape.batch, shape.experts, 1):
        raise ValueError("no op takes both batch and experts; leave one empty")
    for name in ops_of(shape):
        op = OPS[name]
        if shape.dtype and shape.dtype not in op.dtypes:
            expected = ", ".join(op.dtypes)
            raise ValueError(f"{name}'s dtype must be one of {expected}, got {shape.dtype!r:.60}")
        for column, count in counts.items():
            if column == op.groups and count is None:
                raise ValueError(f"{name} needs a value for {column}")
            if column != op.groups and count not in (None, 1):
                raise ValueError(f"{name} takes no {column}, got {count}")
    if (shape.experts or 1) > _MAX_EXPERTS:
        raise ValueError(f"experts must be at most {_MAX_EXPERTS}, got {shape.experts}")
    rows = shape.m * (shape.batch or 1)
    largest = max(rows * shape.k, rows * shape.n, shape.groups * shape.n * shape.k)
    if largest > _MAX_ELEMENTS:
        raise ValueError(
            f"too large: one tensor would have {largest:.1e} elements, "
            f"and the limit is {_MAX_ELEMENTS:.1e}"
        )


def shape_jobs(shape: Shape, default_dtype: str) -> list[Job]:
    """Each key comes from the op's own reading of tensors without data, so a real call finds it."""
    dtype = getattr(torch, shape.dtype if shape.dtype in FLOATS else default_dtype)
    new = functools.partial(torch.empty, dtype=dtype, device="meta")
    return [Job(Key.of(OPS[name].problem(shape, new)), shape.m) for name in ops_of(shape)]
