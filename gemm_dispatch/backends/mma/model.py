"""The cost model that picks among the `mma` kernel's tiles. It counts, and is fitted to no card."""

from __future__ import annotations

import math

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.mma.cards import Multiprocessor, multiprocessor_of
from gemm_dispatch.backends.mma.tiles import Tile
from gemm_dispatch.backends.native.group_scales import narrowing_us
from gemm_dispatch.problem import Problem

_WIDENING_NIBBLES = 4
"""The instructions for a pair."""
_LANES_PER_CYCLE, _L2_BYTES_PER_CYCLE, _CYCLES_PER_SUM = 96, 32, 0.08
_WARPS_TO_HIDE_LATENCY = 8
_SCAN_US, _TILE_US, _STEP_US = 1.2, 0.7, 0.3
"""A step takes that long at least, since a load's latency is spread over just a few."""


def estimate_us(problem: Problem, tile: Tile) -> float:
    each, count = multiprocessor_of(problem.device), problem.device.multiprocessors
    mix = cost.tile_mix(problem, tile.rows)
    row_tiles = sum(tiles for tiles, _ in mix)
    cycles = sum(tiles * _cycles_per_k(problem, tile, each, rows) for tiles, rows in mix)

    tiles = row_tiles * max(math.ceil(problem.n / tile.cols), 1)
    resident = min(tile.resident, (each.kilobytes + 1) // (tile.kilobytes + 1))
    sharing = min(resident, math.ceil(tiles / count))
    turns = max(sharing, math.sqrt(_WARPS_TO_HIDE_LATENCY / (tile.down * tile.across)))
    depth = tile.line / cost.bytes_per_value(problem, problem.x)
    step_us = max(turns * depth * cycles / row_tiles / each.megahertz, _STEP_US)
    tile_us, waves = math.ceil(problem.k / depth) * step_us, tiles / (resident * count)

    busy_us = cost.waves_us(problem, waves, tile_us, cost.memory_us(problem))
    # Between tiles a block neither loads nor multiplies, and only its neighbours can fill the gap.
    gaps_us = max(waves, 1) * (_TILE_US + tile.rows * tile.cols * _CYCLES_PER_SUM / each.megahertz)
    start_us = cost.LAUNCH_US + (_SCAN_US if problem.counts else 0) + narrowing_us(problem)
    return start_us + busy_us + gaps_us


def _cycles_per_k(problem: Problem, tile: Tile, each: Multiprocessor, rows: float) -> float:
    """For a tile of so many rows that has a multiprocessor to itself."""
    x_bytes, w_bytes = (cost.bytes_per_value(problem, array) for array in (problem.x, problem.w))
    widening, speed = _WIDENING_NIBBLES * tile.cols if w_bytes < 1 else 0.0, 2 / x_bytes
    if tile.mainloop == "kFp8":
        widening, speed = widening + each.widening_fp8 * (tile.cols + rows), each.fp8_speed
    padded = tile.row_step * math.ceil(rows / tile.row_step)
    multiplying = padded * tile.cols / (each.products_per_cycle * speed)
    loading = (rows * x_bytes + tile.cols * w_bytes) / _L2_BYTES_PER_CYCLE
    return cost.overlapped(cost.overlapped(multiplying, widening / 2 / _LANES_PER_CYCLE), loading)
