"""Tables as an op sees them: keys, lookup and the log of misses."""

import dataclasses
import json
import tracemalloc
from pathlib import Path

import pytest
import torch
from harness.examples import seeded
from hypothesis import given
from hypothesis import strategies as st

from gemm_dispatch import explain, group_gemm, linear
from gemm_dispatch.dispatch import misses, table
from gemm_dispatch.dispatch.misses import misses_path
from gemm_dispatch.dispatch.table_file import Entry, Timing, table_text
from gemm_dispatch.dispatch.table_key import Key, bucket
from gemm_dispatch.ops.grouped import group_gemm_problem
from gemm_dispatch.problem import Counts, Device
from gemm_dispatch.tune.jobs.misses import read_misses

CPU = Device.of(torch.device("cpu"))
KEY = Key("group_gemm", "bfloat16", 4, 64, 64)
REVISION = 1


def arguments(rows, dtype=torch.bfloat16):
    return torch.ones(rows, 64, dtype=dtype), torch.ones(4, 64, 64, dtype=dtype), [rows, 0, 0, 0]


def choice(rows, **kwargs):
    explanation = explain(group_gemm, *arguments(rows), **kwargs)
    return explanation.kernel, explanation.source


def write(kernels_by_rows, source="user table", device=CPU):
    def entry(kernels):
        timings = [Timing(k, REVISION, 1.0) if isinstance(k, str) else k for k in kernels]
        return Entry(tuple(timings), "torch/direct", 2.0).to_json()

    entries = {str(KEY): {str(rows): entry(kernels) for rows, kernels in kernels_by_rows.items()}}
    table.table_paths(device)[source].write_text(table_text(entries, device.name))


@pytest.fixture
def empty_shipped_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(table, "SHIPPED_FOLDER", tmp_path)


@pytest.fixture
def recording(monkeypatch):
    monkeypatch.setenv("GEMM_DISPATCH_RECORD_MISSES", "1")


def test_buckets():
    expected = [1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512]
    assert sorted({bucket(rows) for rows in range(1, 513)}) == expected


@seeded
@given(st.integers(1, 2**31))
def test_a_bucket_holds_its_rows_closely(rows):
    assert rows <= bucket(rows) < (2 if rows <= 64 else 1.5) * rows
    assert bucket(bucket(rows)) == bucket(rows)


def test_every_field_of_a_key_is_spelled():
    unusual = Key("batched_gemm", "float16", 1, 2, 3, "col", "col", "strided", 4, True, True)
    assert str(unusual) == (
        "batched_gemm float16 E=1 N=2 K=3 x=col w=col out=strided align=4 bias counts=host"
    )
    assert str(KEY) == "group_gemm bfloat16 E=4 N=64 K=64"


def test_cards_have_their_own_files():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H200", "../Xeon(R) @ 2.0GHz"]
    stems = [table.file_stem(Device(torch.device("cuda"), name)) for name in names]
    assert stems == ["nvidia-h100-80gb-hbm3", "nvidia-h200", "xeon-r-2-0ghz"]


def test_user_folder(monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setenv("HOME", "/home/a")
    monkeypatch.setenv("GEMM_DISPATCH_CACHE_DIR", "~/tables")
    assert table.user_folder() == Path("/home/a/tables")
    monkeypatch.delenv("GEMM_DISPATCH_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    assert table.user_folder() == Path("/caches/gemm_dispatch")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert table.user_folder() == Path("/home/a/.cache/gemm_dispatch")


def test_own_bucket_then_user_table_then_shipped(empty_shipped_folder):
    write({8: ["torch/swapped"]})
    write({8: ["torch/direct"], 16: ["torch/widened"]}, "shipped table")
    assert choice(8) == ("torch/swapped", "user table")
    assert choice(9) == ("torch/widened", "shipped table")


def test_the_nearest_neighbour_within_2x():
    write({64: ["torch/swapped"], 128: ["torch/direct"]})
    assert [choice(rows)[0] for rows in (32, 70, 95, 256)] == [
        "torch/swapped",
        "torch/swapped",
        "torch/direct",
        "torch/direct",
    ]
    assert choice(31)[1] == choice(257)[1] == choice(0)[1] == "heuristic"


def test_distant_table_entry():
    untuned = choice(16384)
    write({rows: ["torch/swapped"] for rows in (1, 2, 4, 8)})
    table.forget_tables()
    assert choice(8) == ("torch/swapped", "user table")
    assert choice(16384) == untuned != choice(8)


def test_an_entry_serves_only_its_own_key():
    write({8: ["torch/swapped"]})
    x, w, counts = arguments(8)
    odd = torch.ones(8 * 64 + 1, dtype=x.dtype)[1:].view(8, 64)
    others = [(x, w.mT, counts), (odd, w, counts), arguments(8, torch.float16)]
    assert {explain(group_gemm, *args).source for args in others} == {"heuristic"}
    assert choice(8, bias=w[:, 0])[1] == "heuristic"


def test_a_gpu_lends_bf16_entries_to_fp16_and_host_counts():
    card = Device(torch.device("cuda", 0), "Some Card")
    write({8: ["gemv/a"]}, device=card)
    problem = dataclasses.replace(group_gemm_problem(*arguments(8)), device=card)
    for dtype, lent in ((torch.float16, 1), (torch.float32, 0)):
        for counts in (Counts(on_host=True), Counts(on_host=False)):
            found = table.entries_for(dataclasses.replace(problem, dtype=dtype, counts=counts))
            assert [next(match.timings).kernel for match in found] == ["gemv/a"] * lent


def test_stale_kernels_fall_to_the_next():
    stale = ["gone/a", "torch/gone", Timing("torch/widened", REVISION + 1, 1.0)]
    write({8: [*stale, "torch/swapped"], 512: stale})
    assert choice(8) == ("torch/swapped", "user table")
    assert choice(512)[1] == "heuristic"


def test_misses_are_recorded_only_on_request():
    group_gemm(*arguments(8))
    assert list(table.user_folder().iterdir()) == []


def test_each_missing_bucket_is_recorded_once(recording):
    write({8: ["torch/swapped"]})
    for rows in (0, 8, 9, 10, 1000):
        group_gemm(*arguments(rows))
    linear(torch.ones(3, 8), torch.ones(4, 8))
    dense = Key("batched_gemm", "float32", 1, 4, 8)
    assert read_misses(misses_path(CPU)) == ([(KEY, 9), (KEY, 1000), (dense, 3)], [])
    misses._logged.clear()  # as in a later process
    group_gemm(*arguments(11))
    assert misses_path(CPU).read_text().count("\n") == 3


def test_a_huge_log_has_no_effect_on_an_op(recording):
    with misses_path(CPU).open("wb") as file:
        file.truncate(2**40)  # sparse
    assert group_gemm(*arguments(8)).eq(64).all()
    with misses_path(CPU).open("rb") as file:
        file.seek(2**40)
        assert json.loads(file.read())["rows"] == 8
    misses_path(CPU).unlink()


def test_a_long_log_is_read_in_little_memory():
    line = json.dumps(dataclasses.asdict(KEY) | {"rows": 8}) + "\n"
    misses_path(CPU).write_text("x" * 2**24 + "\n" + line * 5000 + "?\n" * 500)
    tracemalloc.start()
    found, damaged = read_misses(misses_path(CPU))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found, damaged) == ([(KEY, 8)], [1, *range(5002, 5101)])
    assert peak < 2**20


def test_damaged_misses_spoil_no_others(recording):
    negative = json.dumps(dataclasses.asdict(KEY) | {"rows": -1})
    misses_path(CPU).write_text(f'[1]\n\n{negative}\n{{"op": "cut sho')
    group_gemm(*arguments(8))
    assert read_misses(misses_path(CPU)) == ([(KEY, 8)], [1, 3, 4])


def test_an_unwritable_folder_is_reported_once(recording, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GEMM_DISPATCH_CACHE_DIR", str(tmp_path / "file" / "tables"))
    with pytest.warns(RuntimeWarning, match="cannot record misses") as caught:
        assert all(group_gemm(*arguments(rows)).eq(64).all() for rows in (8, 99))
    assert len(caught) == 1
