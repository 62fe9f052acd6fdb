"""A tensor with `is_neg()` set stores the opposite of its values."""

from types import SimpleNamespace

import pytest
import torch
from harness import choose, int_case, make_case, make_layer, quantized
from harness.quantized import with_parts
from harness.reference import assert_equal

import gemm_dispatch
from gemm_dispatch import quantize_activations, route, tf32_hc_prenorm_gemm

CASES = {
    "group_gemm": lambda device: make_case("group_gemm", device, [3, 9], 24, 40, bias="row"),
    "batched_gemm": lambda device: make_case("batched_gemm", device, [3, 3], 24, 40, bias="row"),
    "linear": lambda device: make_case("linear", device, [3], 24, 40, bias="row"),
    "masked_group_gemm": lambda device: SimpleNamespace(
        args=(
            *torch.randn(2, 2, 8, 40, device=device).bfloat16(),
            torch.tensor([8, 8], device=device),
        )
    ),
    "fused_moe": lambda device: make_layer(device, choose(5, 2, 3), 3, 24, 16, bias="row"),
    "int_scaled_matmul": lambda device: int_case(device, 5, 16, 32, torch.float32),
}


def negative_view(tensor):
    """The same values."""
    return torch._neg_view(-tensor)


@pytest.mark.parametrize("op", CASES)
def test_each_input(device, op):
    case, function = CASES[op](device), getattr(gemm_dispatch, op)
    given = dict(enumerate(case.args)) | getattr(case, "kwargs", {})

    def call(arguments):
        positional = [arguments[at] for at in range(len(case.args))]
        return function(*positional, **{k: v for k, v in arguments.items() if isinstance(k, str)})

    expected = call(given)
    for name, value in given.items():
        if isinstance(value, torch.Tensor):
            assert_equal(call(given | {name: negative_view(value)}), expected)


@pytest.mark.parametrize("op", ["group_gemm", "batched_gemm", "fused_moe"])
def test_out(device, op):
    case = CASES[op](device)
    expected = case()
    out = negative_view(torch.zeros_like(expected))
    assert case(out=out) is out
    assert torch.equal(out.resolve_neg(), expected)


def test_scales(device):
    case = quantized(make_case("group_gemm", device, [3, 9], 32, 128), "int8")
    assert_equal(case.but(w=with_parts(case.w, scales=negative_view(case.w.scales)))(), case())


def test_the_ops_with_two_results(device):
    a = torch.randn(5, 128, device=device).bfloat16()
    b, d, s = (torch.randn(shape, device=device) for shape in ((8, 128), (5, 8), (5,)))
    views = [negative_view(tensor) for tensor in (a, b, d, s)]
    tf32_hc_prenorm_gemm(a, b, d, s)
    tf32_hc_prenorm_gemm(*views)
    assert torch.equal(views[2].resolve_neg(), d) and torch.equal(views[3].resolve_neg(), s)
    assert torch.equal(route(views[0], 2)[1], route(a, 2)[1])
    assert torch.equal(*(quantize_activations(x, "int8").values for x in (views[0], a)))
