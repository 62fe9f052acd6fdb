"""What a call asks for, without its data: `out[g, m, n] = x[g, m, :] . w[g, n, :] + bias[g, n]`."""

from __future__ import annotations

import functools
import math
import platform
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

_Changeable = TypeVar("_Changeable", bound="Changeable")

VECTOR_BYTES = 16
HALF_DTYPES = (torch.float16, torch.bfloat16)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Device(NamedTuple):
    handle: torch.device
    name: str
    capability: tuple[int, int] = (0, 0)
    multiprocessors: int = 0
    memory_bytes_per_us: float = 0
    """The datasheet's figure; 0 where torch does not know it."""

    @property
    def is_cuda(self) -> bool:
        return self.handle.type == "cuda"

    @staticmethod
    def current() -> Device:
        return Device.of(torch.device("cuda" if torch.cuda.is_available() else "cpu"))

    @staticmethod
    def of(handle: torch.device) -> Device:
        if handle.type == "cuda" and handle.index is None:
            handle = torch.device("cuda", torch.cuda.current_device())
        return _describe(handle)


@functools.cache
def _describe(handle: torch.device) -> Device:
    if handle.type == "cuda":
        card = torch.cuda.get_device_properties(handle)
        kilohertz, bits = (getattr(card, f"memory_{x}", 0) for x in ("clock_rate", "bus_width"))
        bandwidth = 2 * kilohertz / 1000 * bits / 8
        capability = card.major, card.minor
        return Device(handle, card.name, capability, card.multi_processor_count, bandwidth)
    return Device(handle, _processor_name() if handle.type == "cpu" else handle.type)


def _processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


class Scaled(NamedTuple):
    """A quantised operand, as kernels take it."""

    values: torch.Tensor
    scales: torch.Tensor | None
    extras: tuple[torch.Tensor, ...] = ()

    def rows(self, some: slice | torch.Tensor) -> Scaled:
        """Of activations. By way of bytes, since not every torch can index FP8."""
        assert self.scales is not None
        values, scales = self.values.view(torch.uint8)[some], self.scales[some]
        if isinstance(some, torch.Tensor):  # indexing keeps the order of the strides
            values, scales = values.contiguous(), scales.contiguous()
        return Scaled(values.view(self.values.dtype), scales)


Array = torch.Tensor | Scaled


class Quantization(NamedTuple):
    format: str
    group_size: int
    """How many values along K share a scale; 0 for all."""
    scales: Operand | None
    """As `[group, block of rows, block of K]`. Only `int8` may have none, meaning ones."""
    scales_dtype: torch.dtype = torch.float32
    extras: tuple[Operand, ...] = ()
    """The format's other parts, like the scales."""
    label: str = ""
    """For people, where the format's name is not enough."""

    def __str__(self) -> str:
        return self.label or self.format


class Operand(NamedTuple):
    """How a `[group, row, col]` array lies in memory. Strides are in elements."""

    group: int
    row: int
    col: int
    alignment: int = VECTOR_BYTES
    """The most bytes, up to 16, that divide its address and every stride but the unit one."""
    quantization: Quantization | None = None
    """With one, the elements are bytes."""

    @staticmethod
    def of(
        sizes: tuple[int, int, int],
        strides: tuple[int, int, int],
        address: int,
        itemsize: int,
        quantization: Quantization | None = None,
    ) -> Operand:
        if 0 in sizes:
            return Operand(0, 0, 1, VECTOR_BYTES, quantization)
        # The stride of a dimension of size 1 is arbitrary: make it the most convenient one.
        group = strides[0] if sizes[0] > 1 else 0
        col = strides[2] if sizes[2] > 1 else 1
        row = strides[1] if sizes[1] > 1 else int(col != 1)
        outer = row if col == 1 else col if row == 1 else math.gcd(row, col)
        alignment = math.gcd(VECTOR_BYTES, address, group * itemsize, outer * itemsize)
        return Operand(group, row, col, alignment, quantization)

    @staticmethod
    def contiguous(
        groups: int, rows: int, cols: int, itemsize: int, quantization: Quantization | None = None
    ) -> Operand:
        """As torch allocates it."""
        return Operand.of((groups, rows, cols), (rows * cols, cols, 1), 0, itemsize, quantization)

    @property
    def strides(self) -> tuple[int, int, int]:
        return self.group, self.row, self.col

    @property
    def format(self) -> str | None:
        return self.quantization.format if self.quantization else None

    @property
    def layout(self) -> str:
        """`row` when rows are contiguous, `col` when columns are, else `strided`."""
        return "row" if self.col == 1 else "col" if self.row == 1 else "strided"


Allocation = Callable[[int, int, torch.dtype, str | None], Operand]
"""How so many rows and columns of a dtype or a format lie when they are new."""


class Counts(NamedTuple):
    """How the sizes of ragged groups are given. Host counts are always contiguous int64."""

    on_host: bool = False
    cumulative: bool = False
    dtype: torch.dtype = torch.int32
    stride: int = 1
    capacity: int | None = None
    """With one, the groups are masked: each has so many rows in memory, and uses the first few."""
    are_settled: bool = False
    """Whether another kernel runs between the one that wrote them and this GEMM."""
    zeroes_tail: bool = True
    """Whether anyone reads the results of the rows that no group has."""
    share: float = 1
    """Of the rows, how many to expect in the groups."""


class Changeable:
    def but(self: _Changeable, **changes: Any) -> _Changeable:
        """`dataclasses.replace` in a fifth of the time, which shows at every new size."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **changes)
        return changed


@dataclass(frozen=True)
class Problem(Changeable):
    """A strided-batched GEMM, or a ragged one when it has `counts`.

    `rows` is per group when batched, and in all when ragged; ragged `x` and `out` have a group
    stride of 0. Weights are always seen as `[group, n, k]`, so `[K, N]` storage is layout `col`.
    `dtype` is that of `out`, the bias, and whichever of `x` and `w` is not quantised.
    Masked groups lie like a batch but cost what ragged ones do, and `rows` is their expected sum.
    """

    device: Device
    dtype: torch.dtype
    groups: int
    rows: int
    n: int
    k: int
    x: Operand
    w: Operand
    out: Operand
    bias: Operand | None = None
    counts: Counts | None = None
    batch_invariant: bool = False
    weighs_rows: bool = False
    """Whether each ragged row of a float16 `out` is multiplied by a weight before it is rounded."""

    @property
    def op(self) -> str:
        return "group_gemm" if self.counts else "batched_gemm"

    @property
    def total_rows(self) -> int:
        return self.rows if self.counts else self.groups * self.rows

    @property
    def is_masked(self) -> bool:
        return self.counts is not None and self.counts.capacity is not None

    @property
    def stored_rows(self) -> int:
        """Of one matrix of `x` or `out`."""
        return (self.counts and self.counts.capacity) or self.rows

    @property
    def alignment(self) -> int:
        return min(self.x.alignment, self.w.alignment, self.out.alignment)

    @property
    def formats(self) -> set[str | None]:
        """Of its weights."""
        return {self.w.format}

    @property
    def is_quantized(self) -> bool:
        return self.w.quantization is not None

    @property
    def is_empty(self) -> bool:
        return self.total_rows == 0 or self.n == 0

    def resized(self, rows: int) -> Problem:
        return self.but(rows=rows)

    def with_rows(self, rows: int) -> Problem | None:
        """The same call on more rows; None if its strides would not allow them."""
        is_batch = self.groups > 1 and not self.counts
        return None if is_batch or not self.x.col == self.out.col == 1 else self.resized(rows)

    def on_fresh_rows(self, rows: int, allocate: Allocation) -> Problem:
        """The same weights on ragged activations that torch has just allocated."""
        x, out = (
            allocate(rows, self.k, self.dtype, self.x.format),
            allocate(rows, self.n, self.dtype, None),
        )
        return self.but(rows=rows, x=x, out=out, counts=Counts())

    def __str__(self) -> str:
        groups = f"E={self.groups} T=" if self.counts else f"B={self.groups} M="
        op = self.op
        if self.is_masked:
            op, groups = f"masked_{op}", f"E={self.groups} M={self.stored_rows} expected T="
        stored = {"row": "[N, K]", "col": "[K, N]", "strided": "with no unit stride"}
        weights = "weights"
        if self.w.quantization:
            weights = f"{self.x.format or 'unquantised'} activations, {self.w.quantization} weights"
        return (
            f"{op} {dtype_name(self.dtype)} {groups}{self.rows} N={self.n} K={self.k}, "
            f"{weights} stored {stored[self.w.layout]}{', with bias' if self.bias else ''}"
        )
