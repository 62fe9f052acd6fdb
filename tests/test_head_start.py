"""What a layer's sort has L2 fetch, on cards that need not be present."""

import dataclasses

import pytest
import torch
from harness import choose, make_layer, quantized_layer
from harness.cards import A100, H100
from harness.examples import seeded
from harness.memory import LAYOUTS
from harness.shipped import problem_for
from harness.small_calls import CPU, LAYERS
from hypothesis import given
from hypothesis import strategies as st

from gemm_dispatch.backends.steps.head_start import PIECE_BYTES, HeadStart, head_start

QWEN = "fused_moe bfloat16 E=128 top=8 H=2048 I=768"


def on_an_h100(case):
    return head_start(dataclasses.replace(case.problem(), device=H100))


@seeded
@given(
    st.integers(1, 17),
    st.sampled_from([1, 40]),
    st.sampled_from([256, 264, 1024]),
    st.sampled_from([8, 96, 320]),
    st.sampled_from(["row", "col", "row_slice", "col_slice", "interleaved", "fp8", "int8"]),
)
def test_every_piece_is_aligned_and_inside_the_weights(experts, tokens, hidden, inner, kind):
    layout = kind if kind in LAYOUTS else "row"
    case = make_layer(CPU, choose(tokens, 1, experts), experts, hidden, inner, w=layout)
    case = case if kind in LAYOUTS else quantized_layer(case, kind)
    w13 = case.w13 if kind in LAYOUTS else case.w13.values
    stride, pieces, first_experts, blocks, _ = on_an_h100(case)
    assert bool(blocks) == bool(pieces) and first_experts <= experts and stride % 16 == 0
    last = sum((size - 1) * step for size, step in zip(w13.shape, w13.stride(), strict=True))
    assert (experts - 1) * stride + pieces * PIECE_BYTES <= (last + 1) * w13.element_size()
    assert not pieces or experts == 1 or stride == w13.stride(0) * w13.element_size()


@pytest.mark.parametrize(("tokens", "first_experts"), [(1, 0), (16, 0), (32, 16), (8192, 16)])
def test_a_small_batch_follows_the_choices_and_a_large_one_the_gemm(tokens, first_experts):
    planned = head_start(problem_for(QWEN, 8 * tokens, H100))
    assert planned.first_experts == first_experts
    assert 6e6 < planned.blocks * planned.block_pieces * PIECE_BYTES < 8e6


def test_there_is_none_where_it_was_not_measured_or_cannot_be_asked_for():
    assert head_start(problem_for(QWEN, 64, A100)) == HeadStart()
    crooked = make_layer(CPU, choose(9, 2, 4), 4, 1024, 320, torch.float16, w="row_offset")
    assert on_an_h100(crooked) == HeadStart()


def test_the_sanitizer_meets_both_kinds():
    few, many = (on_an_h100(LAYERS[name]()) for name in ("chosen-ahead", "first-ahead"))
    assert few.blocks and not few.first_experts and many.first_experts


@pytest.mark.parametrize("format", ["int4", "mxfp4_fp8", "bf12"])
def test_it_keeps_out_of_the_way_of_tiles_that_share_a_multiprocessor(format):
    assert head_start(problem_for(f"{QWEN} w13:{format} w2:{format}", 32, H100)) == HeadStart()
