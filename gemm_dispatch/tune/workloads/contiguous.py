"""Operands as a script would make them, for comparing public functions with each other."""

from __future__ import annotations

from dataclasses import replace

import torch

from gemm_dispatch.dispatch.table_key import Key
from gemm_dispatch.tune.host_memory import require_host_memory
from gemm_dispatch.tune.workloads.arrays import plain
from gemm_dispatch.tune.workloads.gemm import GemmOperands, GemmWorkload


def contiguous_calls(key: Key, rows: int, device: torch.device) -> list[GemmOperands]:
    """A batched `key`'s calls, whose weights come from memory, with no padding between rows."""
    workload = GemmWorkload(key, device)
    require_host_memory(workload.bytes_needed(rows, [workload] * 2), device)  # padded, and not
    calls = workload.calls(rows)
    x = plain(calls[0].x).contiguous()
    return [replace(call, x=x, w=plain(call.w).contiguous()) for call in calls]
