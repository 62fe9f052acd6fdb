"""Random calls. The examples are the same on every run."""

import functools
import itertools

import pytest
import torch
from harness import (
    FORMATS,
    OPS,
    check_every_kernel,
    choose,
    every_kernel,
    int_case,
    make_case,
    make_layer,
    make_masked,
    make_prenorm,
    poisoned_allocations,
    quantized,
    quantized_layer,
    routes,
)
from harness.examples import seeded
from harness.layer_reference import RECORDS
from harness.masked_layer import Buffers
from harness.memory import LAYOUTS
from harness.permuted import permuted
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from gemm_dispatch import permute102_baddbmm_permute102 as permute102
from gemm_dispatch import route
from gemm_dispatch.activations import ACTIVATIONS
from gemm_dispatch.ops.checks import require_no_overlap
from gemm_dispatch.ops.dense import permute102_problem

quick = settings(
    seeded,
    phases=[Phase.generate],  # shrinking would rerun every kernel hundreds of times
    suppress_health_check=list(HealthCheck),
)
sizes = st.one_of(st.integers(1, 200), st.integers(1, 40).map(lambda n: 8 * n))
whole_sizes = st.integers(1, 10).map(lambda n: 32 * n)
layouts = st.sampled_from(list(LAYOUTS))
halves = st.sampled_from([torch.bfloat16, torch.float16])
floats = st.sampled_from([torch.bfloat16, torch.float16] * 3 + [torch.float32])
counts = st.lists(st.integers(0, 9) | st.integers(0, 150), min_size=1, max_size=6)
seeds = st.integers(0, 2**31)
formats = st.none() | st.sampled_from(FORMATS)
activations = st.sampled_from([*ACTIVATIONS, *RECORDS])


def draw_layouts(draw):
    """Half of the cases are aligned throughout, as the fastest kernels need."""
    return st.just("row_slice") if draw(st.booleans()) else layouts


def draw_storage(draw, values):
    """The same integers in either width, on the device or the host."""
    values = values.to(draw(st.sampled_from([torch.int32, torch.int64])))
    return values.cpu() if draw(st.integers(0, 3)) == 3 else values


def draw_routing(draw, case):
    """The same groups, as counts or offsets."""
    if case.op == "group_gemm":
        name, values = "expert_counts", case.routing["expert_counts"]
        if draw(st.booleans()):
            name, values = "offsets", values.cumsum(0)
        case.routing = {name: draw_storage(draw, values)}
    return case


def draw_gemm(draw, device, layout):
    case = make_case(
        draw(st.sampled_from(["group_gemm", *OPS])),
        device,
        draw(counts),
        n=draw(sizes),
        k=draw(sizes),
        dtype=draw(floats),
        x=draw(layout),
        w=draw(layout | st.just("col_slice")),
        bias=draw(st.none() | layouts),
        tail=draw(st.integers(0, 20)),
    )
    return draw_routing(draw, case)


def draw_quantized_gemm(draw, device, layout):
    case = make_case(
        draw(st.sampled_from(["group_gemm", "linear"])),
        device,
        draw(counts),
        n=draw(sizes),
        k=draw(whole_sizes | sizes),
        dtype=draw(halves),
        x=draw(layout),
        bias=draw(st.none() | layouts),
        tail=draw(st.integers(0, 20)),
    )
    return quantized(draw_routing(draw, case), draw(st.sampled_from(FORMATS)))


def draw_masked_gemm(draw, device, layout):
    rows, format = draw(counts), draw(formats)
    case = make_masked(
        device,
        rows,
        max(rows) + draw(st.integers(0, 20) | st.integers(0, 150)),
        n=draw(sizes),
        k=draw(whole_sizes | sizes if format else sizes),
        dtype=draw(halves),
        format=format,
        given=draw(st.none() | layout),
        x=draw(layout),
        w=draw(layout | st.just("col_slice")),
        bias=draw(st.none() | layouts),
    )
    expected_rows = draw(st.none() | st.integers(0, 1000))
    return case.but(counts=draw_storage(draw, case.counts), expected_rows=expected_rows)


def draw_prenorm_gemm(draw, device, layout):
    n = draw(st.integers(1, 40) | sizes)
    k = draw(sizes | st.integers(129, 2000))  # it is split in blocks of 128
    splits = draw(st.none() | st.integers(1, 5))
    return make_prenorm(device, draw(sizes), n, k, splits, a=draw(layout), b=draw(layout))


def draw_integer_gemm(draw, device, layout):
    shape = draw(sizes), draw(sizes), draw(whole_sizes | sizes)
    b = draw(layout | st.just("col_slice"))
    return int_case(device, *shape, draw(st.none() | floats), a=draw(layout), b=b)


def draw_layer(draw, device, layout):
    experts, tokens = draw(st.integers(1, 6)), draw(st.integers(1, 4) | st.integers(1, 80))
    top_k, skew = draw(st.integers(1, min(experts, 4))), draw(st.sampled_from([0, 2]))
    # Two of the ids, -1 and `experts`, are no expert's.
    ids = choose(tokens, top_k, experts + 2, skew=skew, seed=draw(seeds)) - 1
    format = draw(formats)
    case = make_layer(
        device,
        ids.to(draw(st.sampled_from([torch.int32, torch.int64]))),
        experts,
        *(draw(whole_sizes if format else sizes) for _ in range(2)),
        draw(halves),
        activation=draw(activations),
        x=draw(layout),
        w=draw(layout | st.just("col_slice")),
        bias=draw(st.none() | layouts),
        routing=draw(layouts),
    ).but(weights_on_input=draw(st.booleans()))
    if draw(st.booleans()):  # at least two of the ids are then another rank's
        mapping = draw(st.permutations([*range(experts), -1, -1]))
        case = case.but(expert_map=torch.tensor(mapping, dtype=case.ids.dtype, device=device))
    return quantized_layer(case, format) if format else case.poison_unused()


def check_masked_layer(draw, device):
    rows, format = draw(counts.filter(any)), draw(formats)
    buffers = Buffers(
        device,
        format,
        draw(halves),
        counts=rows,
        capacity=max(rows) + draw(st.integers(0, 20)),
        hidden=draw(whole_sizes if format else sizes),
        inner=draw(whole_sizes if format else sizes),
        bias=draw(st.none() | layouts),
        activation=draw(activations),
        w=draw(layouts),
    )
    with poisoned_allocations():
        buffers.check(buffers(expected_rows=draw(st.none() | st.integers(0, 1000))))


def check_permuted_gemm(draw, device):
    m, n, k = (draw(sizes) for _ in range(3))
    case, arguments = permuted(device, m, draw(st.integers(1, 6)), n, k, draw(halves))
    problem = permute102_problem(*arguments)
    for kernel in every_kernel(problem, seed=str(problem)):
        with kernel, poisoned_allocations():
            case.check(permute102(*arguments).transpose(0, 1))


def check_route(draw, device):
    groups, size = draw(st.integers(1, 8)), draw(st.integers(2, 40))
    options = {
        "scoring": draw(st.sampled_from(list(routes.SCORES))),
        "renormalize": draw(st.booleans()),
        "groups": groups,
        "top_groups": draw(st.integers(1, groups)),
    }
    top_k = draw(st.integers(1, min(options["top_groups"] * size, 12)))
    generator = torch.Generator().manual_seed(draw(seeds))
    bias, *rows = torch.randn(draw(st.integers(2, 20)), groups * size, generator=generator)
    logits = torch.stack(rows).to(device, draw(floats))
    bias = bias.to(device) / 4 if draw(st.booleans()) else None
    result = route(logits, top_k, correction_bias=bias, **options)
    routes.assert_routes(result, logits, top_k, bias, options)


def check_on_a_random_kernel(draw_case, draw, device):
    layout = draw_layouts(draw)
    case, out = draw_case(draw, device, layout), draw(layout)
    # Seeded by the problem, since hypothesis's own integers favour a few values.
    check_every_kernel(case, out=out, seed=str(case.problem()))


@pytest.mark.parametrize("draw_case", [draw_gemm, draw_masked_gemm, draw_prenorm_gemm])
@settings(quick, max_examples=60)
@given(data=st.data())
def test_random_gemms_on_every_kernel(device, draw_case, data):
    layout = draw_layouts(data.draw)
    check_every_kernel(draw_case(data.draw, device, layout), out=data.draw(layout))


def test_random_calls_on_random_kernels(device, pytestconfig):
    kinds = [draw_gemm, draw_gemm, draw_quantized_gemm, draw_integer_gemm, draw_layer]
    kinds += [draw_masked_gemm, draw_prenorm_gemm]
    checks = [functools.partial(check_on_a_random_kernel, kind) for kind in kinds]
    checks += [check_masked_layer, check_permuted_gemm, check_route]
    cases, turns = pytestconfig.getoption("cases"), itertools.count()

    @settings(quick, max_examples=cases)
    @given(st.sampled_from(checks), st.data())
    def check(check_one, data):
        check_one(data.draw, device)
        next(turns)

    check()
    assert next(turns) == cases


views = st.tuples(
    st.tuples(st.integers(1, 4), st.integers(1, 4)),
    st.tuples(st.sampled_from([0, 1, 2, 6, 8, 16]), st.sampled_from([0, 1, 2, 8])),
    st.integers(0, 20),
)


@settings(quick, max_examples=500)
@given(views, views)
def test_no_overlap_goes_unnoticed(first, second):
    def elements(shape, strides, start):
        indices = itertools.product(*map(range, shape))
        return {start + row * strides[0] + col * strides[1] for row, col in indices}

    memory = torch.empty(128)
    try:
        require_no_overlap(memory.as_strided(*first), x=memory.as_strided(*second))
    except ValueError:
        a, b = elements(*first), elements(*second)
        assert min(a) <= max(b) and min(b) <= max(a)
    else:
        assert not elements(*first) & elements(*second)
