"""The roofline that backends scale to estimate their kernels' times."""

from __future__ import annotations

from gemm_dispatch.problem import Problem

# Sustained H100 figures per multiprocessor. Estimates only rank kernels, so other cards need
# nothing more exact than their own multiprocessor count.
DRAM_BYTES_PER_US = 23_400.0
TENSOR_FLOPS_PER_US = 5.6e6
LAUNCH_US = 2.5


def active_groups(problem: Problem) -> float:
    """How many groups have rows, on average, when rows pick their groups at random."""
    if not problem.counts or problem.groups == 0:
        return max(problem.groups, 1)
    return max(problem.groups * (1 - (1 - 1 / problem.groups) ** problem.rows), 1)


def row_tiles(problem: Problem, tile_rows: int) -> float:
    """How many tiles of `tile_rows` rows cover the groups, on average."""
    groups = active_groups(problem)
    if not problem.counts or problem.groups == 1:
        return groups * max(-(-problem.rows // tile_rows), 1)
    # Real routing is uneven, so the last tile of a large group is half empty on average.
    filled = problem.rows / groups / tile_rows
    return groups * (filled + 0.5 if filled > 1 else 1 + 0.5 * filled**2)


def memory_us(problem: Problem) -> float:
    """The time to read the inputs and write the output once."""
    elements = active_groups(problem) * problem.n * problem.k
    elements += problem.total_rows * (problem.n + problem.k)
    bandwidth = DRAM_BYTES_PER_US * problem.device.multiprocessors
    return elements * problem.dtype.itemsize / bandwidth


def tensor_us(problem: Problem, tile_rows: int) -> float:
    """The tensor cores' time, at full rate, when groups are padded to tiles of `tile_rows`."""
    flops = 2 * row_tiles(problem, tile_rows) * tile_rows * problem.n * problem.k
    return flops / (TENSOR_FLOPS_PER_US * problem.device.multiprocessors)
