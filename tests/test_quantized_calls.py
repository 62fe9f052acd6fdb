"""The rules for every op, with quantised operands: errors, tracing, graphs and memory."""

import dataclasses
import re

import pytest
import torch
from harness import (
    FORMATS,
    capture,
    choose,
    every_kernel,
    make_case,
    make_layer,
    poison,
    quantized,
    quantized_layer,
)
from harness.compiling import compiled, fresh_compiler  # noqa: F401
from harness.ordering import SYNCING, SlowCopy, check_back_to_back, returns_while_the_stream_is_busy
from harness.quantized import BYTE_FORMATS, with_parts
from harness.reference import assert_equal
from harness.scratch import MIB, bytes_beyond_the_result
from harness.versions import require_torch
from torch import ones

from gemm_dispatch import (
    batched_gemm,
    fused_moe,
    gemm,
    group_gemm,
    linear,
    quantize,
    quantize_activations,
    route,
)
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.dispatch import explanation, table
from gemm_dispatch.dispatch.plans import forget_plans
from gemm_dispatch.dispatch.table_file import Entry, Timing, table_text
from gemm_dispatch.dispatch.table_key import key_of
from gemm_dispatch.problem import Device

CPU = torch.device("cpu")
FP16, BF16 = torch.float16, torch.bfloat16
OPS = ["group_gemm", "linear", "fused_moe"]
FUNCTIONS = {"group_gemm": group_gemm, "linear": linear, "fused_moe": fused_moe}


def case_of(op, device, format, rows, n=256, k=384, experts=5, dtype=BF16):
    """For a layer, `n` is the intermediate size."""
    if op == "fused_moe":
        ids = choose(rows, 2, experts)
        return quantized_layer(make_layer(device, ids, experts, k, n, dtype, bias="row"), format)
    sizes = choose(rows, 1, experts).flatten().bincount(minlength=experts).tolist()
    return quantized(make_case(op, device, sizes, n, k, dtype, bias="row"), format)


def each_tensor(case, function):
    if case.op == "fused_moe":
        return case.map(function)
    routing = {name: function(counts) for name, counts in case.routing.items()}
    return case.but(
        x=function(case.x), w=function(case.w), bias=function(case.bias), routing=routing
    )


def standalone(case):
    """Views of guarded memory would have dynamo guard on that memory's size too."""
    return each_tensor(case, lambda tensor: tensor.clone())


FP8, INT8, INT4 = (quantize(ones(2, 4, 64), format) for format in FORMATS[:3])
FP8_X, INT8_X = (quantize_activations(ones(6, 64), format) for format in BYTE_FORMATS[:2])
GOOD = {
    group_gemm: {"x": ones(6, 64), "weights": INT8, "expert_counts": [2, 4], "bias": ones(2, 4)},
    linear: {"x": ones(6, 64), "weight": INT8[0], "bias": ones(4)},
    gemm: {"a": ones(6, 4), "b": ones(4, 64), "bias": ones(64)},
    batched_gemm: {"a": ones(2, 6, 4), "b": ones(2, 4, 64), "bias": ones(2, 64)},
    fused_moe: {
        "hidden": ones(6, 64),
        "w13": INT8,
        "w2": quantize(ones(2, 64, 2), "int8"),
        "topk_weights": ones(6, 1),
        "topk_ids": ones(6, 1, dtype=torch.int32),
    },
    route: {"logits": ones(6, 64), "top_k": 2},
    quantize_activations: {"x": ones(6, 64), "format": "int8"},
}
# In a message, `*` stands for any text.
WRONG_TYPES = [
    (group_gemm, {"x": FP8_X}, "weights must take x's format fp8_block, got int8"),
    (group_gemm, {"x": INT8_X, "weights": INT4}, "weights must take x's format int8, got int4"),
    (group_gemm, {"x": INT8_X, "weights": ones(2, 4, 64)}, "format int8, got a plain * tensor"),
    (group_gemm, {"x": FP8[0], "weights": FP8}, "x must * quantize_activations, got fp8_block w"),
    (group_gemm, {"x": INT4[0], "weights": INT4}, "x must * quantize_activations, got int4 w"),
    (group_gemm, {"x": ones(6, 64).double()}, "x must have one of * float32, got torch.float64"),
    (group_gemm, {"x": INT8_X.to(FP16)}, "bias must have x's dtype torch.float16"),
    (group_gemm, {"out": INT8_X}, "out must be a plain tensor, got a QuantizedTensor"),
    (
        group_gemm,
        {"weights": with_parts(INT8, scales=INT8.scales.double())},
        "weights.scales * dtype",
    ),
    (linear, {"weight": FP8_X}, "weight must come from quantize *, got fp8_block activations"),
    (linear, {"x": INT8_X, "weight": ones(4, 64)}, "weight must take x's format int8"),
    (linear, {"x": None}, "x must be a tensor, got NoneType"),
    (linear, {"backend": ["torch"]}, "backend must be a name, got list"),
    (gemm, {"b": INT8[0]}, "b must be a plain tensor, got a QuantizedTensor: * linear"),
    (gemm, {"a": INT8_X}, "a must be a plain tensor"),
    (batched_gemm, {"b": INT8}, "b must be a plain tensor"),
    (fused_moe, {"hidden": INT8_X, "w13": ones(2, 4, 64)}, "w13 must take hidden's format int8"),
    (fused_moe, {"w13": quantize_activations(ones(2, 4, 64), "fp8_block")}, "w13 must come from"),
    (fused_moe, {"w2": ones(2, 64, 2).half()}, "w2 must have hidden's dtype"),
    (route, {"logits": INT8_X}, "logits must be a plain tensor"),
    (quantize_activations, {"x": INT8_X}, "x must be a plain tensor"),
    (quantize_activations, {"x": ones(6, 64).int()}, "x must have one of the dtypes"),
]
WRONG_VALUES = [
    (group_gemm, {"weights": INT8[0]}, "weights must have shape [E, N, K], got [4, 64]"),
    (group_gemm, {"x": ones(6, 63), "weights": INT4}, "weights * = [2, 4, 63], got [2, 4, 64]"),
    (group_gemm, {"weights": INT8.to("meta")}, "weights must be on x's device cpu, got meta"),
    (group_gemm, {"x": INT8_X.to("meta")}, "weights must be on x's device meta, got cpu"),
    (group_gemm, {"x": INT8_X, "expert_counts": [3, 4]}, "at most x's 6 rows, got 7"),
    (group_gemm, {"weights": with_parts(INT8, scales=ones(2, 3, 1))}, "scales * [2, 4, 1], got"),
    (group_gemm, {"x": with_parts(INT8_X, scales=INT8_X.scales.to("meta"))}, "x.scales * got meta"),
    (group_gemm, {"weights": with_parts(INT4, INT4.values[..., :16])}, "values * [2, 4, 32], got"),
    (group_gemm, {"backend": "cutlass"}, "'cutlass' cannot take * int8 activations, int8 weights"),
    (linear, {"weight": INT8}, "weight must have shape [N, K], got [2, 4, 64]"),
    (linear, {"bias": ones(5)}, "bias must have shape [N] = [4], got [5]"),
    (fused_moe, {"w13": INT8[:1]}, "w13 must have shape [E, 2I, H] = [2, 4, 64], got [1, 4, 64]"),
    (fused_moe, {"w13": INT8.to("meta")}, "w13 must be on hidden's device cpu, got meta"),
    (
        quantize_activations,
        {"format": "int4"},
        "format must be fp8_block, fp8_block_ue8m0, fp8 or int8, got 'int4'",
    ),
    (quantize_activations, {"x": ones(())}, "x must have shape [..., K], got []"),
]


@pytest.mark.parametrize("needs_grad", [False, True], ids=["direct", "registered"])
@pytest.mark.parametrize(
    ("error", "op", "wrong", "message"),
    [
        pytest.param(error, *row, id=f"{row[0].__name__}: {row[2]}")
        for error, rows in [(ValueError, WRONG_VALUES), (TypeError, WRONG_TYPES)]
        for row in rows
    ],
)
def test_bad_argument(error, op, wrong, message, needs_grad):
    good = dict(GOOD[op])
    op(**good)  # a cached plan must not let the bad call through
    for name in good.keys() & {"bias", "topk_weights"}:
        good[name] = good[name].clone().requires_grad_(needs_grad)
    with pytest.raises(error, match=".*".join(map(re.escape, message.split("*")))):
        op(**good | wrong)


@pytest.mark.parametrize("needs_grad", [False, True], ids=["direct", "registered"])
@pytest.mark.parametrize("part", ["values", "scales"])
@pytest.mark.parametrize(
    ("op", "name"), [(group_gemm, "x"), (group_gemm, "weights"), (fused_moe, "w2")]
)
def test_out_must_not_overlap_values_or_scales(op, name, part, needs_grad):
    good = GOOD[op] | ({"x": INT8_X} if op is group_gemm else {})
    memory, stored = torch.zeros(1024), getattr(good[name], part)
    shared = memory.view(stored.dtype)[: stored.numel()].view(stored.shape)
    good[name] = with_parts(good[name], **{part: shared})
    trained = "bias" if op is group_gemm else "topk_weights"
    good[trained] = good[trained].clone().requires_grad_(needs_grad)
    result = op(**good)
    with pytest.raises(ValueError, match=f"out must not overlap .* with {name}"):
        op(**good, out=memory[: result.numel()].view(result.shape))


def test_a_plan_is_not_reused_for_another_k_or_result_dtype():
    for k in (64, 40):  # both take two packs
        case = quantized(make_case("linear", CPU, [3], 8, k), "int4")
        case.check(case())
    with pytest.raises(ValueError, match="weight must have shape"):
        case.but(w=quantize(ones(8, 64, dtype=BF16), "int4"))()
    for dtype in (FP16, BF16):
        assert linear(INT8_X.to(dtype), INT8[0]).dtype == dtype


@pytest.mark.parametrize(
    ("op", "format"),
    [("group_gemm", "fp8_block"), ("linear", "fp8_block"), ("fused_moe", ("fp8_block", "mxfp4"))],
    ids=str,
)
def test_one_compilation_serves_prefill_and_decode(device, op, format):
    # Sizes differ within a call, counts of blocks too, or torch would take them to be equal.
    cases = [standalone(case_of(op, device, format, rows, 512, 768, 5)) for rows in (40, 3)]
    function, counter = compiled(FUNCTIONS[op])
    for case in cases:
        assert_equal(function(*case.args, **case.kwargs), case())
    assert counter.frame_count == 1


@pytest.mark.parametrize("format", ["fp8_block", "int4"])
def test_one_compilation_serves_weights_of_every_size_and_writes_out(format):
    function, counter = compiled(group_gemm)
    for sizes in [(40, 272, 512, 5), (9, 400, 768, 7)]:
        case = standalone(case_of("group_gemm", CPU, format, *sizes))
        out = case.new_out().tensor.clone()
        assert function(*case.args, **case.kwargs, out=out) is out
        case.check(out)
    assert counter.frame_count == 1


def test_inductor_runs_calls_that_share_quantised_activations():
    format = "fp8_block"

    def both(x, weights, counts, weight):
        shared = quantize_activations(x, format)
        return group_gemm(quantize_activations(x[0], format), weights, counts), linear(
            shared, weight
        )

    function, counter = compiled(both, "inductor")
    weights = quantize(torch.randn(5, 272, 512), format)
    for rows in (20, 7):
        counts = torch.tensor([2, 0, 1, 1, rows - 5])
        inputs = torch.randn(6, rows, 512).bfloat16(), weights, counts, weights[1].clone()
        for result, expected in zip(function(*inputs), both(*inputs), strict=True):
            assert_equal(result, expected)
    assert counter.frame_count == 1


@pytest.mark.parametrize("format", BYTE_FORMATS)
def test_the_quantising_op_is_registered_soundly(format):
    x = torch.randn(200, 3, 2).permute(2, 1, 0)
    op = torch.ops.gemm_dispatch.quantize_activations
    require_torch("2.4", "opcheck")
    torch.library.opcheck(op, (x, format), test_utils=("test_faketensor",))


def test_the_plain_ops_keep_their_schemas():
    x, w, counts = ones(6, 8), ones(2, 4, 8), torch.tensor([2, 4])
    result = torch.ops.gemm_dispatch.group_gemm(x, w, counts, False, None, None, None)
    assert_equal(result, torch.full((6, 4), 8.0))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("op", OPS)
def test_meta_tensors_give_a_meta_result(op, format):
    case = case_of(op, CPU, format, 20, 32, 64)
    on_meta = each_tensor(case, lambda tensor: tensor.to("meta"))
    results = [on_meta(), on_meta()]
    if op != "fused_moe" and format in BYTE_FORMATS:
        results.append(on_meta.but(x=quantize_activations(on_meta.x, format))())
    for result in results:
        assert (result.is_meta, result.shape, result.dtype) == (True, case().shape, BF16)


@pytest.mark.parametrize("trained", ["x", "scales"])
@pytest.mark.parametrize("format", ["fp8_block", "int4"])
@pytest.mark.parametrize("op", OPS)
def test_forward_works_and_backward_raises(device, op, format, trained):
    case = standalone(case_of(op, device, format, 20, 64, 64))
    x, w = case.args[:2]
    (x if trained == "x" else w.scales).requires_grad_()
    result = case()
    case.check(result)
    with pytest.raises(RuntimeError, match="inference only"):
        result.sum().backward()


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("format", BYTE_FORMATS)
def test_backward_raises_through_quantised_activations(format, traced):
    def project(x, weight):
        return linear(quantize_activations(x, format), weight)

    x, weight = ones(6, 64, requires_grad=True), quantize(ones(4, 64), format)
    result = (compiled(project)[0] if traced else project)(x, weight)
    assert_equal(result.detach().round(), torch.full((6, 4), 64.0))
    with pytest.raises(RuntimeError, match="inference only"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("op", "format", "rows", "words"),
    [
        ("group_gemm", "fp8_block", 1, "fp8_block activations, fp8_block weights"),
        ("linear", "int8", 1, "int8 activations, int8 weights"),
        ("linear", "int4", 20, "unquantised activations, int4 (groups of 128) weights"),
        ("fused_moe", "fp8_block", 1, "fp8_block w2 on fp8_block activations"),
        ("fused_moe", "fp8_block", 5, "fp8_block w13 on fp8_block activations"),
        (
            "fused_moe",
            ("mxfp4", "int8"),
            5,
            "mxfp4 w13 on unquantised activations, int8 w2 on int8",
        ),
    ],
)
def test_explain_names_the_formats_and_the_slower_paths(device, op, format, rows, words):
    case = case_of(op, device, format, rows, 128, 128)
    assert words in case.explain().problem
    for backend, standing in case.explain().backends.items():
        if not standing.startswith("refuses"):
            printed = str(case.explain(backend=backend))
            assert ("slower path, which dequantises" in printed) == (backend in ("hgemm", "torch"))


def test_explain_calls_no_plain_path_slower():
    assert "slower" not in str(make_case("gemm", CPU, [3], 8, 8).explain())


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_explain_says_when_a_table_entry_is_borrowed(monkeypatch, dtype):
    card = Device(torch.device("cuda", 0), "Some Card")
    problem = dataclasses.replace(make_case("gemm", CPU, [8], 8, 8).problem(), device=card)
    entry = Entry((Timing("torch/widened", 1, 1.0),), "torch/widened", 1.0)
    entries = {str(key_of(problem)): {"8": entry.to_json()}}
    table.table_paths(card)["user table"].write_text(table_text(entries, card.name))
    monkeypatch.setattr(explanation, "BACKENDS", {})  # the others would ask the card
    detail = explanation.explain_problem(dataclasses.replace(problem, dtype=dtype), "torch").detail
    assert "user table" in detail and ("tuned in bfloat16" in detail) == (dtype == FP16)


@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("op", OPS)
def test_the_tuned_kernels_take_the_usual_calls(cuda, op, format, rows):
    """Or the other tests would pass on the slower paths alone."""
    if BACKENDS["hopper"].missing(Device.of(cuda)):
        pytest.skip("needs the hopper backend")
    told = case_of(op, cuda, format, rows).explain()
    takers = {name for name, text in told.backends.items() if not text.startswith("refuses")}
    assert takers == {"hopper", "gemv", "mma", "hgemm", "torch"}, told
    assert told.backend in ("hopper", "gemv"), told


@pytest.mark.parametrize("rows", [4, 300])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("op", ["group_gemm", "fused_moe"])
def test_graph_replay_with_new_routing_gives_the_same_bits_every_time(cuda, op, format, rows):
    if op == "fused_moe":
        case = case_of(op, cuda, format, rows)
        routing, replay = case.ids, case.but(ids=choose(rows, 2, 7, skew=2, seed=1).to(cuda))
        first, second = routing.clone(), replay.ids
    else:
        case = quantized(make_case(op, cuda, [1, 1, 1, rows - 3], 264, 2176), format)
        routing, sizes = case.routing["expert_counts"], [0, rows - 1, 0, 0]
        first, second = routing.clone(), routing.new_tensor(sizes)
        replay = case.but(sizes=sizes, routing={"expert_counts": second})
    for kernel in every_kernel(case.problem(), without=SYNCING):
        with kernel:
            routing.copy_(first)
            graph, result = capture(case)
            routing.copy_(second)
            expected = replay()
            replay.check(expected)
            for _ in range(3):
                poison(result)
                graph.replay()
                assert_equal(result, expected)


@pytest.mark.parametrize("format", ["fp8_block", "int8", "mxfp4"])
@pytest.mark.parametrize("op", ["group_gemm", "fused_moe"])
def test_a_call_never_waits_for_the_device(cuda, op, format):
    case = case_of(op, cuda, format, 20)

    def plan_and_run():
        forget_plans()
        case()

    case()  # CUDA itself may wait while it loads a kernel
    assert any(returns_while_the_stream_is_busy(plan_and_run) for _ in range(8))


@pytest.mark.parametrize("format", BYTE_FORMATS)
@pytest.mark.parametrize("op", ["group_gemm", "fused_moe"])
def test_the_previous_kernel_may_write_the_activations(cuda, op, format):
    case = case_of(op, cuda, format, 20, 128, 128, dtype=FP16)
    case.check(case())  # fixes the reference before any input is spoilt
    x = case.args[0]
    write = SlowCopy(x.clone(), x)

    def chain():
        write()
        return case()

    check_back_to_back(case, lambda: poison(x), chain)


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("op", ["group_gemm", "fused_moe"])
def test_no_16_bit_copy_of_an_expert_is_made(cuda, op, format, rows):
    case = case_of(op, cuda, format, rows, 4096, 4096, experts=2)
    for kernel in every_kernel(case.problem()):
        with kernel:
            case()  # torch's first matmul allocates a workspace
            assert bytes_beyond_the_result(case) < 24 * MIB  # such a copy has 32
