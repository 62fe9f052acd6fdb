"""Operands as a script would make them, for comparing public functions with each other."""

from __future__ import annotations

from dataclasses import replace

import torch

from gemm_dispatch.dispatch.table_key import Key
from gemm_dispatch.tune.arrays import plain
from gemm_dispatch.tune.session import free_host_bytes
from gemm_dispatch.tune.workload import Operands, Workload, group_bytes


def contiguous_calls(key: Key, rows: int, device: torch.device) -> list[Operands]:
    """A batched `key`'s calls, whose weights come from memory, with no padding between rows."""
    # Room for a second copy of the weights, and for the reference's bounds beside each result.
    activations = rows * (key.k + 5 * key.n) * getattr(torch, key.dtype).itemsize
    needed = key.groups * (2 * group_bytes(key) + activations)
    if device.type == "cpu" and needed > 0.8 * free_host_bytes():
        raise MemoryError
    calls = Workload(key, device).calls(rows)
    x = plain(calls[0].x).contiguous()
    return [replace(call, x=x, w=plain(call.w).contiguous()) for call in calls]
