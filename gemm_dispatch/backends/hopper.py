"""The `hopper` backend: the persistent TMA + wgmma kernel, and the model that picks its variant."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from gemm_dispatch.backends import cost
from gemm_dispatch.backends.extension import kernels
from gemm_dispatch.backends.native import (
    NativeBackend,
    needs_alignment,
    needs_countable_tiles,
    needs_dtype,
    needs_layout,
    needs_whole_vectors,
)
from gemm_dispatch.problem import HALF_DTYPES, Device, Problem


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


_TILES = {(32, 32): 0.986, (32, 64): 1.0, (64, 128): 1.003, (256, 128): 1.013, (192, 256): 1.005}
"""Rows and columns, and how long each takes to stream its weights against the roofline."""

VARIANTS = {
    variant.name: variant
    for variant in (
        *(Variant(*tile, on_demand=on_demand) for tile in _TILES for on_demand in (False, True)),
        Variant(32, 64, k_split=2),
        Variant(64, 128, k_split=2),
        Variant(64, 128, k_split=4),
        *(Variant(*tile, multicast=2, on_demand=True) for tile in ((256, 128), (192, 256))),
    )
}


class HopperBackend(NativeBackend):
    name = "hopper"
    revision = 1

    def missing(self, device: Device) -> str | None:
        if device.is_cuda and device.capability != (9, 0):
            return "needs compute capability 9.0, and {} has {}.{}".format(
                device.name, *device.capability
            )
        return super().missing(device)

    def refusals(self, problem: Problem) -> list[str]:
        return [
            *needs_dtype(problem, HALF_DTYPES),
            *needs_layout("x", problem.x),
            *needs_layout("weights", problem.w, transposable=True),
            *needs_layout("out", problem.out),
            *needs_alignment("x", problem.x),
            *needs_alignment("weights", problem.w),
            *needs_alignment("out", problem.out),
            *needs_whole_vectors("N", problem.n),
            *needs_countable_tiles(problem, *min(_TILES)),
        ]

    def candidates(self, problem: Problem) -> dict[str, float]:
        return {name: _estimate_us(problem, variant) for name, variant in VARIANTS.items()}

    def plan(self, shape: Any, candidate: str) -> Any:
        return kernels().plan_hopper(shape, *VARIANTS[candidate])


# Fitted to an H100, for one multiprocessor.
_US_PER_FLOP = 1.4e-7
_US_PER_HIDDEN_BYTE = 1.4e-6
"""Under load a card is held back by power, so loads cost time even when arithmetic hides them."""
_US_PER_LOADED_BYTE = 1.6e-5
_US_PER_STORED_BYTE = 3.7e-5
_TILE_US = 0.13
_START_US = 2.3
_CLUSTER_START_US = 1.2
_SPLIT_US = 0.54
_DRAW_US = 1.8
_DRIFT = 0.024
_RAMP = 0.12
_LOCKSTEP = 0.008


def _estimate_us(problem: Problem, variant: Variant) -> float:
    mix = cost.tile_mix(problem, variant.rows)
    row_tiles = sum(tiles for tiles, _ in mix)
    tile_us = sum(tiles * _tile_us(problem, variant, rows) for tiles, rows in mix) / row_tiles

    cluster = variant.multicast * variant.k_split
    col_tiles = max(math.ceil(problem.n / (variant.cols * variant.multicast)), 1)
    # A cluster must fit in one part of the chip, so larger ones leave multiprocessors over.
    blocks = problem.device.multiprocessors * (0.91 if cluster > 2 else 1)
    waves = row_tiles * col_tiles * cluster / blocks

    slowdown = _TILES[variant.rows, variant.cols]
    if variant.rows > 32:  # short runs along K take a while to spread over the memory's channels
        slowdown += _RAMP / max(waves, 1)
    if variant.multicast > 1:  # each block waits for the other's weights
        slowdown += _LOCKSTEP
    if variant.cols < 64 and problem.w.layout == "col":  # it uses half of each line that it loads
        slowdown += 0.2
    if variant.on_demand and waves > 2:
        tile_us = max(tile_us, _DRAW_US)
    busy_us = cost.waves_us(problem, waves, tile_us, slowdown * cost.memory_us(problem))
    if not variant.on_demand:  # blocks drift apart
        busy_us *= 1 + _DRIFT * min(max(waves - 2, 0) / 10, 1)
    return _START_US + _CLUSTER_START_US * (cluster > 1) + 0.1 * variant.on_demand + busy_us


def _tile_us(problem: Problem, variant: Variant, rows: float) -> float:
    padded = rows + 4 if problem.counts else 8 * math.ceil(rows / 8)
    depth = problem.k / variant.k_split
    loaded = 2 * depth * (variant.cols + padded / variant.multicast)
    multiplying_us = 2 * depth * padded * variant.cols * _US_PER_FLOP + loaded * _US_PER_HIDDEN_BYTE
    finishing_us = 2 * rows * variant.cols * _US_PER_STORED_BYTE + _SPLIT_US * (variant.k_split - 1)
    return _TILE_US + max(multiplying_us, loaded * _US_PER_LOADED_BYTE) + finishing_us
