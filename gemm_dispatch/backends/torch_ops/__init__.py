"""The `torch` backend: one matmul per group, for CPU tensors and installs without kernels."""

from gemm_dispatch.backends.contract import Backend
from gemm_dispatch.backends.layer.composed import Composed
from gemm_dispatch.backends.steps.in_torch import TorchSteps
from gemm_dispatch.backends.torch_ops.gemm import TorchGemm
from gemm_dispatch.backends.torch_ops.prenorm import TorchPrenorm

_GEMM = TorchGemm()
BACKEND = Backend(
    "torch",
    lambda device: None,
    (_GEMM, Composed(_GEMM, TorchSteps), TorchPrenorm()),
    is_capturable=False,  # it reads counts on the host
)
