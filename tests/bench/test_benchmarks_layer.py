"""The `layer` suite."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks import peers, records
from benchmarks.__main__ import main
from benchmarks.cases import SUITES, Subset
from benchmarks.floor import PEAKS, Peak, floor_us
from benchmarks.lineup import MIN_ROUTINGS, calls_of
from benchmarks.records import OURS, Record
from benchmarks.summary import rows_of
from gemm_dispatch.tune.workloads import base
from gemm_dispatch.tune.workloads.layer import LayerWorkload
from gemm_dispatch.tune.workloads.routing import sample_ids

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    monkeypatch.setattr(base, "MAX_CALLS", 2)


def test_the_layer_grid_has_twenty_four_rows():
    grid = {str(case): case for (case,) in SUITES["layer"](Subset())}
    assert len(grid) == 24
    assert str(grid["dsv3-tp8 at 8"].key) == "fused_moe bfloat16 E=256 top=8 H=7168 I=256"


@pytest.mark.parametrize(("tokens", "expected"), [(1, 22.5), (2048, 365.6), (8192, 782.9)])
def test_the_floor_counts_the_weights_read_the_input_and_the_output(tokens, expected):
    ((case,),) = SUITES["layer"](Subset(["tiny"], tokens=[1]))
    x, w13, w2 = (
        torch.empty((), dtype=torch.bfloat16).expand(shape)
        for shape in ((tokens, 2048), (128, 1536, 2048), (128, 2048, 768))
    )
    ids = sample_ids("uniform", tokens, 128, 8)[0]
    call = calls_of(case, LayerWorkload(case.key, CPU))[0]
    call = replace(
        call, x=x, w13=w13, w2=w2, topk_weights=ids.float(), topk_ids=ids, out=torch.empty_like(x)
    )
    assert floor_us([call], PEAKS["NVIDIA H100 80GB HBM3"]) == pytest.approx(expected, abs=0.05)


def test_a_row_has_several_routings_and_the_same_on_every_run():
    ((case,),) = SUITES["layer"](Subset(["tiny"], tokens=[9]))
    first, second = (
        [str(call.topk_ids.tolist()) for call in calls_of(case, LayerWorkload(case.key, CPU))]
        for _ in range(2)
    )
    assert first == second and len(set(first)) >= MIN_ROUTINGS


def test_the_suite_times_candidates_and_outlives_its_peers(tmp_path, capsys):
    path = tmp_path / "layer.csv"
    # Each is its bucket's largest size, where the heuristic's kernel has the lowest estimate.
    words = "run layer --models tiny --tokens 1 8 --rounds 1 --candidates inf --csv"
    assert main([*words.split(), str(path)]) == 0
    rows = rows_of(records.read(path))
    assert [row.case.tokens for row in rows if row.speedup("torch")] == [1, 8]
    for row in rows:
        assert "vllm" in [record.contestant for record in row.records]
        assert {record.contestant for record in row.records if record.error} <= {"vllm"}
        assert row.best(OURS).variant == row.candidates[0].variant
        assert len(row.candidates) > 1 and all(record.us for record in row.candidates)
    assert "## The layer grid" in capsys.readouterr().out


def test_the_uneven_rows():
    rank, _, _, identical = (case for (case,) in SUITES["uneven"](Subset()))
    assert str(rank.key) == "fused_moe bfloat16 E=8 top=8 H=7168 I=2048 map=256"
    assert str(identical) == "qwen3-30b fp8_block at 256" and not identical.key.map_size


@pytest.mark.parametrize(("at", "experts", "rows"), [(0, 1, 16), (2, 2, 128)])
def test_an_uneven_floor_counts_only_the_work_of_this_rank(at, experts, rows):
    (case,) = SUITES["uneven"](Subset(["tiny"], tokens=[64]))[at]
    calls, weights = calls_of(case, LayerWorkload(case.key, CPU)), 3 * 256 * 128
    assert floor_us(calls, Peak(1, 1e9)) == pytest.approx((2 * experts * weights + 65536) / 1e6)
    assert floor_us(calls, Peak(1e9, 1)) == pytest.approx(2 * rows * weights / 1e6)


def test_the_uneven_suite_runs_and_keeps_its_routings_apart(tmp_path, capsys):
    path = tmp_path / "uneven.csv"
    words = "run uneven --models tiny --tokens 9 --rounds 1 --csv"
    assert main([*words.split(), str(path)]) == 0
    rows = rows_of(records.read(path))
    assert [len(row.records) for row in rows if row.us(OURS)] == [1, 1, 2, 4]
    assert capsys.readouterr().out.count("## Uneven routing") == 2


def test_the_two_kinds_of_peer_never_share_a_process(tmp_path, monkeypatch):
    on_a_card = SimpleNamespace(out=SimpleNamespace(is_cuda=True))
    monkeypatch.syspath_prepend(tmp_path.resolve())
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace())
    for suite in ("layer", "grid"):
        (case,), *_ = SUITES[suite](Subset())
        with pytest.raises(ImportError, match="need a command each"):
            peers.entries("vllm", tmp_path, case, on_a_card)


def test_the_report_and_the_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    ((case,),) = SUITES["layer"](Subset(["tiny"], tokens=[1]))
    times = {"torch": 60.0, "vllm": 24.0, OURS: 20.0}
    path, plot = tmp_path / "layer.csv", tmp_path / "layer.svg"
    records.append(path, [Record(case, name, us=us) for name, us in times.items()])
    assert main(["report", str(path), "--layer-plot", str(plot)]) == 0
    *_, heading, _, row = (line.replace(" ", "") for line in capsys.readouterr().out.splitlines())
    assert heading.startswith("|layer|tokens|torch|vllm|")
    assert row.startswith("|tiny|1|60.0|24.0|**20.0**|3.00|1.20|")
    assert "vLLM" in plot.read_text()
    assert main(["report", str(path), "--plot", str(plot)]) == 2
