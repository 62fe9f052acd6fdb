"""`masked_group_gemm` on every kernel, against float64."""

import dataclasses

import pytest
import torch
from harness import (
    DTYPES,
    FORMATS,
    Guarded,
    every_kernel,
    make_case,
    poison,
    poisoned_allocations,
    quantized,
)
from harness.versions import require_full_graphs

from gemm_dispatch import QuantizedTensor, explain, masked_group_gemm
from gemm_dispatch.ops.masked import masked_group_gemm_problem

CPU = torch.device("cpu")


@dataclasses.dataclass
class Masked:
    """A full batch, whose reference holds for the valid rows."""

    full: object
    sizes: list[int]

    def __post_init__(self):
        device, capacity = self.full.x.device, self.full.x.shape[1]
        self.counts = torch.tensor(self.sizes, dtype=torch.int32, device=device)
        self.valid = torch.arange(capacity, device=device) < self.counts[:, None]
        self.reference = self.full.reference
        x = self.full.x
        (x.scales if isinstance(x, QuantizedTensor) else x)[~self.valid] = torch.nan

    @staticmethod
    def of(device, sizes, capacity, n, k, dtype=torch.bfloat16, format=None, given=None, **layouts):
        full = make_case("batched_gemm", device, [capacity] * len(sizes), n, k, dtype, **layouts)
        return Masked(quantized(full, format, x=given) if format else full, sizes)

    def __call__(self, function=masked_group_gemm, counts=None, **kwargs):
        counts = self.counts if counts is None else counts
        return function(self.full.x, self.full.w, counts, bias=self.full.bias, **kwargs)

    def check(self, result):
        filler = self.reference.exact.to(result.dtype)
        self.reference.check(result.detach().where(self.valid[..., None], filler))

    def check_every_kernel(self, counts=None, layout="row", **kwargs):
        out = Guarded(self.full.out_shape, self.full.x.dtype, self.full.x.device, layout)
        for kernel in every_kernel(
            self(masked_group_gemm_problem, counts, out=out.tensor, **kwargs)
        ):
            with kernel:
                with poisoned_allocations():
                    assert self(counts=counts, out=out.tensor, **kwargs) is out.tensor
                self.check(out.take())


@pytest.mark.parametrize("w", ["row", "col"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_padding_rows(device, dtype, w):
    Masked.of(device, [0, 1, 127, 128], 128, 64, 64, dtype, w=w).check_every_kernel()


@pytest.mark.parametrize("sizes", [(264, 136), (100, 72), (63, 65), (8, 0)], ids=str)
@pytest.mark.parametrize("layout", ["row", "row_slice", "interleaved"])
def test_any_size_and_layout(device, sizes, layout):
    case = Masked.of(device, [9, 0, 261, 300, 1], 300, *sizes, x=layout, bias="row")
    case.check_every_kernel(layout=layout, expected_rows=8)


@pytest.mark.parametrize("given", [None, "row"], ids=["plain x", "quantised x"])
@pytest.mark.parametrize("format", FORMATS)
def test_quantised_operands(device, format, given):
    case = Masked.of(device, [3, 0, 170, 33], 173, 264, 416, format=format, given=given, bias="row")
    case.check_every_kernel()


def test_many_experts(device):
    Masked.of(device, [2, 0, 1] * 200, 2, 16, 16).check_every_kernel()


@pytest.mark.parametrize(("sizes", "capacity"), [([], 4), ([0, 0], 0), ([0, 0], 4)])
def test_nothing_to_do(device, sizes, capacity):
    x, w = (torch.ones(len(sizes), rows, 16, device=device) for rows in (capacity, 16))
    assert masked_group_gemm(x, w, sizes).shape == (len(sizes), capacity, 16)


def test_counts_in_any_form(device):
    case = Masked.of(device, [5, 0, 9], 9, 24, 40)
    for counts in (case.sizes, case.counts.cpu(), case.counts.long().repeat_interleave(2)[::2]):
        case.check_every_kernel(counts)


def test_counts_that_lie_on_the_device_are_clamped(cuda):
    lies = torch.tensor([-5, 4, 2**31 - 1], dtype=torch.int32, device=cuda)
    Masked.of(cuda, [0, 4, 16], 16, 64, 64).check_every_kernel(lies)


def test_a_replay_reads_the_counts_afresh(cuda):
    case = Masked.of(cuda, [0, 32, 7, 1], 32, 64, 64)
    counts, graph = torch.zeros_like(case.counts), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = case(counts=counts)
    counts.copy_(case.counts)
    poison(result)
    graph.replay()
    case.check(result)


@pytest.mark.sanitizer
@pytest.mark.parametrize("format", [None, "fp8_block"])
def test_kernels_stay_inside_their_tensors(cuda, format):
    host = Masked.of(CPU, [1, 0, 41], 41, 72, 160, format=format, given="row")
    x, w, counts = (tensor.to(cuda) for tensor in (host.full.x, host.full.w, host.counts))
    for kernel in every_kernel(masked_group_gemm_problem(x, w, counts), without=["torch"]):
        with kernel:
            host.check(masked_group_gemm(x, w, counts).cpu())


@pytest.mark.parametrize("format", [None, "fp8_block"])
def test_it_compiles_whole(device, format):
    require_full_graphs()
    case = Masked.of(device, [5, 0, 9], 9, 24, 128, format=format)
    compiled = torch.compile(masked_group_gemm, fullgraph=True, backend="aot_eager")
    case.check(case(compiled, expected_rows=14))


def test_explain_shows_the_expected_rows():
    case = Masked.of(CPU, [5, 0], 8, 24, 40)
    args = masked_group_gemm, case.full.x, case.full.w, case.counts
    assert "masked_group_gemm bfloat16 E=2 M=8 expected T=4 " in explain(*args).problem
    assert "expected T=16 " in explain(*args, expected_rows=99).problem


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"expert_counts": [9, 0]}, ValueError, "from 0 to x's M = 8, got 9 for expert 0"),
        ({"expert_counts": [0, -1]}, ValueError, "got -1 for expert 1"),
        ({"expert_counts": [1]}, ValueError, r"expert_counts must have shape \[E\]"),
        ({"expert_counts": None}, TypeError, "expert_counts must be a tensor or a list"),
        ({"x": torch.zeros(16, 4)}, ValueError, r"x must have shape \[E, M, K\]"),
        ({"out": torch.zeros(2, 7, 3)}, ValueError, r"out must have shape \[E, M, N\]"),
        ({"expected_rows": -1}, ValueError, "expected_rows must not be negative"),
        ({"expected_rows": [3]}, TypeError, "expected_rows must be an int"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = {
        "x": torch.zeros(2, 8, 4),
        "weights": torch.zeros(2, 3, 4),
        "expert_counts": [1, 2],
    }
    with pytest.raises(error, match=message):
        masked_group_gemm(**arguments | changes)
