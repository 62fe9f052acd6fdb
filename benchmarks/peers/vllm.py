"""vLLM's Triton `fused_moe_kernel`, as a plain grouped GEMM: top-1, with rows already sorted."""

from __future__ import annotations

import ast
import functools
import importlib
import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.cases import Case
from benchmarks.entry import Bound, Entry, counts_of
from benchmarks.peers.padding import pad, roomy_rows
from gemm_dispatch.problem import Device
from gemm_dispatch.tune.workload import Operands

_FUNCTIONS = (
    "write_zeros_to_output",
    "fused_moe_kernel",
    "invoke_fused_moe_triton_kernel",
    "get_default_config",
)


class Tile(NamedTuple):
    """The fields are the keys of vLLM's configs."""

    BLOCK_SIZE_M: int
    BLOCK_SIZE_N: int
    BLOCK_SIZE_K: int
    GROUP_SIZE_M: int
    num_warps: int
    num_stages: int

    def __str__(self) -> str:
        return "{}x{}x{}-g{}-w{}-s{}".format(*self)


_TILES = {
    16: (Tile(16, 32, 256, 1, 4, 4), Tile(16, 64, 128, 1, 4, 4), Tile(16, 128, 128, 1, 4, 3)),
    32: (Tile(32, 64, 128, 1, 4, 4), Tile(32, 128, 128, 1, 4, 3), Tile(64, 128, 64, 1, 4, 3)),
    96: (Tile(64, 128, 64, 1, 4, 3), Tile(64, 128, 128, 1, 8, 4), Tile(128, 128, 64, 1, 8, 3)),
    256: (Tile(64, 128, 64, 1, 4, 3), Tile(128, 128, 64, 1, 8, 3), Tile(128, 256, 64, 1, 8, 4)),
    torch.inf: (
        Tile(128, 128, 64, 1, 8, 3),
        Tile(128, 256, 64, 1, 8, 4),
        Tile(128, 256, 64, 16, 8, 4),
    ),
}
"""Tried beside vLLM's own choice, by the most rows per expert that they suit."""


def _load_functions(source: Path) -> SimpleNamespace:
    """Runs only the definitions needed: the file's imports would pull in the whole of vLLM."""
    module = ast.parse(source.read_text())
    module.body = [node for node in module.body if getattr(node, "name", "") in _FUNCTIONS]
    names = {
        "__name__": "vllm_fused_moe",
        "Any": Any,
        "torch": torch,
        "triton": importlib.import_module("triton"),
        "tl": importlib.import_module("triton.language"),
        "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        "current_platform": SimpleNamespace(is_rocm=lambda: False),
    }
    exec(compile(module, source, "exec", dont_inherit=True), names)
    return SimpleNamespace(**{name: names[name] for name in (*_FUNCTIONS, "tl")})


class Vllm:
    def __init__(self, folder: Path) -> None:
        self._configs = folder / "vllm_moe" / "configs"
        self._source = _load_functions(folder / "vllm_moe" / "fused_moe.py")

    def entries(self, case: Case, first: Operands) -> list[Entry]:
        rows = roomy_rows(counts_of(first))
        likely = next(tiles for most, tiles in _TILES.items() if rows <= most)
        tiles = dict.fromkeys([self._own_tile(case, Device.of(first.x.device).name), *likely])
        return [Entry(str(tile), functools.partial(self._bind, case, tile)) for tile in tiles]

    def _own_tile(self, case: Case, card: str) -> Tile:
        """As tuned for this card, else for another Hopper card, else vLLM's default."""
        hidden, inner = (case.n, case.k) if case.projection == "w2" else (case.k, case.n // 2)
        files = self._configs.glob(f"E={case.groups},N={inner},device_name=*.json")
        unquantised = sorted(file for file in files if "dtype=" not in file.name)
        own = [file for file in unquantised if file.stem.endswith(card.replace(" ", "_"))]
        if unquantised:
            tuned = json.loads((own or unquantised)[0].read_text())
            sizes = filter(str.isdigit, tuned)
            config = tuned[min(sizes, key=lambda size: abs(int(size) - case.tokens))]
        else:
            shape = (case.tokens, case.groups, inner, hidden, case.top_k)
            config = self._source.get_default_config(*shape, None)
        return Tile(*(config[name] for name in Tile._fields))

    def _bind(self, case: Case, tile: Tile, call: Operands) -> Bound:
        positions, tile_experts = pad(counts_of(call), tile.BLOCK_SIZE_M)
        padded_rows = len(tile_experts) * tile.BLOCK_SIZE_M
        row_ids = tile_experts.new_full((padded_rows,), case.rows)
        row_ids[positions] = torch.arange(case.rows, dtype=torch.int32, device=row_ids.device)
        invoke = functools.partial(
            self._source.invoke_fused_moe_triton_kernel,
            call.x,
            call.w,
            call.out.unsqueeze(1),
            A_scale=None,
            B_scale=None,
            topk_weights=None,
            # Without ids it takes a tile per row, which saves a load and is its way for one token.
            sorted_token_ids=None if case.tokens == 1 else row_ids,
            expert_ids=tile_experts,
            num_tokens_post_padded=tile_experts.new_tensor([padded_rows]),
            mul_routed_weight=False,
            top_k=1,
            config=tile._asdict(),
            compute_type=getattr(self._source.tl, case.dtype),
            use_fp8_w8a8=False,
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=False,
        )

        def run() -> Tensor:
            invoke()
            return call.out

        return Bound(run)
