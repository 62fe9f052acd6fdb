"""Every op with only what a CoreX build has: the check for the owner of an Iluvatar card.

On another card the rest of the build is hidden. References are computed on the CPU, since CoreX
cannot be counted on for float64.
"""

import dataclasses
import types

import pytest
import torch
from harness import (
    DTYPES,
    FORMATS,
    OPS,
    Guarded,
    choose,
    every_kernel,
    int_case,
    make_case,
    make_layer,
    make_masked,
    make_prenorm,
    quantized,
    quantized_layer,
)
from harness.permuted import permuted
from harness.routes import assert_routes
from harness.routes import case as route_case

from gemm_dispatch import (
    QuantizedTensor,
    available_backends,
    permute102_baddbmm_permute102,
    quantize_activations,
    route,
)
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.backends.native import extension
from gemm_dispatch.problem import Device

pytestmark = pytest.mark.filterwarnings("ignore:gemm_dispatch is routing CUDA tensors")

CPU, FP16 = torch.device("cpu"), torch.float16
COREX_EXTENSION = [
    *("DType", "Format", "GemmShape", "Grouping", "Plan", "Quantization"),
    *("plan_cublas", "plan_hgemm", "upload_counts", "why_no_cublas", "why_not_runnable"),
]


@pytest.fixture(autouse=True)
def corex_build(monkeypatch):
    if not isinstance(loaded := extension._load(), str):
        kept = {name: value for name, value in vars(loaded).items() if name in COREX_EXTENSION}
        monkeypatch.setattr(extension, "_load", lambda: types.SimpleNamespace(**kept))


def check_on(device, case, layout="row"):
    def moved(value):
        if isinstance(value, torch.Tensor):
            return Guarded(value.shape, value.dtype, device, layout).tensor.copy_(value)
        return value.to(device) if isinstance(value, QuantizedTensor) else value

    fields = {field.name: moved(getattr(case, field.name)) for field in dataclasses.fields(case)}
    there = dataclasses.replace(case, **fields)
    for kernel in every_kernel(there.problem()):
        with kernel:
            case.check(there().cpu())


def test_an_iluvatar_card_has_its_backends():
    """Or the other tests would pass on the `torch` backend alone."""
    device = Device.current()
    if not hasattr(torch, "corex") and "Iluvatar" not in device.name:
        pytest.skip("needs CoreX")
    assert [BACKENDS[name].missing(device) for name in ("hgemm", "cublas")] == [None, None]


def test_only_the_portable_backends_remain():
    assert set(available_backends()) <= {"cublas", "hgemm", "torch", "ixformer"}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("n", "k", "layout", "bias"),
    [(136, 264, "row", None), (136, 264, "row", "row"), (67, 129, "row_offset", "row")],
)
def test_gemms(device, op, dtype, n, k, layout, bias):
    check_on(device, make_case(op, CPU, [3, 0, 130], n, k, dtype, bias=bias), layout)


def test_counts_on_the_device(device):
    case = make_case("group_gemm", CPU, [1, 0, 2] * 100, 24, 40, FP16, tail=3)
    case.routing = {"expert_counts": case.routing["expert_counts"].to(device)}
    check_on(device, case)


def test_masked_groups(device):
    case = make_masked(CPU, [3, 0, 70], 70, 24, 40, FP16)
    full = case.full.but(x=case.full.x.to(device), w=case.full.w.to(device))
    there = case.but(full=full, counts=case.counts.to(device))
    for kernel in every_kernel(there.problem()):
        with kernel:
            case.check(there().cpu())


def test_the_permuted_gemm(device):
    case, arguments = permuted(CPU, 19, 3, 100, 72)
    result = permute102_baddbmm_permute102(*(tensor.to(device) for tensor in arguments))
    case.check(result.cpu().transpose(0, 1))


@pytest.mark.filterwarnings("ignore:gemm_dispatch is serving CUDA tensors")
def test_the_prenorm_gemm(device):
    case = make_prenorm(CPU, 13, 24, 648, 2)
    there = case.but(a=case.a.to(device), b=case.b.to(device))
    case.check([result.cpu() for result in there()])


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("format", FORMATS)
def test_quantised_weights(device, format, rows):
    check_on(device, quantized(make_case("group_gemm", CPU, [rows, 1], 136, 256, FP16), format))


@pytest.mark.parametrize("scales", [None, torch.float32])
def test_integer_products(device, scales):
    check_on(device, int_case(CPU, 19, 70, 133, scales))


@pytest.mark.parametrize("format", [None, *FORMATS])
@pytest.mark.parametrize("tokens", [1, 20])
def test_the_layer(device, tokens, format):
    ids = choose(tokens, 2, 5)
    ids[0, 1] = -1
    case = make_layer(CPU, ids, 5, 256, 128, FP16, bias="row")
    check_on(device, quantized_layer(case, format) if format else case)


@pytest.mark.parametrize("format", ["fp8_block", "int8"])
def test_quantising_activations(device, format):
    x = torch.randn(5, 200, generator=torch.Generator().manual_seed(0)).half()
    here, there = (quantize_activations(x.to(place), format).cpu() for place in (CPU, device))
    assert torch.equal(here.dequantize(torch.float32), there.dequantize(torch.float32))


@pytest.mark.parametrize("rule", ["mixtral", "deepseek_v3"])
def test_routing(device, rule):
    torch.manual_seed(0)
    logits, top_k, bias, options = route_case(rule, 9)
    moved = None if bias is None else bias.to(device)
    result = route(logits.to(device), top_k, correction_bias=moved, **options)
    assert_routes([part.cpu() for part in result], logits, top_k, bias, options)


def test_forcing_a_kernel_to_route_is_refused(cuda):
    with pytest.raises(ValueError, match="cannot take route: a CoreX build has only the GEMM"):
        route(torch.ones(2, 4, device=cuda), 1, backend="hgemm")
