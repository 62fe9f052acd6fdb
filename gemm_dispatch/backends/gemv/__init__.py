"""The `gemv` backend: weight streaming for a few rows per group."""

from functools import partial

from gemm_dispatch.backends.contract import Backend
from gemm_dispatch.backends.gemv.gemm import Gemv
from gemm_dispatch.backends.gemv.layer import Direct
from gemm_dispatch.backends.layer.composed import Composed
from gemm_dispatch.backends.native.extension import needs_capability
from gemm_dispatch.backends.prenorm import Prenorm

_GEMM = Gemv()
_PRENORM = Prenorm("plan_gemv_prenorm", slowdown=1.4, most_rows=128)
BACKEND = Backend(
    "gemv",
    partial(needs_capability, "gemv", (8, 0)),
    (_GEMM, Direct(_GEMM), Composed(_GEMM), _PRENORM),
)
