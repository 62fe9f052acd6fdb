"""Tensors laid out inside poisoned memory, so that a stray read or write shows."""

import contextlib
import math

import torch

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
