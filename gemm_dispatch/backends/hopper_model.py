"""The Hopper kernel's variants, and the cost model that picks among them."""

from __future__ import annotations

import math
from collections import ChainMap
from typing import NamedTuple

from gemm_dispatch.backends import cost
from gemm_dispatch.problem import HALF_DTYPES, VECTOR_BYTES, Operand, Problem


class Variant(NamedTuple):
    rows: int
    cols: int
    multicast: int = 1
    k_split: int = 1
    on_demand: bool = False
    """Whether blocks draw their tiles from a counter, rather than take them in turn."""

    @property
    def name(self) -> str:
        cluster = "_multicast" * (self.multicast > 1) + f"_split{self.k_split}" * (self.k_split > 1)
        return f"{self.rows}x{self.cols}{cluster}{'_dynamic' * self.on_demand}"


def in_turn_and_on_demand(*tiles: tuple[int, int]) -> list[Variant]:
    return [Variant(*tile, on_demand=on_demand) for tile in tiles for on_demand in (False, True)]


def _named(*variants: Variant) -> dict[str, Variant]:
    return {variant.name: variant for variant in variants}


def _multicast(*tiles: tuple[int, int]) -> list[Variant]:
    return [Variant(*tile, multicast=2, on_demand=True) for tile in tiles]


# These mirror csrc/hopper/tilings.h.
_SHORT = (32, 32), (32, 64), (64, 128)
_SPLIT = Variant(32, 64, k_split=2), Variant(64, 128, k_split=2), Variant(64, 128, k_split=4)
_TALL = (256, 128), (192, 256)
_FP8_TALL = (160, 128), (112, 256), (120, 256)
_NIBBLE = (32, 128), (32, 256), (128, 256)
_NIBBLE_VARIANTS = _named(
    *in_turn_and_on_demand(*_NIBBLE), *_multicast((128, 256)), Variant(32, 128, k_split=2)
)
_VARIANTS = {
    None: _named(*in_turn_and_on_demand(*_SHORT, *_TALL), *_SPLIT, *_multicast(*_TALL)),
    "fp8_block": _named(
        *in_turn_and_on_demand(*_SHORT, *_FP8_TALL), _SPLIT[0], *_multicast(*_FP8_TALL)
    ),
    "int8": _named(*in_turn_and_on_demand(*_SHORT, *_TALL), *_multicast(*_TALL)),
    "int4": _NIBBLE_VARIANTS,
    "mxfp4": _NIBBLE_VARIANTS,
}
_INTEGER_VARIANTS = _named(*in_turn_and_on_demand((32, 64), (256, 128)), *_multicast((256, 128)))
_UNALIGNED_VARIANTS = _named(*in_turn_and_on_demand((128, 128)))
_TRANSPOSED_VARIANTS = _named(Variant(16, 128), Variant(16, 256))
EVERY_VARIANT = dict(
    ChainMap(*_VARIANTS.values(), _INTEGER_VARIANTS, _UNALIGNED_VARIANTS, _TRANSPOSED_VARIANTS)
)
_GATHERING_TILES = {
    None: ((32, 32), (64, 128), (192, 128), (176, 256)),
    "fp8_block": ((32, 64), (16, 256), (112, 256)),
    "int8": ((32, 64), (64, 128), (160, 256)),
    "int4": _NIBBLE,
    "mxfp4": _NIBBLE,
}


def stores_directly(problem: Problem) -> bool:
    """Whether it gets the int8 kernels whose threads store their own sums, without TMA."""
    is_usual = problem.dtype in HALF_DTYPES and problem.w.layout == "row"
    return problem.w.format == "int8" and not is_usual


def is_unaligned(problem: Problem) -> bool:
    """Whether it gets the plain kernels that store, and load `[K, N]` weights, without TMA."""
    return not problem.w.format and (problem.alignment < VECTOR_BYTES or problem.n % 8 != 0)


def variants(problem: Problem) -> dict[str, Variant]:
    if is_unaligned(problem):
        return _UNALIGNED_VARIANTS
    if problem.w.layout == "col" and not problem.w.format:
        is_short = problem.rows <= 16 and not problem.counts
        return _with_whole_lines(_VARIANTS[None]) | (_TRANSPOSED_VARIANTS if is_short else {})
    if stores_directly(problem):
        narrow = in_turn_and_on_demand((32, 32)) if problem.w.layout == "row" else []
        return _INTEGER_VARIANTS | _named(*narrow)
    return _VARIANTS[problem.w.format]


def gathering_variants(w13: Operand) -> dict[str, Variant]:
    """For a layer's first GEMM."""
    named = _named(*in_turn_and_on_demand(*_GATHERING_TILES[w13.format]))
    return _with_whole_lines(named) if w13.layout == "col" else named


def _with_whole_lines(named: dict[str, Variant]) -> dict[str, Variant]:
    """Those that are compiled for weights stored `[K, N]`."""
    return {name: variant for name, variant in named.items() if variant.cols >= 64}


# Fitted to an H100, for one multiprocessor.
_US_PER_FLOP = 1.4e-7
_FLOP_COST = {None: 1, "fp8_block": 0.6, "int8": 0.5, "int4": 1.05, "mxfp4": 1.05}
_US_PER_WIDENED = 1.6e-5
_US_PER_FP8_BLOCK = 0.25
"""In a tall tile, where reading the scales competes with the tensor cores for shared memory."""
_US_PER_HIDDEN_BYTE = 1.4e-6
"""Under load a card is held back by power, so loads cost time even when arithmetic hides them."""
_US_PER_LOADED_BYTE = 1.6e-5
_US_PER_STORED_BYTE = 3.7e-5
_TILE_US = 0.13
_START_US = 2.3
_CLUSTER_START_US = 1.2
_SPLIT_US = 0.54
_DRAW_US = 1.4
_DRIFT = 0.029
_RAMP = 0.12
_LOCKSTEP = 0.02
_SPARED = 0.024
"""How much faster weights stream when L2 evicts them first."""
_STREAMING = {
    (8, 32): 0.986,
    (32, 32): 0.98,
    (16, 128): 0.96,
    (8, 64): 1.0,
    (32, 64): 1.0,
    (64, 128): 1.006,
    (192, 128): 1.008,
    (176, 256): 1.005,
    (256, 128): 1.013,
    (192, 256): 1.002,
}
"""By a tile's rows and columns, how long it takes to stream its weights against the roofline."""


def estimate_us(problem: Problem, variant: Variant) -> float:
    mix = cost.tile_mix(problem, variant.rows)
    row_tiles = sum(tiles for tiles, _ in mix)
    tile_us = sum(tiles * _tile_us(problem, variant, rows) for tiles, rows in mix) / row_tiles

    cluster = variant.multicast * variant.k_split
    col_tiles = max(math.ceil(problem.n / (variant.cols * variant.multicast)), 1)
    # A cluster must fit in one part of the chip, so larger ones leave multiprocessors over.
    blocks = problem.device.multiprocessors * (0.91 if cluster > 2 else 1)
    waves = row_tiles * col_tiles * cluster / blocks

    slowdown = _STREAMING.get((variant.rows, variant.cols), 1.005)
    memory_us = cost.memory_us(problem)
    if variant.rows > 32:  # short runs along K take a while to spread over the memory's channels
        slowdown += _RAMP / max(waves, 1)
    if variant.rows <= 64 and cost.streams_weights(problem):  # `x` and `out` stay in L2
        memory_us = cost.weights_us(problem)
        slowdown -= _SPARED
    if variant.multicast > 1:  # each block waits for the other's weights
        slowdown += _LOCKSTEP
    if variant.cols < 64 and problem.w.layout == "col":  # it uses half of each line that it loads
        slowdown += 0.2
    if variant.on_demand and waves > 2:
        tile_us = max(tile_us, _DRAW_US)
    busy_us = cost.waves_us(problem, waves, tile_us, slowdown * memory_us)
    if not variant.on_demand:  # blocks drift apart
        busy_us *= 1 + _DRIFT * min(max(waves - 2, 0) / 10, 1)
    return _START_US + _CLUSTER_START_US * (cluster > 1) + 0.1 * variant.on_demand + busy_us


def _tile_us(problem: Problem, variant: Variant, rows: float) -> float:
    padded = rows + 4 if problem.counts else 8 * math.ceil(rows / 8)
    depth = problem.k / variant.k_split
    x_bytes, w_bytes = (cost.bytes_per_value(problem, array) for array in (problem.x, problem.w))
    loaded = depth * (variant.cols * w_bytes + padded / variant.multicast * x_bytes)
    flops_us = 2 * depth * padded * variant.cols * _US_PER_FLOP * _FLOP_COST[problem.w.format]
    if w_bytes < 1:
        flops_us = cost.overlapped(flops_us, depth * variant.cols * _US_PER_WIDENED)
    if problem.w.format == "fp8_block" and variant.rows > 64:
        flops_us += depth / 128 * _US_PER_FP8_BLOCK * min(padded / 64, 1)
    multiplying_us = flops_us + loaded * _US_PER_HIDDEN_BYTE
    finishing_us = 2 * rows * variant.cols * _US_PER_STORED_BYTE + _SPLIT_US * (variant.k_split - 1)
    return _TILE_US + max(multiplying_us, loaded * _US_PER_LOADED_BYTE) + finishing_us
