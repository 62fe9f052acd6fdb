"""The `hopper` backend: the persistent TMA + wgmma kernel."""

from __future__ import annotations

from gemm_dispatch.backends.contract import Backend
from gemm_dispatch.backends.hopper.gemm import HopperGemm
from gemm_dispatch.backends.hopper.layer import Direct, Sorted
from gemm_dispatch.backends.hopper.trailed import Trailed
from gemm_dispatch.backends.layer.composed import Composed
from gemm_dispatch.backends.native.extension import needs_capability, wrong_capability
from gemm_dispatch.backends.native.limits import needs_alignment, needs_layout
from gemm_dispatch.backends.prenorm import Prenorm
from gemm_dispatch.prenorm_problem import PrenormProblem
from gemm_dispatch.problem import Device

_CAPABILITY = 9, 0


def _missing(device: Device) -> str | None:
    if device.is_cuda and device.capability != _CAPABILITY:
        return wrong_capability(_CAPABILITY, device)
    return needs_capability("hopper", _CAPABILITY, device)


def _prenorm_limits(problem: PrenormProblem) -> list[str]:
    return [
        *needs_layout("a", problem.x),
        *needs_layout("b", problem.w),
        *needs_alignment("a", problem.x),
        *needs_alignment("b", problem.w),
        *([] if problem.n else ["b needs a row"]),
    ]


_GEMM = HopperGemm()
_PRENORM = Prenorm("plan_hopper_prenorm", slowdown=1.03, most_rows=64, limits=_prenorm_limits)
BACKEND = Backend(
    "hopper",
    _missing,
    (_GEMM, Sorted(_GEMM), Trailed(_GEMM), Direct(_GEMM), Composed(_GEMM), _PRENORM),
)
