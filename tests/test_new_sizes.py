"""A call that differs from a known one only in its rows is planned without being checked."""

import pytest
import torch
from harness import choose, every_kernel, make_layer, quantized_layer
from harness.reference import assert_equal

from gemm_dispatch import group_gemm, linear, quantize, quantize_activations
from gemm_dispatch.backends.layer import chunks
from gemm_dispatch.backends.layer.fused import plan_gemms
from gemm_dispatch.dispatch.plans import forget_plans
from gemm_dispatch.ops import checks

SIZES = 4, 70, 2, 33, 128  # the experts, N and K are among them


@pytest.mark.parametrize("op", [group_gemm, linear])
@pytest.mark.parametrize("format", [None, "int4", "fp8_block", "fp8_block activations"])
def test_it_gives_the_bits_of_a_first_call(device, op, format, monkeypatch):
    x, w = (torch.randn(shape, device=device).bfloat16() for shape in ((128, 128), (4, 70, 128)))
    w = quantize(w, format.split()[0]) if format else w

    def call(rows):
        some = quantize_activations(x[:rows], "fp8_block") if " " in str(format) else x[:rows]
        counts = torch.tensor([rows - 2, 0, 1, 1], device=device)
        return op(some, w[0]) if op is linear else op(some, w, counts)

    expected = []
    for rows in SIZES:
        forget_plans()
        expected.append(call(rows))
    monkeypatch.setattr(checks, "require_well_formed", lambda **_: pytest.fail("checked again"))
    for rows, result in zip(SIZES, expected, strict=True):
        assert_equal(call(rows), result)


@pytest.mark.parametrize("top_k", [1, 6, 22, chunks.CHUNK_PAIRS + 1])
def test_a_chunk_is_rounded_up_a_little_and_stays_one_chunk(top_k):
    layer = make_layer(torch.device("cpu"), [[0]], 1, 8, 8).problem().but(top_k=top_k)
    most, sizes = chunks.chunk_tokens(top_k), set()
    for tokens in (*range(1, min(most, 4096) + 1), most):
        sizes.add(rounded := chunks.rounded_up(layer.resized(tokens)).tokens)
        assert tokens <= rounded <= most
        assert rounded < tokens * 17 / 16
    assert len(sizes) < 150


@pytest.mark.parametrize("format", [None, "fp8_block", "int4_fp8"])
def test_nearby_sizes_of_a_layer_share_its_gemms(cuda, format):
    cases = [make_layer(cuda, choose(tokens, 2, 3), 3, 256, 128) for tokens in (257, 272, 260)]
    cases = [quantized_layer(case, format) if format else case for case in cases]
    for kernel in every_kernel(cases[0].problem(), without=["torch"]):
        with kernel as candidate:
            for case in cases:
                case.check(case())
            if candidate.family.kind in ("sorted", "trailed"):
                assert plan_gemms.cache_info().currsize == (3 if "copied" in candidate.name else 1)


def test_rows_that_disagree_are_still_refused():
    w, counts = torch.ones(1, 8, 128), torch.tensor([2])
    group_gemm(torch.ones(2, 128), w, counts, out=torch.ones(2, 8))
    with pytest.raises(ValueError, match=r"out must have shape \[T, N\] = \[3, 8\]"):
        group_gemm(torch.ones(3, 128), w, counts, out=torch.ones(2, 8))

    w, few = quantize(w, "int8"), quantize_activations(torch.ones(2, 128), "int8")
    group_gemm(few, w, counts)
    more = quantize_activations(torch.ones(3, 128), "int8")
    more.scales = few.scales
    with pytest.raises(ValueError, match=r"x.scales must have shape \[3, 1\]"):
        group_gemm(more, w, counts)
