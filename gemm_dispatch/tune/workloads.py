"""The workload of any table key."""

from __future__ import annotations

import torch

from gemm_dispatch.dispatch.table_key import AnyKey, LayerKey
from gemm_dispatch.prenorm_problem import PRENORM_OP
from gemm_dispatch.tune.layer_workload import LayerOperands, LayerWorkload
from gemm_dispatch.tune.prenorm_workload import PrenormOperands, PrenormWorkload
from gemm_dispatch.tune.workload import CACHES_PER_LAP, Operands, Workload

AnyOperands = Operands | LayerOperands | PrenormOperands
AnyWorkload = Workload | LayerWorkload | PrenormWorkload


def workload_for(key: AnyKey, device: torch.device, caches: int = CACHES_PER_LAP) -> AnyWorkload:
    if isinstance(key, LayerKey):
        return LayerWorkload(key, device, caches=caches)
    if key.op == PRENORM_OP:
        return PrenormWorkload(key, device)
    return Workload(key, device, caches=caches)
