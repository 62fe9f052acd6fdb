"""Operands as a script would make them, for comparing public functions with each other."""

from __future__ import annotations

from dataclasses import replace

import torch

from gemm_dispatch.dispatch.table_key import Key
from gemm_dispatch.tune.arrays import plain
from gemm_dispatch.tune.host_memory import require_host_memory
from gemm_dispatch.tune.workload import Operands, Workload


def contiguous_calls(key: Key, rows: int, device: torch.device) -> list[Operands]:
    """A batched `key`'s calls, whose weights come from memory, with no padding between rows."""
    require_host_memory(key, rows, device, new_weights=(key, key))  # padded, then contiguous
    calls = Workload(key, device).calls(rows)
    x = plain(calls[0].x).contiguous()
    return [replace(call, x=x, w=plain(call.w).contiguous()) for call in calls]
