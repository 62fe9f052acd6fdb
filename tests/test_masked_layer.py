"""`masked_moe` against float64."""

import math
import re

import pytest
import torch
from harness import FORMATS
from harness.compiling import compiled, fresh_compiler  # noqa: F401
from harness.masked_layer import CAPACITY, COUNTS, Buffers
from harness.memory import poisoned_allocations
from harness.quantized import BYTE_FORMATS
from harness.reference import assert_equal
from torch import ones

from gemm_dispatch import masked_moe, quantize_activations
from gemm_dispatch.activations import ACTIVATIONS


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype, inner", [(torch.float16, 1160), (torch.float32, 35)])
def test_activations(device, activation, dtype, inner):
    buffers = Buffers(device, dtype=dtype, inner=inner, activation=activation)
    with poisoned_allocations():
        buffers.check(buffers())


@pytest.mark.parametrize("format", [None, *FORMATS, ("int4", "int8")], ids=str)
def test_formats_and_every_form_of_counts(device, format):
    buffers = Buffers(device, format)
    too_many = buffers.counts.where(buffers.counts < CAPACITY, 2**31 - 1).where(
        buffers.counts > 0, -3
    )
    forms = [
        COUNTS,
        buffers.counts,
        buffers.counts.long(),
        buffers.counts.repeat_interleave(2)[::2],
    ]
    for counts in forms + [too_many, too_many.long() << 3 * (too_many > CAPACITY)] * (
        device.type == "cuda"
    ):
        with poisoned_allocations():
            buffers.check(buffers(counts=counts, expected_rows=200))


@pytest.mark.parametrize("format", BYTE_FORMATS)
def test_quantised_rows_and_in_place_give_the_same_bits(device, format):
    buffers = Buffers(device, format)
    expected, ready = buffers()[buffers.valid], quantize_activations(buffers.hidden, format)
    ready.scales = ready.scales.mT.contiguous().mT  # as DeepEP lays them out
    assert_equal(buffers(ready)[buffers.valid], expected)
    assert buffers(out=buffers.hidden) is buffers.hidden
    assert_equal(buffers.hidden[buffers.valid], expected)


def test_it_compiles(device):
    buffers = Buffers(device, "fp8_block")
    buffers.case = buffers.case.map(lambda tensor: tensor.clone())
    buffers.check(buffers(op=compiled(masked_moe)[0]))


def test_a_graph_follows_the_counts(cuda):
    buffers, graph = Buffers(cuda, "fp8_block"), torch.cuda.CUDAGraph()
    counts = torch.zeros_like(buffers.counts)
    buffers(counts=counts)
    with torch.cuda.graph(graph):
        result = buffers(counts=counts)
    counts.copy_(buffers.counts)
    graph.replay()
    buffers.check(result)


@pytest.mark.parametrize("shape", [(0, 3, 8, 4), (2, 0, 8, 4), (2, 3, 0, 4), (2, 3, 8, 0)])
def test_empty_sizes(device, shape):
    e, m, h, i = shape
    operands = (ones(sizes, device=device) for sizes in ((e, m, h), (e, 2 * i, h), (e, h, i)))
    result = masked_moe(*operands, torch.full((e,), m, device=device))
    assert result.shape == (e, m, h) and not result.any()


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"hidden": ones(3, 8)}, "hidden must have shape [E, M, H], got [3, 8]"),
        ({"hidden": ones(1, 3, 8)}, "hidden must have shape [E, M, H] = [2, 3, 8]"),
        ({"w13": ones(2, 5, 8)}, "w13 must have shape [E, 2I, H] = [2, 10, 8]"),
        ({"w2": None}, "w2 must be a tensor"),
        ({"expert_counts": [1]}, "expert_counts must have shape [E] = [2]"),
        ({"expert_counts": [1, 4]}, "expert_counts"),
        ({"expected_rows": "3"}, "expected_rows must be an int"),
        ({"activation": "tanh"}, "activation must be one of"),
        ({"out": ones(2, 3, 9)}, "out must have shape [E, M, H]"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    good = {"hidden": ones(2, 3, 8), "w13": ones(2, 10, 8), "w2": ones(2, 8, 5)}
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        masked_moe(**good | {"expert_counts": [1, 2]} | changes)


@pytest.mark.parametrize("name", ["w13", "w2", "w13_bias", "w2_bias"])
def test_an_overlap_is_named_before_anything_runs(name, monkeypatch):
    monkeypatch.setattr("gemm_dispatch.ops.masked_layer.masked_group_gemm", None)
    shapes = {"w13": (2, 10, 8), "w2": (2, 8, 5), "w13_bias": (2, 10), "w2_bias": (2, 8)}
    given = {
        each: ones(2, 160)[:, : math.prod(shape[1:])].view(shape) for each, shape in shapes.items()
    }
    out = given[name].as_strided((2, 3, 8), (24, 8, 1))
    with pytest.raises(ValueError, match=f"shares memory with {name}$"):
        masked_moe(ones(2, 3, 8), expert_counts=[1, 2], out=out, **given)
