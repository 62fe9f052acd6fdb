"""Lets vLLM choose its methods as on a Hopper card, with none of its own kernels."""

import importlib.machinery
import importlib.util
import sys
from unittest.mock import MagicMock

import torch

from harness.cards import H100

_EXTENSIONS = "_C_stable_libtorch", "_moe_C_stable_libtorch", "vllm_flash_attn._vllm_fa3_C"
_PROBES = (
    "cutlass_scaled_mm_supports_fp8",
    "cutlass_scaled_mm_supports_block_fp8",
    "cutlass_scaled_mm_supports_fp4",
    "cutlass_group_gemm_supported",
)


def pose_as_an_h100():
    from triton.backends import backends

    backends["nvidia"].driver.is_active = staticmethod(lambda: True)
    nvml = MagicMock(NVMLError=OSError)
    nvml.nvmlDeviceGetCount.return_value = 1
    nvml.nvmlDeviceGetName.return_value = H100.name
    nvml.nvmlDeviceGetCudaComputeCapability.return_value = H100.capability
    nvml.nvmlDeviceGetMemoryInfo.return_value.total = 80 << 30
    # Importing vLLM chooses the platform, so its vendored NVML must be replaced before that.
    folders = importlib.util.find_spec("vllm").submodule_search_locations
    spec = importlib.machinery.PathFinder.find_spec("vllm.third_party", folders)
    vendored = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    vendored.pynvml = sys.modules[f"{spec.name}.pynvml"] = nvml
    sys.modules.update({f"vllm.{name}": MagicMock() for name in _EXTENSIONS})
    for probe in _PROBES:
        setattr(torch.ops._C, probe, lambda capability: False)
