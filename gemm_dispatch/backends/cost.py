"""The roofline that backends scale to estimate their kernels' times."""

from __future__ import annotations

import math

from gemm_dispatch.formats import FORMATS
from gemm_dispatch.problem import Device, Operand, Problem

# Sustained H100 figures per multiprocessor. Estimates only rank kernels, so other cards need
# nothing more exact than their own multiprocessor count and memory bandwidth.
TENSOR_FLOPS_PER_US = 5.6e6
LAUNCH_US = 2.5
_SCAN_US = 1.2
_DRAM_BYTES_PER_US = 25_400.0
_DRAM_EFFICIENCY = 0.925
_STREAMED_ROWS, _CACHED_BYTES = 64, 8 << 20

# A share of the groups, and their size against the mean: halfway from even routing to Zipf's law.
_POPULARITY = ((0.75, 0.6), (0.22, 1.5), (0.03, 7.33))


def grouped_rows(problem: Problem) -> float:
    """How many rows to expect in all the groups. Under an expert map, most are other ranks'."""
    return problem.total_rows * (problem.counts.share if problem.counts else 1)


def active_groups(problem: Problem) -> float:
    """How many groups have rows, on average, when rows pick their groups at random."""
    if not problem.counts or problem.groups == 0:
        return max(problem.groups, 1)
    return max(problem.groups * (1 - (1 - 1 / problem.groups) ** grouped_rows(problem)), 1)


def tile_mix(problem: Problem, tile_rows: int) -> list[tuple[float, float]]:
    """The tiles of up to `tile_rows` rows to expect, as pairs of how many and how many rows."""
    rows = max(grouped_rows(problem) if problem.counts else problem.rows, 1)
    if not problem.counts or problem.groups <= 1:
        tiles = math.ceil(rows / tile_rows)
        return [(active_groups(problem) * tiles, rows / tiles)]
    mix = []
    for share, popularity in _POPULARITY:
        mean = popularity * rows / problem.groups
        occupied = -math.expm1(-mean)
        filled = mean / occupied / tile_rows
        # The last tile of a large group is half empty on average.
        each = filled + 0.5 if filled > 1 else 1 + 0.5 * filled**4
        mix.append((problem.groups * share * occupied * each, mean / occupied / each))
    return mix


def row_tiles(problem: Problem, tile_rows: int) -> float:
    return sum(tiles for tiles, _ in tile_mix(problem, tile_rows))


def dram_bytes_per_us(device: Device) -> float:
    peak = device.memory_bytes_per_us or _DRAM_BYTES_PER_US * device.multiprocessors
    return _DRAM_EFFICIENCY * peak


def bytes_per_value(problem: Problem, operand: Operand) -> float:
    return FORMATS[operand.format].bits / 8 if operand.format else problem.dtype.itemsize


def activation_bytes(problem: Problem) -> float:
    """Of `x` and `out`."""
    x, out = (bytes_per_value(problem, array) for array in (problem.x, problem.out))
    counts, read = problem.counts, grouped_rows(problem)
    written = read if counts and not counts.zeroes_tail else problem.total_rows
    return read * problem.k * x + written * problem.n * out


def start_us(problem: Problem) -> float:
    """For a kernel that scans the counts before its first load."""
    return LAUNCH_US + (_SCAN_US if problem.counts else 0)


def weights_us(problem: Problem) -> float:
    """The time to read the weights once."""
    weights = active_groups(problem) * problem.n * problem.k * bytes_per_value(problem, problem.w)
    return weights / dram_bytes_per_us(problem.device)


def memory_us(problem: Problem) -> float:
    """The time to read the inputs and write the output once."""
    return weights_us(problem) + activation_bytes(problem) / dram_bytes_per_us(problem.device)


def streams_weights(problem: Problem) -> bool:
    """Whether L2 should evict the weights first, and so keep `x` and `out` for their next use.

    With more of those than this, written lines fill L2 and leave the weights too little room.
    """
    is_read_once = grouped_rows(problem) <= _STREAMED_ROWS * active_groups(problem)
    is_shared = problem.groups > 1 and problem.w.group == 0
    return is_read_once and not is_shared and activation_bytes(problem) <= _CACHED_BYTES


def tensor_us(problem: Problem, tile_rows: int, flops_per_us: float = TENSOR_FLOPS_PER_US) -> float:
    """The tensor cores' time, at full rate, when groups are padded to tiles of `tile_rows`."""
    flops = 2 * row_tiles(problem, tile_rows) * tile_rows * problem.n * problem.k
    return flops / (flops_per_us * problem.device.multiprocessors)


def overlapped(first_us: float, second_us: float) -> float:
    """Two things at once take longer than either, most of all when they are evenly matched."""
    return float((first_us**3 + second_us**3) ** (1 / 3))


def waves_us(problem: Problem, waves: float, tile_us: float, memory_us: float) -> float:
    """The time for persistent blocks that need `tile_us` a tile when memory keeps up with them."""
    # With few rows each has a group to itself. With more, the tiles are only known on average.
    if problem.counts and 1 < problem.groups < 8 * grouped_rows(problem):
        full = waves - 0.55 if waves > 1 else 0
    else:
        full = math.ceil(waves) - 1
    share = full / waves
    # The last wave takes a whole tile's time, however few tiles it has.
    last_us = overlapped(memory_us * (1 - share), tile_us)
    return overlapped(memory_us * share, full * tile_us) + last_us
