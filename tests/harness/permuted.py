"""Cases of `permute102_baddbmm_permute102`."""

import torch

from harness import make_case


def permuted(device, m, batch, n, k, dtype=torch.float16):
    """A `batched_gemm` case, and the same as the permuted op's arguments."""
    case = make_case("batched_gemm", device, [m] * batch, n, k, dtype, x="interleaved", w="col")
    case.bias = torch.randn(batch, n, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    return case, (case.bias, case.x.transpose(0, 1), case.w.mT)
