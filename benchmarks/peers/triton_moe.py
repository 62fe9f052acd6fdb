"""What vLLM's and SGLang's Triton MoE kernels have in common: their source's form, and tiles."""

from __future__ import annotations

import ast
import importlib
import json
import math
import typing
from collections.abc import Collection, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from benchmarks.peers.padding import roomy_rows
from gemm_dispatch.tune.workloads.layer import LayerOperands

UNQUANTISED = dict.fromkeys(
    ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"),
    False,
)
FP8_BLOCK_CONFIGS = ",dtype=fp8_w8a8,block_shape=[128,128].json"
"""How the names of vLLM's files of tiles for `fp8_block` end."""


class Tile(NamedTuple):
    """The fields are the keys of their configs, and the defaults are Triton's."""

    BLOCK_SIZE_M: int
    BLOCK_SIZE_N: int
    BLOCK_SIZE_K: int
    GROUP_SIZE_M: int
    num_warps: int = 4
    num_stages: int = 3

    @staticmethod
    def of(config: dict[str, Any]) -> Tile:
        return Tile(**{name: config[name] for name in Tile._fields if name in config})

    def __str__(self) -> str:
        return "{}x{}x{}-g{}-w{}-s{}".format(*self)


_DEEP = Tile(16, 32, 256, 1, 4, 4)
_ONE_TOKEN = Tile(16, 64, 128, 1, 4, 4)
_WINNERS = {
    16: Tile(16, 128, 128, 1, 4, 3),
    32: Tile(32, 128, 128, 1, 4, 3),
    96: Tile(64, 128, 128, 1, 8, 4),
    math.inf: Tile(128, 256, 64, 16, 8, 4),
}
"""By the most rows per expert that they suit."""
_SHORT_K = Tile(64, 128, 64, 1, 4, 3)


def winning_tiles(call: LayerOperands) -> tuple[Tile, Tile]:
    """Those that were fastest on the GEMM grid for each of a layer's GEMMs, at one height."""
    rows = roomy_rows(call.topk_ids.flatten().bincount())
    tile = next(tile for most, tile in _WINNERS.items() if rows <= most)
    (_, hidden, inner), tokens = call.w2.shape, len(call.x)
    if tokens == 1:
        return _DEEP if hidden >= 4096 else _ONE_TOKEN, _DEEP if inner >= 4096 else _ONE_TOKEN
    return tile, _SHORT_K if tile.BLOCK_SIZE_M == _SHORT_K.BLOCK_SIZE_M and inner <= 512 else tile


def tuned_config(
    files: Iterable[Path], card: str, tokens: int, *, fp8: bool = False
) -> dict[str, Any] | None:
    """For the nearest batch size, from the first file for `card`, else from the first of all."""
    suited = [f for f in files if (FP8_BLOCK_CONFIGS in f.name if fp8 else "dtype=" not in f.name)]
    own = [file for file in suited if card.replace(" ", "_") in file.name]
    if not suited:
        return None
    tuned: dict[str, dict[str, Any]] = json.loads((own or suited)[0].read_text())
    return tuned[min(filter(str.isdigit, tuned), key=lambda size: abs(int(size) - tokens))]


def load_functions(source: Path, functions: Collection[str], **given: object) -> SimpleNamespace:
    """Runs only the definitions needed: the file's imports would pull in the whole engine."""
    module = ast.parse(source.read_text())
    module.body = [node for node in module.body if getattr(node, "name", "") in functions]
    names = {
        "__name__": f"{source.parent.name}_{source.stem}",
        "torch": torch,
        "triton": importlib.import_module("triton"),
        "tl": importlib.import_module("triton.language"),
        **{name: getattr(typing, name) for name in ("Any", "Dict", "List", "Optional")},
        **given,
    }
    exec(compile(module, source, "exec", dont_inherit=True), names)
    return SimpleNamespace(**{name: names[name] for name in (*functions, "tl")})


def share_across_batch_sizes(invoke: Any) -> None:
    """Stops Triton compiling `invoke`'s kernel anew by whether two bounds divide by 16."""
    names = invoke.__globals__
    names["fused_moe_kernel"] = names["triton"].jit(
        names["fused_moe_kernel"].fn, do_not_specialize=("EM", "num_valid_tokens")
    )
