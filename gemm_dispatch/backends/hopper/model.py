"""The cost model that picks among the Hopper kernel's variants."""

from __future__ import annotations

import math

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.hopper.tiles import MAINLOOPS, Variant
from gemm_dispatch.backends.native.group_scales import narrowing_us
from gemm_dispatch.problem import Problem

# For one multiprocessor. Fitted to an H100, and those of widening to an H200.
_US_PER_FLOP = 1.4e-7
_US_PER_WIDENED = 1.3e-5
_WIDENING = {16: 1.1, 48: 1.15, 80: 1.2}
"""By a tile's rows, how long that takes with four consumers. Short stages cost more."""
_TWO_CONSUMERS = 1.7
_SHORT_BATCHES = 1.2
"""How much longer multiplying takes with four."""
_UNEVEN = 1.05
"""Dealt in turn, the last tiles may fall to both blocks of one multiprocessor."""
_US_PER_FP8_BLOCK = 0.25
"""In a tall tile, where reading the scales competes with the tensor cores for shared memory."""
_US_PER_SECOND_SLAB = 0.1
"""Without those scales, what a block still loses where a consumer waits for two slabs in turn."""
_US_PER_HIDDEN_BYTE = 1.4e-6
"""Under load a card is held back by power, so loads cost time even when arithmetic hides them."""
_US_PER_LOADED_BYTE = 1.6e-5
_US_PER_STORED_BYTE = 3.7e-5
_LONE_CONSUMER_ROWS = 96
_GATHERING = 1.1
"""How much longer a tall tile takes when threads copy its rows, and not TMA."""
_TILE_US = 0.13
_CHAIN_BYTES, _CHAIN_US, _QUANTIZED_CHAIN_US = 512, 0.43, 0.6
"""A stage of 32 columns, and how long its wgmmas take, one after another."""
_START_US = 2.3
_CLUSTER_START_US = 1.2
_TALL_START_US = 1.6
"""Of a tile of over 64 rows, however few it has."""
_WIDENING_START_US = 1.5
"""It cannot make up for its first stages' wait, as a kernel that memory holds back does."""
_SPLIT_US = 0.54
_DRAW_US, _TURN_US = 1.4, 0.6
"""The least that a tile takes, dealt on demand and in turn."""
_DRIFT = 0.029
_LAST_TURN = 0.12
"""Of a tile's time: dealt in turn, the last may fall to a block that is behind."""
_RAMP = 0.12
_LOCKSTEP = 0.02
_PART_LINES, _NARROW_PART_LINES = 0.03, 0.2
"""A tile of under 256 columns also keeps few bytes in flight."""
_SPARED = 0.024
"""How much faster weights stream when L2 evicts them first."""
_STREAMING = {
    (8, 32): 0.986,
    (32, 32): 0.98,
    (16, 64): 0.945,
    (16, 128): 0.96,
    (32, 128): 0.985,
    (8, 64): 1.0,
    (32, 64): 1.0,
    (64, 128): 1.006,
    (192, 128): 1.008,
    (176, 256): 1.005,
    (256, 128): 1.013,
    (192, 256): 1.002,
}
"""By a tile's rows and columns, how long it takes to stream its weights against the roofline."""


def estimate_us(
    problem: Problem, variant: Variant, *, gathers: bool = False, is_fed: bool = False
) -> float:
    """With `is_fed`, memory is taken to keep up."""
    mix = cost.tile_mix(problem, variant.rows)
    row_tiles = sum(tiles for tiles, _ in mix)
    tile_us = sum(tiles * _tile_us(problem, variant, rows) for tiles, rows in mix) / row_tiles
    if gathers and variant.rows > 64:
        tile_us *= _GATHERING

    cluster = variant.blocks
    col_tiles = max(math.ceil(problem.n / (variant.cols * variant.multicast)), 1)
    # A cluster must fit in one part of the chip, so larger ones leave multiprocessors over.
    blocks = problem.device.multiprocessors * (0.91 if cluster > 2 else 1)
    waves = row_tiles * col_tiles * cluster / blocks / variant.resident
    if variant.resident > 1:
        sharing = variant.resident * (1 if variant.on_demand else _UNEVEN)
        tile_us *= sharing if waves * variant.resident > 1 else _TWO_CONSUMERS

    slowdown = _STREAMING.get((variant.rows, variant.cols), 1.005)
    memory_us = cost.memory_us(problem)
    if variant.rows > 32:  # short runs along K take a while to spread over the memory's channels
        slowdown += _RAMP / max(waves, 1)
    if variant.rows <= 64 and cost.streams_weights(problem):  # `x` and `out` stay in L2
        memory_us = cost.weights_us(problem)
        slowdown -= _SPARED
    if variant.multicast > 1:  # each block waits for the other's weights
        slowdown += _LOCKSTEP
    if variant.mainloop == "kBf12" and variant.rows > 64:  # a step loads parts of lines
        slowdown += _NARROW_PART_LINES if variant.cols < 256 else _PART_LINES
    if variant.cols < 64 and problem.w.layout == "col":  # it uses half of each line that it loads
        slowdown += 0.2
    tile_us = max(tile_us, _DRAW_US if variant.on_demand and waves > 2 else _TURN_US)
    busy_us = cost.waves_us(problem, waves, tile_us, 0 if is_fed else slowdown * memory_us)
    if variant.cols == 32:
        stages = math.ceil(problem.k * cost.bytes_per_value(problem, problem.w) / _CHAIN_BYTES)
        stage_us = _QUANTIZED_CHAIN_US if problem.w.format else _CHAIN_US
        busy_us = max(busy_us, waves * (_TILE_US + stages * stage_us))
    if not variant.on_demand:  # blocks drift apart
        busy_us *= 1 + _DRIFT * min(max(waves - 2, 0) / 10, 1)
        busy_us += _LAST_TURN * tile_us * (waves > 1)
    busy_us += narrowing_us(problem)
    if MAINLOOPS[variant.mainloop].widening_cost:
        busy_us += _WIDENING_START_US
    start_us = _START_US + _CLUSTER_START_US * (cluster > 1) + _TALL_START_US * (variant.rows > 64)
    return start_us + 0.1 * variant.on_demand + busy_us


def _tile_us(problem: Problem, variant: Variant, rows: float) -> float:
    padded = rows + 4 if problem.counts else 8 * math.ceil(rows / 8)
    if variant.mainloop == "kWideFp8":  # a lone consumer cannot keep the tensor cores busy
        padded = 128 if rows > 64 else _LONE_CONSUMER_ROWS
    depth = problem.k / variant.k_split
    x_bytes, w_bytes = (cost.bytes_per_value(problem, array) for array in (problem.x, problem.w))
    loaded = depth * (variant.cols * w_bytes + padded / variant.multicast * x_bytes)
    flops_us = (
        2 * depth * padded * variant.cols * _US_PER_FLOP * MAINLOOPS[variant.mainloop].flop_cost
    )
    widened = depth * variant.cols * MAINLOOPS[variant.mainloop].widening_cost
    if variant.crew > 2:
        flops_us *= _SHORT_BATCHES
    flops_us += widened * _US_PER_WIDENED * _widening(variant)
    if variant.mainloop == "kFp8" and variant.rows > 64:
        flops_us += depth / 128 * _US_PER_FP8_BLOCK * min(padded / 64, 1)
    if variant.mainloop == "kRowFp8" and variant.cols > 128:
        flops_us += depth / 128 * _US_PER_SECOND_SLAB
    multiplying_us = flops_us + loaded * _US_PER_HIDDEN_BYTE
    finishing_us = 2 * rows * variant.cols * _US_PER_STORED_BYTE + _SPLIT_US * (variant.k_split - 1)
    return _TILE_US + max(multiplying_us, loaded * _US_PER_LOADED_BYTE) + finishing_us


def _widening(variant: Variant) -> float:
    return _WIDENING.get(variant.rows, 1.3) if variant.crew > 2 else _TWO_CONSUMERS
