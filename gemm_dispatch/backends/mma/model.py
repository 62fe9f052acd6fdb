"""The cost model that picks among the `mma` kernel's tiles. It counts a multiprocessor's cycles."""

from __future__ import annotations

import math

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.cards import Multiprocessor, multiprocessor_of
from gemm_dispatch.backends.mma.tiles import Tile
from gemm_dispatch.backends.native.group_scales import narrowing_us
from gemm_dispatch.formats import FORMATS
from gemm_dispatch.formats.nibbles import PACK
from gemm_dispatch.problem import Problem

_WIDENING = 4
"""The instructions for a pair."""
_BLOCK = FORMATS["fp8_block"].block_rows

# Fitted to an H200.
_TENSOR_SHARE, _STREAMING = 0.85, 1.02
_LANES_PER_CYCLE, _LOADED_BYTES_PER_CYCLE = 128, 270
_STEP_CYCLES, _TILE_CYCLES = 35, 850
_WAIT_US = 0.5
"""What each step of a block loses, unless others fill the gap."""


def estimate_us(problem: Problem, tile: Tile) -> float:
    each, count = multiprocessor_of(problem.device), problem.device.multiprocessors
    mix = cost.tile_mix(problem, tile.rows)
    row_tiles = sum(tiles for tiles, _ in mix)
    per_k = sum(tiles * _cycles_per_k(problem, tile, each, rows) for tiles, rows in mix) / row_tiles
    depth = tile.line / cost.bytes_per_value(problem, problem.x)
    steps = math.ceil(problem.k / depth)
    own_us = (steps * (depth * per_k + _STEP_CYCLES) + _TILE_CYCLES) / each.megahertz

    tiles = row_tiles * max(math.ceil(problem.n / tile.cols), 1)
    resident = min(tile.resident, (each.kilobytes + 1) // (tile.kilobytes + 1))
    sharing = min(resident, math.ceil(tiles / count))
    tile_us = cost.overlapped(sharing * own_us, own_us + steps * _WAIT_US)
    memory_us = _STREAMING * cost.memory_us(problem)
    busy_us = cost.waves_us(problem, tiles / (resident * count), tile_us, memory_us)
    return cost.start_us(problem) + narrowing_us(problem) + busy_us


def _cycles_per_k(problem: Problem, tile: Tile, each: Multiprocessor, rows: float) -> float:
    x_bytes, w_bytes = (cost.bytes_per_value(problem, array) for array in (problem.x, problem.w))
    sums = tile.cols * tile.row_step * math.ceil(rows / tile.row_step)
    is_packed, speed = w_bytes < x_bytes, 2 / x_bytes
    instructions = is_packed * _WIDENING * tile.cols / 2
    if tile.mainloop == "kFp8":
        instructions += each.widening_fp8 * (tile.cols + rows) / 2
        instructions += 2 * sums / _scaled_run(problem, each)
        speed = 1 if each.widening_fp8 else 2
    return (
        sums / (_TENSOR_SHARE * each.products_per_cycle * speed)
        + instructions / _LANES_PER_CYCLE
        + (rows * x_bytes + tile.cols * w_bytes) / _LOADED_BYTES_PER_CYCLE
    )


def _scaled_run(problem: Problem, each: Multiprocessor) -> float:
    """How much of K is summed apart, and then scaled."""
    assert problem.w.quantization
    if problem.w.format == "mxfp4_fp8" and each.widening_fp8:
        return math.inf
    return PACK if 0 < problem.w.quantization.group_size < _BLOCK else _BLOCK
