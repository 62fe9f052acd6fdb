"""One description of a `masked_group_gemm` call, with the methods of a `Case`."""

import dataclasses

import torch

from gemm_dispatch import QuantizedTensor, masked_group_gemm
from gemm_dispatch.ops.masked import masked_group_gemm_problem
from harness.cases import Case, make_case
from harness.quantized import quantized
from harness.reference import Reference


@dataclasses.dataclass
class MaskedCase:
    full: Case
    reference: Reference
    """That of the full batch, before its padding was poisoned."""
    valid: torch.Tensor
    """`[E, M]`: the rows that each expert really has, whatever `counts` claims."""
    counts: torch.Tensor | list[int]
    expected_rows: int | None = None

    op = "masked_group_gemm"

    def __call__(self, function=masked_group_gemm, **kwargs):
        options = {"bias": self.full.bias, "expected_rows": self.expected_rows}
        return function(self.full.x, self.full.w, self.counts, **options, **kwargs)

    def problem(self, **kwargs):
        return self(masked_group_gemm_problem, **kwargs)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def new_out(self, layout="row"):
        return self.full.new_out(layout)

    def check(self, result):
        filler = self.reference.exact.to(result.dtype)
        self.reference.check(result.detach().where(self.valid[..., None], filler))


def make_masked(
    device, sizes, capacity, n, k, dtype=torch.bfloat16, *, format=None, given=None, **options
):
    """Random operands, with NaN in the padding. `options` are `make_case`'s.

    With a layout `given`, an 8-bit `format`'s activations are quantised beforehand.
    """
    full = make_case("batched_gemm", device, [capacity] * len(sizes), n, k, dtype, **options)
    full = quantized(full, format, x=given) if format else full
    counts = torch.tensor(sizes, dtype=torch.int32, device=device)
    valid = torch.arange(capacity, device=device) < counts[:, None]
    case = MaskedCase(full, full.reference, valid, counts)
    (full.x.scales if isinstance(full.x, QuantizedTensor) else full.x)[~valid] = torch.nan
    return case
