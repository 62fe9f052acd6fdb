"""`fused_moe` in place, and on tokens that are quantised already."""

import pytest
import torch
from harness import choose, every_kernel, make_layer, quantized_layer
from harness.compiling import compiled, fresh_compiler  # noqa: F401
from harness.memory import Guarded, poisoned_allocations
from harness.quantized import BYTE_FORMATS
from harness.reference import assert_equal

from gemm_dispatch import fused_moe, quantize_activations
from gemm_dispatch.backends.layer import chunks

BATCHES = pytest.mark.parametrize(
    "tokens, chunk_pairs", [(2, 128), (70, 1024), (101, 128)], ids=["decode", "prefill", "chunks"]
)


def layer(device, tokens, format=None, **options):
    case = make_layer(device, choose(tokens, 3, 7), 6, 272, 160, bias="row", **options)
    return quantized_layer(case, format) if format else case


@BATCHES
@pytest.mark.parametrize("format", [None, "fp8_block", "int4"])
def test_in_place_gives_the_same_bits(device, monkeypatch, tokens, chunk_pairs, format):
    monkeypatch.setattr(chunks, "CHUNK_PAIRS", chunk_pairs)
    case = layer(device, tokens, format)
    guarded = case.new_out("row_slice")
    overwritten = case.but(hidden=guarded.tensor)
    for kernel in every_kernel(overwritten.problem(out=guarded.tensor)):
        with kernel:
            guarded.tensor.copy_(case.hidden)
            expected = overwritten()
            assert overwritten(out=guarded.tensor) is guarded.tensor
            assert_equal(guarded.take(), expected)
            case.check(expected)


@BATCHES
@pytest.mark.parametrize("format", [*BYTE_FORMATS, ("fp8_block", "mxfp4"), ("int8", None)], ids=str)
@pytest.mark.parametrize("scales", ["row", "col"])
def test_quantised_tokens(device, monkeypatch, tokens, chunk_pairs, format, scales):
    monkeypatch.setattr(chunks, "CHUNK_PAIRS", chunk_pairs)
    case = layer(device, tokens, format)
    ready = quantize_activations(case.hidden, case.w13.format)
    ready.scales = Guarded(ready.scales.shape, torch.float32, device, scales).tensor.copy_(
        ready.scales
    )
    for kernel in every_kernel(case.but(hidden=ready).problem()):
        with kernel, poisoned_allocations():
            result = case.but(hidden=ready)()
            assert_equal(result, case())
            case.check(result)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_both_compile(device, backend):
    case = layer(device, 9, "fp8_block").map(lambda tensor: tensor.clone())

    def twice(hidden, *others):
        first = fused_moe(quantize_activations(hidden, "fp8_block"), *others)
        return first, fused_moe(hidden, *others, out=hidden)

    hidden, *others = case.args
    expected, function = twice(hidden.clone(), *others), compiled(twice, backend)[0]
    for result, right in zip(function(hidden, *others), expected, strict=True):
        assert_equal(result, right)
    assert_equal(hidden, expected[1])


def test_in_place_while_autograd_watches(device):
    case = layer(device, 9).map(torch.clone)
    expected = case()
    case.w2.requires_grad_()
    assert_equal(case(out=case.hidden).detach(), expected)
