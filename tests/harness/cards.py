"""Cards that need not be present."""

import dataclasses

import torch

from gemm_dispatch.problem import Device

CUDA = torch.device("cuda", 0)
H100 = Device(CUDA, "NVIDIA H100 80GB HBM3", (9, 0), 132, 3_352_320)
H200 = Device(CUDA, "NVIDIA H200", (9, 0), 132, 4_814_304)
A100 = Device(CUDA, "NVIDIA A100-SXM4-80GB", (8, 0), 108)
A10 = Device(CUDA, "NVIDIA A10", (8, 6), 72, 600_000)
L40S = Device(CUDA, "NVIDIA L40S", (8, 9), 142, 864_000)
RTX_4090 = Device(CUDA, "NVIDIA GeForce RTX 4090", (8, 9), 128, 1_008_000)
B200 = Device(CUDA, "NVIDIA B200", (10, 0), 148, 8_000_000)
RTX_5090 = Device(CUDA, "NVIDIA GeForce RTX 5090", (12, 0), 170, 1_792_000)


def present(backend):
    """`backend`, as if its kernels ran on every card."""
    return dataclasses.replace(backend, missing=lambda device: None)
