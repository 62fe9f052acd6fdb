"""The ops under `torch.compile`, other tracers, meta tensors and autograd."""

import pytest
import torch
from harness import OPS, every_kernel, make_case
from harness.compiling import (
    compiled,
    fresh_compiler,  # noqa: F401
)
from harness.reference import assert_equal
from harness.versions import require_full_graphs, require_torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from gemm_dispatch import gemm, group_gemm, linear, masked_group_gemm

CPU = torch.device("cpu")
OPS_WITH_OUT = OPS[:-1]
# Sizes differ within a call, or torch would assume that they are always equal.
SHAPES = [([3, 0, 8], 24, 40), ([150, 2, 2, 31], 72, 16), ([2, 5], 19, 33)]


def standalone(case):
    """Views of guarded memory would have dynamo guard on that memory's size too."""
    return case.but(x=case.x.clone(), w=case.w.clone(), bias=case.bias.clone())


def small_case(op, device=CPU):
    return standalone(make_case(op, device, *SHAPES[0], torch.float32, bias="row"))


@pytest.mark.parametrize("op", OPS)
def test_one_compilation_serves_every_size(device, op):
    cases = [standalone(make_case(op, device, *shape, bias="row")) for shape in SHAPES]
    function, counter = compiled(cases[0].function)
    for kernel in every_kernel(cases[0].problem()):
        with kernel:
            for case in cases:
                case.check(function(*case.args, **case.kwargs))
    assert counter.frame_count == 1


@pytest.mark.parametrize("op", OPS_WITH_OUT)
def test_compiled_calls_write_out(op):
    cases = [standalone(make_case(op, CPU, *shape, bias="row")) for shape in SHAPES]
    function, counter = compiled(cases[0].function)
    for case in cases:
        out = case.new_out().tensor.clone()
        assert function(*case.args, **case.kwargs, out=out) is out
        case.check(out)
    assert counter.frame_count == 1


def test_compiled_calls_take_lists_offsets_and_output_dim():
    def layer(x, w, counts, ends):
        return group_gemm(x, w, counts, w.shape[1]), group_gemm(x, w, offsets=ends, backend="torch")

    function, counter = compiled(layer)
    for sizes, n in [([3, 4, 9], 24), ([20, 2, 5], 56), ([0, 1, 30], 17)]:
        case = standalone(make_case("group_gemm", CPU, sizes, n, 40, bias="row")).but(bias=None)
        for result in function(case.x, case.w, sizes, torch.tensor(sizes).cumsum(0)):
            case.check(result)
    assert counter.frame_count == 1


def test_compiled_calls_refuse_counts_that_are_floats():
    compiled = torch.compile(group_gemm, backend="eager")
    with pytest.raises(TypeError, match="expert_counts must hold ints"):
        compiled(torch.ones(4, 8), torch.ones(2, 8, 8), [1.9, 2.1])


def test_compiled_linear_takes_leading_dimensions():
    function, counter = compiled(linear)
    weight = torch.randn(24, 40)
    for shape in [(2, 3, 40), (7, 5, 40)]:
        x = torch.randn(shape)
        assert_equal(function(x, weight), linear(x, weight))
    assert counter.frame_count == 1


def test_inductor_runs_a_chain_of_calls():
    def layer(x, w, bias, counts, out):
        hidden = group_gemm(x, w, counts, bias=bias)
        return group_gemm(hidden, w.mT, counts, out=out)

    function, counter = compiled(layer, "inductor")
    for shape in SHAPES:
        case = standalone(make_case("group_gemm", CPU, *shape, bias="row"))
        inputs = case.x, case.w, case.bias, case.routing["expert_counts"]
        result = function(*inputs, torch.empty_like(case.x))
        assert_equal(result, layer(*inputs, torch.empty_like(case.x)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("writes_out", [False, True], ids=["returned", "out"])
@pytest.mark.parametrize("form", [torch.tensor, list])
@pytest.mark.parametrize("op", [group_gemm, masked_group_gemm])
def test_compiled_cuda_graphs_read_host_counts_on_every_step(cuda, op, form, writes_out):
    def step(x, w, counts):
        options = {"out": x.new_empty(*x.shape[:-1], 8)} if writes_out else {}
        return op(x + 1, w, counts, **options) * 2

    require_full_graphs()
    function = torch.compile(step, mode="reduce-overhead", fullgraph=True)
    x = torch.zeros((6, 8) if op is group_gemm else (2, 6, 8), dtype=torch.bfloat16, device=cuda)
    w = torch.stack([x.new_ones(8, 8), x.new_ones(8, 8) * 2])
    for first in (2, 3, 4, 2, 5, 0, 6):
        result = function(x, w, form([first, 6 - first]))[..., 0]
        if op is masked_group_gemm:
            result = torch.cat([result[0, :first], result[1, : 6 - first]])
        assert result.tolist() == [16] * first + [32] * (6 - first)


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_make_fx_records_the_op_and_not_its_routing(mode):
    case = standalone(make_case("group_gemm", CPU, [3, 4, 9], 24, 40, bias="row")).but(bias=None)
    trace = make_fx(lambda *args: group_gemm(*args), tracing_mode=mode)
    graph = trace(case.x, case.w, torch.tensor([16, 0, 0]))
    case.check(graph(case.x, case.w, torch.tensor(case.sizes)))


def test_vmap_maps_the_op():
    a, b = torch.randn(3, 5, 8), torch.randn(8, 4)
    assert_equal(torch.vmap(lambda a: gemm(a, b))(a), torch.stack([gemm(one, b) for one in a]))


def on_meta(case):
    routing = {argument: counts.to("meta") for argument, counts in case.routing.items()}
    tensors = {name: getattr(case, name).to("meta") for name in ("x", "w", "bias")}
    return case.but(routing=routing, **tensors)


@pytest.mark.parametrize("op", OPS)
def test_meta_tensors_give_a_meta_result(op):
    case = on_meta(small_case(op))
    for result in (case(), case()):
        assert (result.is_meta, result.shape, result.dtype) == (True, case.out_shape, case.x.dtype)
    with pytest.raises(ValueError, match="bias must have shape"):
        case.but(bias=case.bias[..., 1:])()
    if op in OPS_WITH_OUT:
        assert case(out=result) is result


def test_meta_tensors_go_with_a_list_of_counts():
    case = on_meta(small_case("group_gemm"))
    assert case.but(routing={"expert_counts": case.sizes})().shape == case.out_shape


def test_fake_tensors_need_no_card():
    require_torch("2.8", "fake CUDA tensors without a driver")
    with FakeTensorMode():
        x, w = torch.empty(9, 8, device="cuda"), torch.empty(2, 4, 8, device="cuda")
        result = group_gemm(x, w, torch.empty(2, dtype=torch.int32, device="cuda"))
    assert (result.shape, result.device) == ((9, 4), x.device)


@pytest.mark.parametrize("trained", ["x", "w", "bias"])
@pytest.mark.parametrize("op", OPS)
def test_forward_works_and_backward_raises(device, op, trained):
    case = small_case(op, device)
    case = case.but(**{trained: torch.nn.Parameter(getattr(case, trained))})
    result = case()
    case.check(result)
    with pytest.raises(RuntimeError, match="inference only"):
        result.sum().backward()


@pytest.mark.parametrize("op", OPS_WITH_OUT)
def test_backward_raises_through_out(op):
    case = small_case(op)
    case.w.requires_grad_()
    out = torch.empty(case.out_shape)
    assert case(out=out) is out
    case.check(out)
    with pytest.raises(RuntimeError, match="inference only"):
        out.sum().backward()


def test_backward_raises_through_a_compiled_call():
    case = small_case("group_gemm")
    case.w.requires_grad_()
    result = compiled(group_gemm)[0](*case.args, **case.kwargs)
    case.check(result)
    with pytest.raises(RuntimeError, match="inference only"):
        result.sum().backward()


def test_forward_mode_differentiation_raises():
    a, b = torch.randn(5, 8), torch.randn(8, 4)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="inference only"):
        gemm(forward_ad.make_dual(a, torch.ones_like(a)), b)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("op", OPS_WITH_OUT)
def test_parameters_record_nothing_when_gradients_are_off(op, mode):
    case = small_case(op)
    case.w = torch.nn.Parameter(case.w)
    with mode():
        results = case(), case(out=torch.empty(case.out_shape))
    for result in results:
        assert not result.requires_grad
        case.check(result)


def test_autograd_notices_that_out_overwrote_a_saved_tensor(device):
    case = small_case("gemm", device)
    out = torch.ones(case.out_shape, device=device)
    loss = (out * torch.ones_like(out, requires_grad=True)).sum()
    case(out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
