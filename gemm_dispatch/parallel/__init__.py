"""The expert layer with its experts shared out over the ranks of a process group."""

from gemm_dispatch.parallel.layer import expert_parallel_moe
from gemm_dispatch.torch_versions import hide_from_old_compilers as _hide_from_old_compilers

__all__ = ["expert_parallel_moe"]

_hide_from_old_compilers(globals())
