"""What the backends that call the extension have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.base import Backend, Kernel
from gemm_dispatch.backends.extension import kernels, why_no_kernels, why_not_loaded
from gemm_dispatch.problem import (
    VECTOR_BYTES,
    Array,
    Counts,
    Device,
    Operand,
    Problem,
    Scaled,
    dtype_name,
)


class NativeBackend(Backend):
    min_capability: tuple[int, int] | None = None
    """With one, it is built for only some of the targets, and must show that it loads."""
    reads_host_counts = False
    """Otherwise counts given on the host are uploaded first."""

    @abstractmethod
    def plan(self, shape: Any, candidate: str) -> Any:
        """The extension's `Plan` for one of its `GemmShape`s."""

    def missing(self, device: Device) -> str | None:
        if reason := why_no_kernels(device):
            return reason
        if self.min_capability and device.capability < self.min_capability:
            return "needs compute capability {}.{}, and {} has {}.{}".format(
                *self.min_capability, device.name, *device.capability
            )
        return why_not_loaded(f"why_no_{self.name}", device) if self.min_capability else None

    def prepare(self, problem: Problem, candidate: str) -> Kernel:
        handle, card = problem.device.handle, problem.device.handle.index
        with torch.cuda.device(card):
            launch = launcher(self.plan(native_shape(problem), candidate), card)
        uploads = bool(problem.counts and problem.counts.on_host) and not self.reads_host_counts
        current_device, is_plain = torch._C._cuda_getDevice, not problem.w.quantization

        def run(
            x: Any,
            w: Any,
            bias: Tensor | None,
            counts: Tensor | None,
            out: Tensor,
            row_weights: Tensor | None = None,
        ) -> None:
            if current_device() != card:
                with torch.cuda.device(card):
                    return run(x, w, bias, counts, out, row_weights)
            if uploads and counts is not None:
                counts = _upload(counts, handle)
            if is_plain and row_weights is None:
                launch(x.data_ptr(), w.data_ptr(), address(bias), address(counts), out.data_ptr())
            else:
                launch(*gemm_addresses(x, w, bias, counts, out), 0, address(row_weights))

        return run


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def gemm_addresses(
    x: Array, w: Array, bias: Tensor | None, counts: Tensor | None, out: Array
) -> list[int]:
    """What a plan takes before any routing."""
    values, scales = zip(
        *(a if isinstance(a, Scaled) else (a, None) for a in (x, w, out)), strict=True
    )
    return list(map(address, (*values[:2], bias, counts, values[2], *scales)))


def launcher(plan: Any, card: int) -> Callable[..., None]:
    """Launches `plan` on addresses, with its own scratch. `card` must be the current device."""
    native, scratch_bytes = plan.launch, plan.scratch_bytes
    # The public spellings of these build Python objects that cost more than the launch.
    current_stream = torch._C._cuda_getCurrentRawStream
    allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc
    free = torch._C._cuda_cudaCachingAllocator_raw_delete

    def launch(*addresses: int) -> None:
        stream = current_stream(card)
        scratch = allocate(scratch_bytes, stream) if scratch_bytes else 0
        try:
            native(card, stream, scratch, *addresses)
        finally:
            if scratch:
                free(scratch)  # only later work on this stream can be given it

    return launch


def _upload(counts: Tensor, device: torch.device) -> Tensor:
    uploaded = torch.empty_like(counts, device=device)
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    kernels().upload_counts(
        counts.data_ptr(), counts.numel(), uploaded.data_ptr(), device.index, stream
    )
    return uploaded


def native_shape(problem: Problem, *, streams_weights: bool = False) -> Any:
    counts = problem.counts or Counts()
    grouping = "uniform" if not problem.counts else "offsets" if counts.cumulative else "counts"
    if problem.is_masked:
        grouping = "masked"
    return kernels().GemmShape(
        device=problem.device.handle.index,
        dtype=getattr(kernels().DType, dtype_name(problem.dtype)),
        groups=problem.groups,
        rows=problem.stored_rows,
        n=problem.n,
        k=problem.k,
        x=problem.x.strides,
        w=problem.w.strides,
        out=problem.out.strides,
        bias=problem.bias.strides if problem.bias else None,
        alignment=problem.alignment,
        grouping=getattr(kernels().Grouping, grouping),
        counts_are_int64=counts.dtype == torch.int64,
        counts_stride=counts.stride,
        x_quantization=_native_quantization(problem.x),
        w_quantization=_native_quantization(problem.w),
        streams_weights=streams_weights or cost.streams_weights(problem),
    )


def _native_quantization(operand: Operand) -> Any:
    module, quantization = kernels(), operand.quantization
    if quantization is None:
        return module.Quantization()
    return module.Quantization(
        getattr(module.Format, quantization.format),
        quantization.group_size,
        quantization.scales.strides if quantization.scales else (0, 0, 0),
        getattr(module.DType, dtype_name(quantization.scales_dtype)),
    )


def needs_plain_weights(problem: Problem) -> list[str]:
    return [f"takes no {problem.w.format} weights"] if problem.w.format else []


def needs_dtype(problem: Problem, dtypes: tuple[torch.dtype, ...]) -> list[str]:
    if problem.dtype in dtypes:
        return []
    return [f"takes {' or '.join(map(dtype_name, dtypes))}, not {dtype_name(problem.dtype)}"]


def needs_layout(name: str, operand: Operand, *, transposable: bool = False) -> list[str]:
    if operand.layout == "row" or (transposable and operand.layout == "col"):
        return []
    where = "one of its last two dimensions" if transposable else "its last dimension"
    return [f"{name} needs a unit stride in {where}"]


def needs_alignment(name: str, operand: Operand, least: int = VECTOR_BYTES) -> list[str]:
    if operand.alignment >= least:
        return []
    return [
        f"{name} needs an address and strides that are multiples of {least} bytes, "
        f"not {operand.alignment}"
    ]


def needs_whole_vectors(name: str, size: int) -> list[str]:
    """For a dimension of 16-bit elements that a kernel moves 16 bytes at a time."""
    return [] if size % 8 == 0 else [f"{name} needs to be a multiple of 8, not {size}"]


def needs_countable_tiles(problem: Problem, tile_rows: int, tile_cols: int) -> list[str]:
    """Kernels number their tiles in 32 bits, with headroom for stepping past the last."""
    rows = problem.groups * problem.stored_rows if problem.is_masked else problem.total_rows
    row_tiles = problem.groups + 1 + rows // tile_rows
    tiles = row_tiles * -(-problem.n // tile_cols)
    return [] if tiles < 2**30 else [f"the output could have {tiles} tiles, and the limit is 2^30"]
