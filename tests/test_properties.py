"""Random calls. The examples are the same on every run."""

import itertools

import torch
from harness import OPS, check_every_kernel, make_case
from harness.memory import LAYOUTS
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from gemm_dispatch.ops.checks import require_no_overlap

quick = settings(
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # shrinking would rerun every kernel hundreds of times
    suppress_health_check=list(HealthCheck),
)
sizes = st.one_of(st.integers(1, 200), st.integers(1, 40).map(lambda n: 8 * n))
layouts = st.sampled_from(list(LAYOUTS))


@settings(quick, max_examples=60)
@given(data=st.data())
def test_random_calls(device, data):
    draw = data.draw
    op = draw(st.sampled_from(["group_gemm", *OPS]))
    counts = draw(st.lists(st.integers(0, 9) | st.integers(0, 150), min_size=1, max_size=6))
    aligned = draw(st.booleans())  # as the fastest kernels need
    layout = st.just("row_slice") if aligned else layouts
    case = make_case(
        op,
        device,
        counts,
        n=draw(sizes),
        k=draw(sizes),
        dtype=draw(st.sampled_from([torch.bfloat16, torch.float16])),
        x=draw(layout),
        w=draw(layout | st.just("col_slice")),
        bias=draw(st.none() | layouts),
        tail=draw(st.integers(0, 20)),
    )
    if op == "group_gemm" and draw(st.booleans()):
        case.routing = {"offsets": case.routing["expert_counts"].cumsum(0)}
    check_every_kernel(case, out=draw(layout))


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
