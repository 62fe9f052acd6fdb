"""Format 1, which every later version must open and use, and files that are damaged.

data/table_format_1.json may gain entries, for new kinds of key, but its old ones never change.
"""

import contextlib
import dataclasses
import io
import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from harness.examples import seeded
from hypothesis import given
from hypothesis import strategies as st

import gemm_dispatch
from gemm_dispatch.dispatch import table
from gemm_dispatch.dispatch.misses import misses_path
from gemm_dispatch.dispatch.plans import forget_plans
from gemm_dispatch.dispatch.table_file import Entry, TableError, Timing, read_table, table_text
from gemm_dispatch.dispatch.table_key import Key, LayerKey, key_of, schemes
from gemm_dispatch.ops.explain import PROBLEM_OF
from gemm_dispatch.problem import Counts, Device
from gemm_dispatch.tune.report import print_tables

CPU = Device.of(torch.device("cpu"))
FORMAT_1 = Path(__file__).parent / "data" / "table_format_1.json"
USUAL = "group_gemm bfloat16 E=4 N=64 K=64"


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


def call(op, *args, **kwargs):
    return op, args, kwargs


def grouped(w, rows=8):
    return call("group_gemm", ones(rows, w.shape[-1]), w, [rows, 0, 0, 0])


def quantized(format, rows=8, **options):
    return grouped(gemm_dispatch.quantize(ones(4, 64, 128), format, **options), rows)


def layer(w13, w2, x=None, **kwargs):
    routing = torch.ones(4, 2), torch.zeros(4, 2, dtype=torch.int32)
    return call("fused_moe", ones(4, 128) if x is None else x, w13, w2, *routing, **kwargs)


FP16, FP32, INT8 = ({"dtype": dtype} for dtype in (torch.float16, torch.float32, torch.int8))
W13, W2 = ones(4, 64, 128), ones(4, 128, 32)
LAYER = "fused_moe bfloat16 E=4 top=2 H=128 I=32"
PRENORM = "tf32_hc_prenorm_gemm"
SCHEMES_1 = {
    *("bf12", "fp8_block", "fp8", "int8", "mxfp4", "mxfp4_fp8", "nvfp4"),
    *(name + group for name in ("int4", "int4_zp", "int4_fp8") for group in ("", "-g64", "-g32")),
}
GROUPED = "group_gemm bfloat16 E=4 N=64 K=128"
CALLS = {
    USUAL: grouped(ones(4, 64, 64)),
    "group_gemm bfloat16 E=4 N=63 K=64 align=2 aligned=x,w": grouped(ones(4, 63, 64)),
    "group_gemm bfloat16 E=4 N=62 K=64 w=col align=4 aligned=x": grouped(ones(4, 64, 62).mT),
    f"{GROUPED} x:fp8_block w:fp8_block": quantized("fp8_block", 64),
    f"{GROUPED} x:int8 w:int8": quantized("int8"),
    f"{GROUPED} w:int4": quantized("int4"),
    f"{GROUPED} w:int4-g64": quantized("int4", group_size=64),
    f"{GROUPED} w:int4-g32": quantized("int4", group_size=32),
    f"{GROUPED} w:bf12": quantized("bf12"),
    f"{GROUPED} w:mxfp4": quantized("mxfp4"),
    f"{GROUPED} x:fp8 w:fp8": quantized("fp8"),
    f"{GROUPED} w:nvfp4": quantized("nvfp4"),
    f"{GROUPED} x:fp8 w:mxfp4_fp8": quantized("mxfp4_fp8"),
    **{
        f"{GROUPED} {x}w:{name}{group}": quantized(name, group_size=size)
        for x, name in (("", "int4_zp"), ("x:fp8 ", "int4_fp8"))
        for group, size in (("", 128), ("-g64", 64), ("-g32", 32))
    },
    "batched_gemm float16 E=1 N=63 K=64 w=col align=2 bias": call(
        "gemm", ones(96, 65, **FP16)[:, 1:], ones(64, 63, **FP16), bias=ones(63, **FP16)
    ),
    "batched_gemm float32 E=3 N=16 K=32 x=col w=col out=strided align=8 aligned=x,w": call(
        "batched_gemm",
        ones(3, 32, 8, **FP32).mT,
        ones(3, 32, 16, **FP32),
        out=ones(3, 8, 32, **FP32)[..., ::2],
    ),
    "batched_gemm int32 E=1 N=16 K=32 x:int8 w:int8": call(
        "int_matmul", ones(8, 32, **INT8), ones(16, 32, **INT8).T
    ),
    f"{PRENORM} float32 E=2 N=24 K=256": call(
        PRENORM, ones(8, 256), ones(24, 256, **FP32), ones(2, 8, 24, **FP32), ones(2, 8, **FP32), 2
    ),
    LAYER: layer(W13, W2),
    f"{LAYER} gating=none map=8": layer(
        W13[:, :32], W2, activation="relu2", expert_map=torch.arange(8) - 4
    ),
    f"{LAYER} gating=interleaved w13=col w2=col w13_bias w2_bias": layer(
        ones(4, 128, 64).mT,
        ones(4, 32, 128).mT,
        activation="swiglu_oai",
        w13_bias=ones(4, 64),
        w2_bias=ones(4, 128),
    ),
    f"{LAYER} w13:mxfp4 w2:int8": layer(
        gemm_dispatch.quantize(W13, "mxfp4"), gemm_dispatch.quantize(W2, "int8")
    ),
    f"{LAYER} w13:int4_fp8 w2:nvfp4": layer(
        gemm_dispatch.quantize(W13, "int4_fp8"), gemm_dispatch.quantize(W2, "nvfp4")
    ),
    f"{LAYER} x=col out=col align=8": layer(W13, W2, ones(128, 4).T, out=ones(128, 4).T),
}


def problem_of(key):
    op, args, kwargs = CALLS[key]
    return PROBLEM_OF[op](*args, **kwargs)


def host_counts_on_a_card():
    card = Device(torch.device("cuda", 0), "Example")
    return dataclasses.replace(problem_of(USUAL), device=card, counts=Counts(on_host=True))


def test_format_1_is_read_and_written_unchanged():
    entries = read_table(FORMAT_1)
    assert table_text(dict(reversed(entries.items())), "Example") == FORMAT_1.read_text()
    eight, sixteen = map(Entry.from_json, entries[USUAL].values())
    assert eight.timings[0] == Timing("torch/swapped", 1, 10.0)
    assert (eight.heuristic_over_best, sixteen.heuristic_over_best) == (1.25, None)


def test_format_1_has_every_kind_of_key():
    keys = [key_of(problem) for problem in (*map(problem_of, CALLS), host_counts_on_a_card())]
    made_by_no_call = f"{GROUPED} w:fp8_block"
    assert {*map(str, keys), made_by_no_call} == set(read_table(FORMAT_1))
    assert {scheme for key in keys for scheme in key.schemes.values()} == {"", *SCHEMES_1}
    assert set(schemes()) >= SCHEMES_1
    for kind in (Key, LayerKey):
        for field in dataclasses.fields(kind):
            values = {getattr(key, field.name) for key in keys if isinstance(key, kind)}
            assert values - {field.default}, f"no entry sets {kind.__name__}.{field.name}"


@pytest.mark.parametrize("key", CALLS)
def test_a_call_finds_its_entry_of_format_1(key, monkeypatch):
    monkeypatch.setenv("GEMM_DISPATCH_RECORD_MISSES", "1")
    shutil.copy(FORMAT_1, table.table_paths(CPU)["user table"])
    op, args, kwargs = CALLS[key]
    getattr(gemm_dispatch, op)(*args, **kwargs)
    assert not misses_path(CPU).exists()

    assert gemm_dispatch.explain(op, *args, **kwargs).source == "user table"
    assert table.entries_for(problem_of(key))[0].key == key


def test_host_counts_find_their_entry_of_format_1():
    problem = host_counts_on_a_card()
    shutil.copy(FORMAT_1, table.table_paths(problem.device)["user table"])
    assert table.entries_for(problem)[0].key == f"{USUAL} counts=host"


def complaint_about(content):
    """Runs ops and `--show` on a table. Returns the one message that they give, if any."""
    path = table.table_paths(CPU)["user table"]
    path.write_bytes(content)
    table.forget_tables()
    forget_plans()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _, args, _ in (grouped(ones(4, 64, 64), rows) for rows in (8, 9)):
            assert gemm_dispatch.group_gemm(*args).eq(64).all()
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")):
        errors = print_tables(CPU)
    if not caught and not errors:
        entries = read_table(path)
        assert json.loads(table_text(entries, "Example"))["entries"].keys() == entries.keys()
        return None
    ((warning,), (error,)) = caught, errors
    message = str(error)
    assert message in str(warning.message) and str(path) in message
    assert message.isprintable() and len(message) < len(str(path)) + 250
    return message


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "corrupt"),
        (b"\xff\x00\xfe", "corrupt"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"format": 1, "entries": ' + b'{"a": ' * 100_000, "nested too deeply"),
        (b'{"format": "1", "entries": {}}', "no format version"),
        (b'{"format": 1, "entries": {"a": {"8": {"kernels": []}}}}', "malformed"),
        (FORMAT_1.read_bytes().replace(b"group_gemm", rb"\ud800"), "malformed"),
        (FORMAT_1.read_bytes().replace(b"swapped", rb"\ud800"), "malformed"),
        (b'{"format": 2}', "newer"),
    ],
    ids=["empty", "binary", "deep", "deep entries", "version", "entry", "key", "kernel", "newer"],
)
def test_a_bad_table_is_reported_once_and_breaks_no_op(content, message):
    assert message in complaint_about(content)


def test_an_unknown_field_must_be_shallow_enough_to_write_back():
    def with_field(depth):
        field = b'"new":' + b"[" * depth + b"]" * depth
        return FORMAT_1.read_bytes().replace(b'"heuristic"', field + b',"heuristic"')

    assert complaint_about(with_field(32)) is None
    assert "malformed" in complaint_about(with_field(33))


def test_a_huge_table_is_refused_without_being_read():
    path = table.table_paths(CPU)["user table"]
    with path.open("wb") as file:
        file.truncate(2**37)  # sparse
    with pytest.raises(TableError, match="over 64 MB"):
        read_table(path)
    path.unlink()


@seeded
@given(st.integers(0, len(FORMAT_1.read_bytes().rstrip()) - 1))
def test_any_truncation_is_refused(length):
    assert "corrupt" in complaint_about(FORMAT_1.read_bytes()[:length])


@seeded
@given(st.integers(0, len(FORMAT_1.read_bytes())), st.integers(0, 8), st.binary(max_size=4))
def test_any_stray_bytes_are_refused_or_harmless(start, length, stray):
    content = FORMAT_1.read_bytes()
    complaint_about(content[:start] + stray + content[start + length :])


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


@seeded
@given(json_values, st.sampled_from([0, 0, 0, 50, 20_000]), st.data())
def test_any_wrong_value_at_any_depth_is_refused_or_harmless(value, depth, data):
    document = node = json.loads(FORMAT_1.read_text())
    document["entries"] = {USUAL: document["entries"][USUAL]}
    at = "entries" if data.draw(st.integers(0, 9)) < 9 else "format"
    while isinstance(node[at], dict | list) and data.draw(st.integers(0, 4)) < 4:
        node = node[at]
        at = data.draw(st.sampled_from(list(node if isinstance(node, dict) else range(len(node)))))
    node[at] = "here"
    nested = "[" * depth + json.dumps(value) + "]" * depth
    complaint = complaint_about(json.dumps(document).replace('"here"', nested).encode())
    assert complaint or not depth
