"""vLLM's Triton `fused_moe_kernel`, as a plain grouped GEMM."""

from __future__ import annotations

import functools
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor

from benchmarks.cases import Case
from benchmarks.entry import Bound, Entry, counts_of
from benchmarks.peers.padding import pad, roomy_rows
from benchmarks.peers.triton_moe import UNQUANTISED, Tile, load_functions, tuned_config
from gemm_dispatch.problem import Device
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.tune.workloads.gemm import GemmOperands

_FUNCTIONS = (
    "write_zeros_to_output",
    "fused_moe_kernel",
    "invoke_fused_moe_triton_kernel",
    "get_default_config",
)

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

# Its launcher caps a tile's K at one block of scales.
_FP8_TILES = {
    16: (Tile(16, 32, 128, 1, 4, 6), Tile(16, 64, 128, 1, 4, 4), Tile(16, 128, 128, 1, 4, 3)),
    32: (Tile(32, 64, 128, 1, 4, 4), Tile(32, 128, 128, 1, 4, 3), Tile(64, 128, 128, 1, 4, 3)),
    96: (Tile(64, 64, 128, 1, 4, 4), Tile(64, 128, 128, 1, 4, 3), Tile(128, 128, 128, 1, 8, 3)),
    torch.inf: (
        Tile(64, 128, 128, 1, 4, 3),
        Tile(64, 128, 128, 16, 4, 4),
        Tile(128, 128, 128, 1, 8, 4),
    ),
}
_FP8_BLOCK = [128, 128]


class Vllm:
    """Top-1, with rows already sorted."""

    def __init__(self, folder: Path) -> None:
        self._configs = folder / "vllm_moe" / "configs"
        hopper = SimpleNamespace(is_rocm=lambda: False, is_device_capability=lambda cc: cc == 90)
        utils = load_functions(
            folder / "vllm_moe" / "utils.py",
            ["enable_swap_ab"],
            functools=functools,
            current_platform=hopper,
        )
        self._source = load_functions(
            folder / "vllm_moe" / "fused_moe.py",
            _FUNCTIONS,
            envs=SimpleNamespace(VLLM_BATCH_INVARIANT=False),
            current_platform=hopper,
            enable_swap_ab=utils.enable_swap_ab,
        )

    def _own_tile(self, case: Case, hidden: int, inner: int, device: torch.device) -> Tile:
        """As tuned for this card, else for another Hopper card, else vLLM's default."""
        files = sorted(self._configs.glob(f"E={case.groups},N={inner},device_name=*.json"))
        tuned = tuned_config(files, Device.of(device).name, case.tokens, fp8=bool(case.format))
        shape = (case.tokens, case.groups, inner, hidden, case.top_k)
        format = ("fp8_w8a8", _FP8_BLOCK) if case.format else (None,)
        return Tile.of(tuned or self._source.get_default_config(*shape, *format))

    def _invoke(self, case: Case, tile: Tile, call: GemmOperands, *aligned: Tensor | None) -> None:
        x, w, out = call.x, call.w, call.out.unsqueeze(1)
        operands: tuple[object, ...] = x, w, out, None, None
        format: dict[str, object] = {**UNQUANTISED}
        if isinstance(x, QuantizedTensor) and isinstance(w, QuantizedTensor):
            operands = x.values, w.values, out, x.scales, w.scales
            format |= {"use_fp8_w8a8": True, "block_shape": _FP8_BLOCK}
        self._source.invoke_fused_moe_triton_kernel(
            *(*operands, None, *aligned),
            mul_routed_weight=False,
            top_k=1,
            config=tile._asdict(),
            compute_type=getattr(self._source.tl, case.dtype),
            **format,
        )

    def entries(self, case: Case, first: GemmOperands) -> list[Entry]:
        rows = roomy_rows(counts_of(first))
        by_rows = _FP8_TILES if case.format else _TILES
        likely = next(tiles for most, tiles in by_rows.items() if rows <= most)
        hidden, inner = (case.n, case.k) if case.projection == "w2" else (case.k, case.n // 2)
        tiles = dict.fromkeys([self._own_tile(case, hidden, inner, first.x.device), *likely])
        return [Entry(str(tile), functools.partial(self._bind, case, tile)) for tile in tiles]

    def _bind(self, case: Case, tile: Tile, call: GemmOperands) -> Bound:
        positions, tile_experts = pad(counts_of(call), tile.BLOCK_SIZE_M)
        padded_rows = len(tile_experts) * tile.BLOCK_SIZE_M
        row_ids = tile_experts.new_full((padded_rows,), case.rows)
        row_ids[positions] = torch.arange(case.rows, dtype=torch.int32, device=row_ids.device)
        # Without ids it takes a tile per row, which saves a load and is its way for one token.
        ids = None if case.tokens == 1 else row_ids
        aligned = ids, tile_experts, tile_experts.new_tensor([padded_rows])

        def run() -> Tensor:
            self._invoke(case, tile, call, *aligned)
            return call.out

        return Bound(run)
