"""The `layer` suite, and the peers' layers under Triton's interpreter."""

from dataclasses import replace

import pytest
import torch
from harness.peers import PEERS_FOLDER, interpreted, needs_peers

from benchmarks import cases, records
from benchmarks.__main__ import main
from benchmarks.cases import SUITES, Subset
from benchmarks.floor import PEAKS, floor_us
from benchmarks.lineup import MIN_ROUTINGS, calls_of
from benchmarks.peers import stand_ins
from benchmarks.peers.sglang import SglangLayer
from benchmarks.peers.vllm import VllmLayer
from benchmarks.records import OURS, Record
from benchmarks.summary import rows_of
from gemm_dispatch.tune.jobs.presets import Model
from gemm_dispatch.tune.workloads import base
from gemm_dispatch.tune.workloads.layer import LayerWorkload
from gemm_dispatch.tune.workloads.reference import Reference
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
        assert [record.contestant for record in row.records if record.error] == ["vllm", "sglang"]
        assert row.best(OURS).variant == row.candidates[0].variant
        assert len(row.candidates) > 1 and all(record.us for record in row.candidates)
    assert "## The layer grid" in capsys.readouterr().out


def test_the_report_and_the_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    ((case,),) = SUITES["layer"](Subset(["tiny"], tokens=[1]))
    times = {"torch": 60.0, "vllm": 30.0, "sglang": 24.0, OURS: 20.0}
    path, plot = tmp_path / "layer.csv", tmp_path / "layer.svg"
    records.append(path, [Record(case, name, us=us) for name, us in times.items()])
    assert main(["report", str(path), "--layer-plot", str(plot)]) == 0
    *_, heading, _, row = (line.replace(" ", "") for line in capsys.readouterr().out.splitlines())
    assert heading.startswith("|layer|tokens|torch|vllm|sglang|")
    assert row.startswith("|tiny|1|60.0|30.0|24.0|**20.0**|3.00|1.20|")
    assert "SGLang" in plot.read_text()
    assert main(["report", str(path), "--plot", str(plot)]) == 2


def check_stand_ins(device):
    for tokens, experts, top_k, tile in ((1, 8, 2, 16), (64, 512, 8, 16), (700, 10, 3, 128)):
        ids = sample_ids("skewed", tokens, experts, top_k, device=device)[0].int()
        row_pairs, tile_experts, padded_rows = stand_ins.align(ids, tile, experts)
        assert padded_rows == ((ids.flatten().bincount() + tile - 1) // tile * tile).sum()
        (rows,) = (row_pairs != ids.numel()).nonzero(as_tuple=True)
        assert row_pairs[rows].sort().values.tolist() == list(range(ids.numel()))
        assert rows.max() < padded_rows
        assert tile_experts[rows // tile].equal(ids.flatten()[row_pairs[rows]])

    product = torch.randn(5, 600, device=device)
    activated = torch.nn.functional.silu(product[:, :300]) * product[:, 300:]
    torch.testing.assert_close(stand_ins.silu_and_mul(product, 5), activated)
    terms = torch.randn(2, 3, 1100, device=device)
    total = stand_ins.sum_choices(terms, terms.new_empty(2, 1100))
    torch.testing.assert_close(total, terms.sum(1))


def test_the_stand_ins_interpreted():
    interpreted(check_stand_ins, CPU)


def test_the_stand_ins_on_a_gpu(cuda):
    pytest.importorskip("triton")
    check_stand_ins(cuda)


def faults_of_peers(folder):
    cases.MODELS["small"] = Model("small", 8, 2, 96, 48)
    base.MAX_CALLS, faults = 1, {}
    for (case,) in SUITES["layer"](Subset(["small"], tokens=[1, 9, 400], dtype="float16")):
        call = calls_of(case, LayerWorkload(case.key, CPU))[0]
        for peer in (VllmLayer, SglangLayer):
            for entry in peer(folder).entries(case, call):
                name = f"{peer.__name__} {entry.variant} at {case.tokens}"
                faults[name] = Reference(call).check(entry.bind(call).run)
    return faults


@needs_peers
def test_the_peers_layers_interpreted():
    faults = interpreted(faults_of_peers, PEERS_FOLDER)
    assert faults == dict.fromkeys(faults)
    assert any("-tma" in name for name in faults)
