"""What a card's multiprocessors offer a kernel on `mma.sync`, from NVIDIA's figures."""

from __future__ import annotations

from typing import NamedTuple

from gemm_dispatch.problem import Device


class Multiprocessor(NamedTuple):
    kilobytes: int
    """Of shared memory that one block may have. Each also takes 1 KB for the driver."""
    megahertz: int
    products_per_cycle: int
    """Of `mma.sync` in 16 bits, with fp32 sums."""
    widening_fp8: int = 1
    """The instructions for a pair; 0 where the tensor cores take FP8, at twice that rate."""


_BY_CAPABILITY = {
    (8, 0): Multiprocessor(163, 1410, 1024, widening_fp8=7),
    (8, 6): Multiprocessor(99, 1700, 512, widening_fp8=7),
    (8, 7): Multiprocessor(163, 1300, 1024, widening_fp8=7),
    (8, 9): Multiprocessor(99, 2500, 512, widening_fp8=0),
    (9, 0): Multiprocessor(227, 1750, 1280),  # the rest of its rate takes wgmma
    (10, 0): Multiprocessor(227, 1900, 1024),
    (12, 0): Multiprocessor(99, 2400, 512, widening_fp8=0),
}


def multiprocessor_of(device: Device) -> Multiprocessor:
    """A capability that is not listed is taken for the last before it."""
    own = _BY_CAPABILITY[max(known for known in _BY_CAPABILITY if known <= device.capability)]
    if "GeForce" in device.name:  # whose fp32 sums run at half the rate
        return own._replace(products_per_cycle=own.products_per_cycle // 2)
    return own
