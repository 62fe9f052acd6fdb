"""GEMMs for mixture-of-experts inference, each on the fastest correct kernel for its shape."""

from gemm_dispatch.activations import Activation
from gemm_dispatch.dispatch.steering import (
    available_backends,
    batch_invariant,
    get_backend,
    use_backend,
)
from gemm_dispatch.ops.dense import batched_gemm, gemm, permute102_baddbmm_permute102
from gemm_dispatch.ops.explain import explain
from gemm_dispatch.ops.grouped import group_gemm
from gemm_dispatch.ops.integer import int_matmul, int_scaled_matmul
from gemm_dispatch.ops.layer import fused_moe
from gemm_dispatch.ops.layer_weights import join_experts, shard_experts
from gemm_dispatch.ops.linear import linear
from gemm_dispatch.ops.masked import masked_group_gemm
from gemm_dispatch.ops.masked_layer import masked_moe
from gemm_dispatch.ops.prenorm import tf32_hc_prenorm_gemm
from gemm_dispatch.ops.quantize import quantize_activations
from gemm_dispatch.ops.route import route
from gemm_dispatch.quant.tensor import QuantizedTensor
from gemm_dispatch.quant.weights import quantize
from gemm_dispatch.torch_versions import hide_from_old_compilers as _hide_from_old_compilers

__version__ = "0.2.0"

__all__ = [
    "Activation",
    "QuantizedTensor",
    "available_backends",
    "batch_invariant",
    "batched_gemm",
    "explain",
    "fused_moe",
    "gemm",
    "get_backend",
    "group_gemm",
    "int_matmul",
    "int_scaled_matmul",
    "join_experts",
    "linear",
    "masked_group_gemm",
    "masked_moe",
    "permute102_baddbmm_permute102",
    "quantize",
    "quantize_activations",
    "route",
    "shard_experts",
    "tf32_hc_prenorm_gemm",
    "use_backend",
]

_hide_from_old_compilers(globals())
