"""Tuning quantised problems: their keys, their operands, the check and the command."""

import json
import re
from dataclasses import replace

import pytest
import torch
from harness.examples import seeded
from hypothesis import given, settings
from hypothesis import strategies as st

import gemm_dispatch
from gemm_dispatch.dispatch.misses import misses_path
from gemm_dispatch.dispatch.resolver import resolve
from gemm_dispatch.dispatch.table import entries_for, table_paths
from gemm_dispatch.dispatch.table_file import read_table
from gemm_dispatch.dispatch.table_key import Key, LayerKey, key_of, schemes
from gemm_dispatch.formats import FORMATS
from gemm_dispatch.ops.grouped import group_gemm_problem
from gemm_dispatch.problem import Device
from gemm_dispatch.tune import timer
from gemm_dispatch.tune.cli import main
from gemm_dispatch.tune.jobs.misses import missed_jobs, read_misses
from gemm_dispatch.tune.jobs.models import model_jobs
from gemm_dispatch.tune.jobs.presets import Model
from gemm_dispatch.tune.workloads import base, workload_for
from gemm_dispatch.tune.workloads.gemm import GemmWorkload
from gemm_dispatch.tune.workloads.layer import LayerWorkload
from gemm_dispatch.tune.workloads.reference import Reference

CPU = torch.device("cpu")
CONFIG = {"hidden_size": 64, "intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
PAIRS = [
    ("fp8_block", "fp8_block"),
    ("int8", "int8"),
    ("", "int4"),
    ("", "int4-g32"),
    ("", "mxfp4"),
]


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    monkeypatch.setattr(base, "MAX_CALLS", 2)
    monkeypatch.setattr(timer, "MIN_LAP_US", 1)


def gemm_key(pair, *sizes, op="group_gemm", dtype="bfloat16", **rest):
    return Key(op, dtype, *sizes, x_scheme=pair[0], w_scheme=pair[1], **rest)


def layer_key(w13, w2, *sizes, dtype="bfloat16", **rest):
    return LayerKey(dtype, *sizes, w13_scheme=w13, w2_scheme=w2, **rest)


def fault(call, given=None):
    """What the check of `call` says of the chosen kernel's result for the `given` call."""
    problem = call.problem()
    kernel = resolve(problem).candidate.prepare(problem)
    return Reference(call).check(lambda: kernel(*(given or call)))


def with_one_scale_doubled(tensor, index):
    tensor = tensor.clone()
    tensor.scales[index] += 1 if tensor.format == "mxfp4" else tensor.scales[index].clone()
    return tensor


def test_spellings():
    grouped = [f"{name}{group}" for name in ("int4", "int4_zp") for group in ("", "-g64", "-g32")]
    w4a8 = "int4_fp8", "int4_fp8-g64", "int4_fp8-g32", "mxfp4_fp8"
    assert list(schemes()) == [
        "fp8_block",
        "fp8",
        "int8",
        "bf12",
        *grouped,
        "mxfp4",
        "nvfp4",
        *w4a8,
    ]
    assert str(gemm_key(PAIRS[0], 8, 64, 32, bias=True)) == (
        "group_gemm bfloat16 E=8 N=64 K=32 x:fp8_block w:fp8_block bias"
    )
    assert str(layer_key("", "int4-g32", 8, 2, 64, 32)) == (
        "fused_moe bfloat16 E=8 top=2 H=64 I=32 w2:int4-g32"
    )


@settings(seeded, max_examples=40)
@given(
    st.sampled_from(PAIRS),
    st.sampled_from(["bfloat16", "float16", "float32"]),
    st.tuples(st.integers(1, 3), st.integers(2, 200), st.integers(2, 300)),
    st.sampled_from(["row", "col", "strided"]),
    st.sampled_from([1, 4, 16]),
    st.booleans(),
    st.integers(2, 16),
)
def test_a_gemms_workload_has_its_key_and_passes(pair, dtype, sizes, layout, alignment, bias, rows):
    layout = layout if schemes()[pair[1]][0].bits == 8 else "row"
    key = gemm_key(pair, *sizes, dtype=dtype, w_layout=layout, alignment=alignment, bias=bias)
    if key.groups == 1:  # `linear`, whose result is contiguous
        key = replace(key, op="batched_gemm", n=8 * key.n)
    call = GemmWorkload(key, CPU).calls(rows)[0]
    assert key_of(call.problem()) == key
    assert fault(call) is None


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_a_gemms_check_finds_a_wrong_scale_or_expert(device, pair):
    call = GemmWorkload(gemm_key(pair, 3, 256, 1024), device).calls(16)[0]
    assert fault(call) is None
    assert 0.6 < call.out.float().std() < 1.6
    assert fault(call, replace(call, w=with_one_scale_doubled(call.w, (1, -1, -1))))
    for part in ("values", "scales"):
        w = call.w.clone()
        getattr(w, part)[1] = getattr(w, part)[0]
        assert fault(call, replace(call, w=w))


def test_int_matmul_is_checked_exactly(device):
    key = gemm_key(PAIRS[1], 1, 64, 4096, op="batched_gemm", dtype="int32", w_layout="col")
    call = GemmWorkload(key, device).calls(20)[0]
    assert key_of(call.problem()) == key
    assert fault(call) is None
    right = int(call.out[0, 3, 5])
    call.out[0, 3, 5] += 1
    assert f"is {right + 1}, expected {right} to {right}" in Reference(call).mismatch(call.out)
    assert "out[0, 0, 0]" in Reference(call).check(lambda: None)


@pytest.mark.parametrize("tokens", [4, 40])
@pytest.mark.parametrize("scheme", ["fp8_block", "int8", "int4", "mxfp4"])
def test_a_layers_check_finds_a_wrong_scale(device, scheme, tokens):
    key = layer_key(scheme, scheme, 2, 2, 256, 384)
    call = LayerWorkload(key, device).calls(2 * tokens)[0]
    assert key_of(call.problem()) == key
    assert fault(call) is None
    # One of a few blocks of an expert, for all its rows.
    for name in ("w13", "w2"):
        wrong = with_one_scale_doubled(getattr(call, name), (1, slice(None), -1))
        assert fault(call, replace(call, **{name: wrong}))


@settings(seeded, max_examples=40)
@given(
    st.tuples(*[st.sampled_from(["", *schemes()])] * 2),
    st.sampled_from(["bfloat16", "float16", "float32"]),
    st.tuples(st.integers(2, 4), st.integers(1, 2), st.integers(2, 200), st.integers(2, 200)),
    st.sampled_from(["halves", "interleaved", "none"]),
    st.booleans(),
    st.integers(1, 30),
)
def test_right_layers_pass(pair, dtype, sizes, gating, bias, tokens):
    key = layer_key(*pair, *sizes, dtype=dtype, gating=gating, w13_bias=bias, w2_bias=bias)
    call = LayerWorkload(key, CPU).calls(tokens * key.top_k)[0]
    assert key_of(call.problem()) == key
    assert fault(call) is None


def test_weights_are_cold_by_their_packed_size(monkeypatch):
    monkeypatch.setattr(base, "MAX_CALLS", 64)
    monkeypatch.setattr("gemm_dispatch.tune.timer._ASSUMED_CACHE_BYTES", 1 << 13)
    keys = [
        gemm_key(pair, 1, 64, 64, op="batched_gemm") for pair in (("", ""), PAIRS[1], *PAIRS[2::2])
    ]
    assert [len(GemmWorkload(key, CPU).calls(2)) for key in keys] == [4, 8, 16, 16]


@pytest.mark.parametrize("scheme", ["fp8_block", "int8", "int4-g64", "mxfp4"])
@pytest.mark.parametrize("sizes", [(64, 32), (72, 34)])
def test_a_models_jobs_have_the_keys_of_its_calls(scheme, sizes):
    (hidden, inner), tokens = sizes, [2, 9]
    w13, w2 = (
        gemm_dispatch.quantize(
            torch.ones(4, *shape, dtype=torch.bfloat16),
            schemes()[scheme][0].name,
            group_size=schemes()[scheme][1] or None,
        )
        for shape in ((2 * inner, hidden), (hidden, inner))
    )
    for job in model_jobs(Model("", 4, 2, hidden, inner, scheme=scheme), tokens, "bfloat16"):
        call = workload_for(job.key, CPU).calls(job.rows)[0]
        if isinstance(job.key, Key):
            w = w13 if job.key.k == hidden else w2
            x, out = (torch.ones(job.rows, size).bfloat16() for size in reversed(w.shape[1:]))
            call = replace(call, x=x, w=w, out=out)
        else:
            call = replace(call, x=call.x.clone(), w13=w13, w2=w2, out=call.out.clone())
        assert key_of(call.problem()) == job.key


@pytest.mark.parametrize(
    ("scheme", "size", "tp", "widths"),
    [
        ("", 14336, 3, [4784, 4776]),
        ("", 16, 2**24, [8]),
        ("int8", 768, 4, [192]),
        ("int4", 768, 4, [256, 128]),
        ("fp8_block", 768, 8, [128]),
        ("fp8_block", 320, 3, [192]),  # gate and up share a block, so each shard is padded
    ],
)
def test_tp_tunes_the_shards_that_ranks_get(scheme, size, tp, widths):
    jobs = model_jobs(Model("", 4, 2, 64, size, scheme=scheme), [1], "bfloat16", tp=tp)
    assert [job.key.intermediate for job in jobs[2::3]] == widths
    assert [job.key.k for job in jobs[1::3]] == widths


@pytest.mark.parametrize(("scheme", "zero"), [("int4", 8), ("mxfp4", 0)])
@pytest.mark.parametrize("k", [1, 33, 95])
def test_a_short_pack_is_random_and_then_zero(scheme, zero, k):
    call = GemmWorkload(gemm_key(("", scheme), 2, 999, k), CPU).calls(2)[0]
    nibbles = FORMATS[call.w.format].unpack(call.w.values, 96)
    assert (nibbles[..., k:] == zero).all() and len(nibbles[..., k - 1].unique()) > 12


def tuned_keys():
    return set(read_table(table_paths(Device.current())["user table"]))


def test_the_command_tunes_each_format_apart(tmp_path, capsys):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(CONFIG | {"quantization_config": {"quant_method": "mxfp4"}}))
    words = ["--model", str(path), "--tokens", "2"]
    assert main([*words, "--format", "none"]) == 0
    plain, device = tuned_keys(), Device.current().handle
    problem = LayerWorkload(layer_key("mxfp4", "mxfp4", 4, 2, 64, 32), device).calls(4)[0].problem()
    assert not entries_for(problem)

    assert main(words) == 0
    assert entries_for(problem)
    assert main([*words, "--format", "fp8_block", "int8"]) == 0
    assert len(plain) == 3 and len(tuned_keys()) == 12
    capsys.readouterr()
    assert main(["--show"]) == 0
    assert "group_gemm bfloat16 E=4 N=64 K=32 x:int8 w:int8" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["--from-misses", "--format", "int8"])


def test_a_runs_misses_are_tuned(monkeypatch):
    monkeypatch.setenv("GEMM_DISPATCH_RECORD_MISSES", "1")
    device = Device.current()
    x = torch.ones(20, 33, dtype=torch.bfloat16, device=device.handle)
    gemm_dispatch.linear(x, gemm_dispatch.quantize(x, "int4", group_size=64))
    gemm_dispatch.linear(x, gemm_dispatch.quantize(x, "fp8_block"))
    gemm_dispatch.int_matmul(x.char(), x.char().T.contiguous())
    assert main(["--from-misses"]) == 0
    assert tuned_keys() == {
        "batched_gemm bfloat16 E=1 N=20 K=33 w:int4-g64 align=2",
        "batched_gemm bfloat16 E=1 N=20 K=33 x:fp8_block w:fp8_block align=1",
        "batched_gemm int32 E=1 N=20 K=33 x:int8 w:int8 w=col align=1",
    }
    assert read_misses(misses_path(device))[1] == []


@pytest.mark.parametrize(
    ("x", "n", "logged"),
    [
        (torch.ones(4, 128).bfloat16(), 64, {}),
        (torch.ones(4, 128).bfloat16(), 64, {"x_scheme": ""}),
        (torch.ones(4, 136).bfloat16(), 64, {"alignment": 8, "aligned": "x"}),
        (torch.ones(4, 128).bfloat16(), 63, {"alignment": 2, "aligned": "x,w"}),
        (torch.ones(4, 33).bfloat16(), 64, {"alignment": 1}),
        (torch.ones(4, 257).bfloat16()[:, 1:], 64, {"alignment": 2}),
        (torch.ones(384, 4).bfloat16().T, 64, {"alignment": 8, "x_layout": "col"}),
    ],
)
def test_a_miss_with_plain_x_and_fp8_weights_is_read_as_its_call(tmp_path, x, n, logged):
    line = {"op": "group_gemm", "dtype": "bfloat16", "groups": 2, "n": n, "k": x.shape[1]}
    (tmp_path / "log").write_text(json.dumps(line | {"w_scheme": "fp8_block", "rows": 4} | logged))
    w = gemm_dispatch.quantize(x.new_ones(2, n, x.shape[1]), "fp8_block")
    assert read_misses(tmp_path / "log") == ([(key_of(group_gemm_problem(x, w, [4, 0])), 4)], [])


def test_misses_that_no_op_makes_are_left_out(capsys):
    plain = {"op": "group_gemm", "dtype": "bfloat16", "groups": 2, "n": 8, "k": 8, "rows": 17}
    changes = [
        {},
        {"x_scheme": "fp8_block", "w_scheme": "fp8_block"},
        {"w_scheme": "int8"},
        {"w_scheme": "fp8_block", "k": "8"},
        {"w_scheme": "int3"},
        {"w_scheme": []},
        {"x_scheme": "int8"},
        {"x_scheme": "int4", "w_scheme": "int4"},
        {"w_scheme": "int4", "op": "batched_gemm"},
        {"w_scheme": "int4", "w_layout": "col"},
        {"w_scheme": "int4", "dtype": "float64"},
        {"dtype": "int32"},
        {"alignment": 1},
    ]
    device = Device.of(CPU)
    misses_path(device).write_text("\n".join(json.dumps(plain | change) for change in changes))
    assert [job.key.w_scheme for job in missed_jobs(device)] == ["", "fp8_block"]
    err = capsys.readouterr().err
    assert re.findall(r"line (\d+): damaged", err) == ["4", "6"]
    assert err.count("cannot make operands") == len(changes) - 4
    assert "the format int3 is not registered here" in err
