"""Tensors laid out inside poisoned memory, so that a stray read or write shows."""

import contextlib
import math

import pytest
import torch

from gemm_dispatch.dispatch import results
from gemm_dispatch.problem import HALF_DTYPES

GUARD_ELEMENTS = 4096
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

LAYOUTS = {
    "row": "contiguous",
    "col": "the last two dimensions swapped",
    "row_slice": "cut from a larger array whose rows are 16-byte aligned, whatever its own size",
    "col_slice": "the same, with the last two dimensions swapped",
    "row_offset": "contiguous, one element past an aligned address",
    "col_offset": "the same, with the last two dimensions swapped",
    "row_odd": "an aligned address and an odd pitch",
    "col_odd": "the same, with the last two dimensions swapped",
    "strided": "every other element of the last dimension",
    "interleaved": "the first two dimensions swapped",
}


def bits(tensor):
    return tensor.view(_BITS[tensor.element_size()])


def poison(tensor):
    """Sets every bit: a NaN in each float format, and not the one that arithmetic produces."""
    bits(tensor).fill_(-1)
    return tensor


@contextlib.contextmanager
def poisoned_allocations():
    """Inside it, torch fills what it allocates (results and scratch) with NaN or all ones."""
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous)


@contextlib.contextmanager
def poisoned_for_tma(candidate):
    """For initcheck, which does not see TMA's stores: what may be written so starts out as NaN.

    That is the 16-bit rows of `hopper` and of cuBLAS, and cuBLAS's scratch. A read of what was
    never written then shows in the result. Indices, scales and counters stay initcheck's to watch.
    """
    backend, empty, scratch = candidate.backend.name, torch.empty, []

    def filled(new):  # on the CPU, since the sanitizer is slow to load torch's kernels
        return new.copy_(poison(empty(new.shape, dtype=new.dtype)))

    def filling_rows(allocate):
        def allocate_filled(*args, **kwargs):
            new = allocate(*args, **kwargs)
            return filled(new) if new.is_cuda and new.dtype in HALF_DTYPES else new

        return allocate_filled

    def allocate_scratch(size, stream):
        scratch.append(filled(empty(size, dtype=torch.uint8, device="cuda")))
        return scratch[-1].data_ptr()

    with pytest.MonkeyPatch.context() as patch:
        if backend in ("hopper", "cublas"):
            patch.setattr(results, "empty_on_current_card", None)
            patch.setattr(torch, "empty", filling_rows(empty))
            patch.setattr(torch.Tensor, "new_empty", filling_rows(torch.Tensor.new_empty))
        if backend == "cublas":
            patch.setattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc", allocate_scratch)
            patch.setattr(torch._C, "_cuda_cudaCachingAllocator_raw_delete", lambda address: None)
        yield


def _strides(shape, layout, itemsize):
    """The strides of `shape` in `layout`, and the elements of the array that it is part of."""
    order = list(range(len(shape)))
    if layout.startswith("col"):
        order[-2:] = reversed(order[-2:])
    if layout == "interleaved":
        order[:2] = reversed(order[:2])
    stored = [shape[dim] for dim in order]
    if layout.endswith("slice"):
        vector = 16 if itemsize == 1 else 8
        stored = [size + 3 for size in stored[:-1]] + [(stored[-1] // vector + 3) * vector]
    if layout.endswith("odd"):
        stored[-1] = (stored[-1] + 1) | 1
    step = 2 if layout == "strided" else 1
    strides = [step * math.prod(stored[order.index(dim) + 1 :]) for dim in range(len(shape))]
    return strides, step * math.prod(stored)


class Guarded:
    """A poisoned `tensor` with poison before it, after it and in its gaps."""

    def __init__(self, shape, dtype, device, layout="row"):
        assert layout in LAYOUTS
        strides, elements = _strides(shape, layout, dtype.itemsize)
        self._memory = poison(
            torch.empty(elements + 2 * GUARD_ELEMENTS, dtype=dtype, device=device)
        )
        self._start = GUARD_ELEMENTS + layout.endswith("offset")
        self.tensor = self._memory.as_strided(shape, strides, self._start)

    def take(self):
        """A copy of the tensor, once the guards are found intact. Poisons everything again."""
        result = self.tensor.clone()
        poison(self.tensor)
        damaged = (bits(self._memory) != -1).nonzero().flatten() - self._start
        if len(damaged):
            poison(self._memory)
            raise AssertionError(
                f"{len(damaged)} elements were written outside out (shape {list(result.shape)}, "
                f"strides {list(self.tensor.stride())}), first at offsets {damaged[:6].tolist()}"
            )
        return result
