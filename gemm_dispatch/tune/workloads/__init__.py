"""Operands for any table key, each with its reference and its baseline. A module for each kind."""

from __future__ import annotations

import torch

from gemm_dispatch.dispatch.table_key import AnyKey, LayerKey
from gemm_dispatch.prenorm_problem import PRENORM_OP
from gemm_dispatch.tune.workloads.base import CACHES_PER_LAP, Workload
from gemm_dispatch.tune.workloads.gemm import GemmWorkload
from gemm_dispatch.tune.workloads.layer import LayerWorkload
from gemm_dispatch.tune.workloads.prenorm import PrenormWorkload

BY_OP: dict[str, type[Workload]] = {
    "group_gemm": GemmWorkload,
    "batched_gemm": GemmWorkload,
    LayerKey.op: LayerWorkload,
    PRENORM_OP: PrenormWorkload,
}


def workload_for(key: AnyKey, device: torch.device, caches: int = CACHES_PER_LAP) -> Workload:
    """It allocates nothing yet. Raises `ValueError` if it could make no operands for `key`."""
    return BY_OP[key.op](key, device, caches)
