"""The tiles of vLLM's Triton MoE kernel, and a way to load it without the engine."""

from __future__ import annotations

import ast
import importlib
import json
from collections.abc import Collection, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

UNQUANTISED = dict.fromkeys(
    ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"),
    False,
)
FP8_BLOCK_CONFIGS = ",dtype=fp8_w8a8,block_shape=[128,128].json"
"""How the names of vLLM's files of tiles for `fp8_block` end."""


class Tile(NamedTuple):
    """The fields are the keys of its configs, and the defaults are Triton's."""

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
        "Any": Any,
        **given,
    }
    exec(compile(module, source, "exec", dont_inherit=True), names)
    return SimpleNamespace(**{name: names[name] for name in (*functions, "tl")})
