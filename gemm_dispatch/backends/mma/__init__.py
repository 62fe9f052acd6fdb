"""The `mma` backend: `mma.sync` and `cp.async`, for every card from compute capability 8.0 on."""

from functools import partial

from gemm_dispatch.backends.contract import Backend
from gemm_dispatch.backends.layer.composed import Composed
from gemm_dispatch.backends.mma.gemm import MmaGemm
from gemm_dispatch.backends.mma.layer import Sorted
from gemm_dispatch.backends.native.extension import needs_capability

_GEMM = MmaGemm()
BACKEND = Backend(
    "mma",
    partial(needs_capability, "mma", (8, 0)),
    (_GEMM, Sorted(_GEMM), Composed(_GEMM)),
    yields_to="hopper",
)
