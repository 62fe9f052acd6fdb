"""Cards that need not be present."""

import dataclasses

import torch

from gemm_dispatch.problem import Device

CUDA = torch.device("cuda", 0)
H100 = Device(CUDA, "NVIDIA H100 80GB HBM3", (9, 0), 132, 3_352_320)
H200 = Device(CUDA, "NVIDIA H200", (9, 0), 132, 4_814_304)
A100 = Device(CUDA, "NVIDIA A100-SXM4-80GB", (8, 0), 108)


def present(backend):
    """`backend`, as if its kernels ran on every card."""
    return dataclasses.replace(backend, missing=lambda device: None)
