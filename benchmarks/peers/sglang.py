"""SGLang's Triton expert layer, in the steps of its `fused_experts_impl`."""

from __future__ import annotations

import collections
import functools
import importlib
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from torch import Tensor

from benchmarks.cases import Case
from benchmarks.entry import Bound, Entry
from benchmarks.peers import stand_ins
from benchmarks.peers.triton_moe import (
    UNQUANTISED,
    Tile,
    load_functions,
    share_across_batch_sizes,
    tuned_config,
    winning_tiles,
)
from gemm_dispatch.problem import Device
from gemm_dispatch.tune.workloads.arrays import plain
from gemm_dispatch.tune.workloads.layer import LayerOperands

_FUNCTIONS = (
    "write_zeros_to_output",
    "fused_moe_kernel",
    "_set_triton_tma_allocator",
    "_get_b_tma_desc_cached",
    "invoke_fused_moe_kernel",
)
_TMA_TILE_ROWS = 128
"""Its tuned configs take TMA only with tiles this high."""


class Setting(NamedTuple):
    """One GEMM's."""

    tile: Tile
    tma: bool = False

    def __str__(self) -> str:
        return f"{self.tile}{'-tma' * self.tma}"


class SglangLayer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "sglang_moe"
        descriptors = importlib.import_module("triton.tools.tensor_descriptor")
        self._source = load_functions(
            self._folder / "fused_moe_triton_kernels.py",
            _FUNCTIONS,
            TensorDescriptor=descriptors.TensorDescriptor,
            is_arch_support_pdl=lambda: (
                not importlib.import_module("triton").knobs.runtime.interpret
            ),
            # Triton looks up every name in a kernel, even on the branches that are not taken.
            silu_approx_f32=None,
            ue8m0_to_fp32=None,
            _TMA_ALLOCATOR_SET=False,
            _B_DESC_CACHE=collections.OrderedDict(),
            _B_DESC_CACHE_MAX=0,  # or it would keep every row's weights alive
        )
        share_across_batch_sizes(self._source.invoke_fused_moe_kernel)
        mode = SimpleNamespace(deterministic=SimpleNamespace(enable_deterministic_inference=False))
        self._default_config = load_functions(
            self._folder / "fused_moe_triton_config.py",
            ("get_default_config",),
            get_exec=lambda: mode,
        ).get_default_config

    def entries(self, case: Case, first: LayerOperands) -> list[Entry]:
        up, down = winning_tiles(first)
        plans = [self._own(case, Device.of(first.x.device).name), (Setting(up), Setting(down))]
        if up.BLOCK_SIZE_M == _TMA_TILE_ROWS:
            plans.append((Setting(up, tma=True), Setting(down, tma=True)))
        return [
            Entry("+".join(dict.fromkeys(map(str, plan))), functools.partial(self._bind, *plan))
            for plan in dict.fromkeys(plans)
        ]

    def _own(self, case: Case, card: str) -> tuple[Setting, Setting]:
        """As tuned for this card, else for another Hopper card, else SGLang's default."""
        name = f"configs/*/E={case.groups},N={case.n},device_name=*.json"
        newest_first = sorted(self._folder.glob(name), reverse=True)
        downs = [file for file in newest_first if file.stem.endswith("_down")]
        up = tuned_config((file for file in newest_first if file not in downs), card, case.tokens)
        shape = case.tokens, case.groups, case.n, case.k, case.top_k
        up = up or self._default_config(*shape, None, False)
        down = (tuned_config(downs, card, case.tokens) or up) | {"BLOCK_SIZE_M": up["BLOCK_SIZE_M"]}
        first, second = (Setting(Tile.of(c), c.get("USE_TMA", False)) for c in (up, down))
        return first, second

    def _bind(self, up: Setting, down: Setting, call: LayerOperands) -> Bound:
        (experts, width, hidden), (tokens, top_k) = call.w13.shape, call.topk_ids.shape
        compute_type = getattr(self._source.tl, str(call.x.dtype).removeprefix("torch."))

        def run() -> Tensor:
            aligned = stand_ins.align(call.topk_ids, up.tile.BLOCK_SIZE_M, experts)

            def gemm(x: Tensor, w: Tensor, out: Tensor, setting: Setting, **options: int) -> None:
                self._source.invoke_fused_moe_kernel(
                    *(x, w, None, out, None, None, None, call.topk_weights, call.topk_ids),
                    *aligned,
                    config=setting.tile._asdict(),
                    compute_type=compute_type,
                    b_use_tma=setting.tma,
                    **options,
                    **UNQUANTISED,
                )

            # For TMA to load the second GEMM's rows, the first must write them in sorted order.
            row_pairs = aligned.row_pairs if down.tma else None
            product = call.x.new_empty(
                tokens * top_k if row_pairs is None else len(row_pairs), width
            )
            gemm(
                call.x,
                plain(call.w13),
                product,
                up,
                mul_routed_weight=False,
                top_k=top_k,
                c_sorted=down.tma,
            )
            activated = stand_ins.silu_and_mul(product, tokens * top_k, row_pairs)
            del product
            terms = call.x.new_empty(tokens, top_k, hidden) if top_k > 1 else call.out[:, None]
            gemm(
                activated,
                plain(call.w2),
                terms,
                down,
                mul_routed_weight=True,
                top_k=1,
                a_use_tma=down.tma,
            )
            return stand_ins.sum_choices(terms, call.out) if top_k > 1 else call.out

        return Bound(run)
