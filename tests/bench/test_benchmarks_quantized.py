"""The `fp8`, `quantized-layer` and `int8` suites, and what their peers are given."""

import sys
import types
from dataclasses import replace

import pytest
import torch
from harness.markdown import cells
from harness.peers import PEERS_FOLDER, interpreted, needs_peers
from harness.versions import require_torch

from benchmarks import cases, contestants, lineup, peers, records
from benchmarks.__main__ import main
from benchmarks.cases import SUITES, Subset, layer_formats
from benchmarks.entry import Bound, Entry
from benchmarks.floor import PEAKS, floor_us
from benchmarks.lineup import Lineup, calls_of
from benchmarks.peers.deepgemm import DeepGemm
from benchmarks.peers.triton_moe import FP8_BLOCK_CONFIGS, tuned_config
from benchmarks.peers.vllm import Vllm
from benchmarks.race import Track
from benchmarks.records import OURS, PEERS, UNQUANTIZED, Record
from benchmarks.report import markdown
from benchmarks.summary import rows_of
from gemm_dispatch.formats import FORMATS
from gemm_dispatch.problem import Device
from gemm_dispatch.tune import timer
from gemm_dispatch.tune.workloads import base, workload_for
from gemm_dispatch.tune.workloads.reference import Reference

CPU = torch.device("cpu")
QUANTIZED_SUITES = ["fp8", "quantized-layer", "int8"]


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    monkeypatch.setattr(base, "MAX_CALLS", 2)
    monkeypatch.setattr(lineup, "_SHARED_TOKENS", 1)
    monkeypatch.setattr(timer, "MIN_LAP_US", 1)


def calls(case):
    return calls_of(case, workload_for(case.key, CPU))


def test_the_rows():
    fp8, layers, int8 = (SUITES[suite](Subset()) for suite in QUANTIZED_SUITES)
    assert (len(fp8), len(layers), len(int8)) == (16, 18 * len(layer_formats()), 5)
    assert str(fp8[-1][0].key) == "group_gemm bfloat16 E=256 N=7168 K=256 x:fp8_block w:fp8_block"
    assert [case.format for case in layers[0]] == ["", "fp8_block"]
    assert {case.format for _, case in layers} >= {"fp8", "int8", "int4", "mxfp4", "nvfp4"}
    assert [case.key.w_layout for (case,) in int8] == ["row", "row", "col", "row", "row"]


def test_the_suites_run_and_outlive_their_peers(device, tmp_path, capsys, monkeypatch):
    if device.type == "cpu":
        require_torch("2.4", "_int_mm on the CPU")
    monkeypatch.setattr(cases, "INT8_SHAPES", ((32, 32, 64),))  # cuBLAS refuses `[K, N]` at 24 rows
    monkeypatch.setattr("benchmarks.__main__.Device.current", lambda: Device.of(device))
    path = tmp_path / "quantized.csv"
    words = "--models tiny --projections w2 --tokens 32 --rounds 1 --candidates 1 --peak 1 100"
    assert main(["run", *QUANTIZED_SUITES, *words.split(), "--csv", str(path)]) == 0

    rows = [row for row in rows_of(records.read(path)) if row.case.format]
    assert len(rows) == 4 + len(layer_formats())
    assert all(row.speedup("floor") and row.candidates[0].us for row in rows)
    assert all(row.speedup(UNQUANTIZED) for row in rows[1:-3])
    assert all(row.speedup("torch") for row in rows[-3:])
    failed = [record for row in rows for record in row.records if record.error]
    assert [record.contestant for record in failed[:2]] == ["deepgemm", "vllm"]
    assert all(record.case.is_layer and record.contestant in PEERS for record in failed[2:])
    assert cells(capsys.readouterr().out, "int_scaled_matmul 32x32x64")


def test_a_format_has_its_own_peers_at_any_group_size_and_its_yardstick_has_none():
    (heat,) = SUITES["quantized-layer"](Subset(["tiny"], tokens=[3], formats=["int4-g32"]))
    assert [list(Lineup().of(case)) for case in heat] == [[OURS], ["marlin", "humming", OURS]]


def test_a_peer_that_keeps_its_activations_is_held_to_their_precision(monkeypatch):
    def entries(name, folder, case, first):
        def plain(call):
            unpacked = replace(call, w13=call.w13.dequantize(), w2=call.w2.dequantize())
            return Bound(unpacked.baseline())

        (ours,) = contestants.installed_layer(case, first)
        binds = {"plain": plain, "quantising": ours.bind}
        return [Entry(variant, bind, keeps_activations=True) for variant, bind in binds.items()]

    monkeypatch.setattr(peers, "entries", entries)
    (heat,) = SUITES["quantized-layer"](Subset(["tiny"], tokens=[32], formats=["fp8_block"]))
    plain, quantising = Track(CPU, Lineup(["humming"]), rounds=1).run(heat)
    assert plain.us and "wrong result" in quantising.error


def test_every_format_meets_the_same_routing():
    (heat,) = SUITES["quantized-layer"](Subset(["tiny"], tokens=[3], formats=["int4-g32"]))
    plain, packed = ([call.topk_ids.tolist() for call in calls(case)] for case in heat)
    assert plain == packed and plain[0] != plain[1]


@pytest.mark.parametrize(
    ("format", "expert_bytes", "flops_per_us"),
    [("fp8_block", 98304 + 6 * 4, 1580e6), ("mxfp4", 98304 * 17 / 32, 790e6)],
)
def test_the_floor_counts_packed_bytes_and_8_bit_flops(format, expert_bytes, flops_per_us):
    peak = PEAKS["NVIDIA H200"]
    few, many = SUITES["quantized-layer"](Subset(["tiny"], tokens=[1, 64], formats=[format]))
    assert floor_us(calls(few[1]), peak) == pytest.approx((2 * expert_bytes + 1024) / 4.8e6)
    unbounded = peak._replace(terabytes_per_s=1e9)
    assert floor_us(calls(many[1]), unbounded) == pytest.approx(2 * 128 * 98304 / flops_per_us)


def test_the_summary_compares_formats_within_their_own_race():
    (heat,) = SUITES["quantized-layer"](Subset(["tiny"], tokens=[8], formats=["mxfp4"]))
    times = {UNQUANTIZED: 90.0, "marlin": 45.0, OURS: 30.0}
    later_race = Record(heat[0], OURS, us=1.0)
    text = markdown([later_race, *(Record(heat[1], name, us=us) for name, us in times.items())])
    assert cells(text, "mxfp4") == [
        UNQUANTIZED,
        "3.000",
        "3.000",
        "1/1",
        "3.000",
        "tiny mxfp4 at 8",
    ]
    assert cells(text, "tiny mxfp4")[:6] == ["8", "90.0", "45.0", "**30.0**", "3.00", "1.50"]


def test_a_csv_with_other_columns_is_not_added_to(tmp_path):
    (path := tmp_path / "other.csv").write_text("suite,us\n")
    with pytest.raises(ValueError, match="other columns"):
        records.append(path, [])
    assert path.read_text() == "suite,us\n"


def test_deepgemm_is_given_scales_that_it_need_not_transform(tmp_path, monkeypatch):
    def multiply(a, b, out, row_experts, disable_ue8m0_cast):
        assert disable_ue8m0_cast and a[1].stride() == (1, len(out)) and b[1].is_contiguous()
        x, w = (
            FORMATS["fp8_block"].decode(pair, 256, 128, rows, torch.float32)
            for pair, rows in ((a, 1), (b, 128))
        )
        out.copy_(torch.einsum("tk,tnk->tn", x, w[row_experts]))

    library = types.SimpleNamespace(
        set_pdl=lambda enabled: None,
        set_mk_alignment_for_contiguous_layout=lambda rows: None,
        m_grouped_fp8_gemm_nt_contiguous=multiply,
    )
    monkeypatch.setitem(sys.modules, "deep_gemm", library)
    monkeypatch.setattr(contestants, "installed", DeepGemm(tmp_path).entries)
    (heat,) = SUITES["fp8"](Subset(["tiny"], ["w13"], [1]))
    found = Track(CPU, Lineup([OURS]), rounds=1).run(heat)
    assert [(r.variant, r.error) for r in found] == [("align16", ""), ("align64", "")]


def test_vllms_tiles_are_those_for_the_format(tmp_path):
    files = [tmp_path / f"device_name=H{end}" for end in (".json", FP8_BLOCK_CONFIGS)]
    for tile, file in enumerate(files):
        file.write_text(f'{{"1": {{"tile": {tile}}}}}')
    assert [tuned_config(files, "H", 4, fp8=fp8)["tile"] for fp8 in (False, True)] == [0, 1]


def faults_of_vllm(folder):
    base.MAX_CALLS, faults = 1, {}
    for (case,) in SUITES["fp8"](Subset(["tiny"], ["w13"], [1, 200], dtype="float16")):
        call = calls(case)[0]
        for entry in Vllm(folder).entries(case, call):
            faults[case.tokens, entry.variant] = Reference(call).check(entry.bind(call).run)
    return faults


@needs_peers
def test_vllms_fp8_gemm_interpreted():
    faults = interpreted(faults_of_vllm, PEERS_FOLDER)
    assert faults and faults == dict.fromkeys(faults)


def test_the_plot_has_a_line_for_each_format_and_needs_a_peer(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    heats = SUITES["quantized-layer"](Subset(["tiny"], tokens=[1], formats=["int4", "nvfp4"]))
    path, plot = tmp_path / "formats.csv", tmp_path / "formats.svg"
    command = ["report", str(path), "--format-plot", str(plot)]
    records.append(path, [Record(case, OURS, us=20.0) for heat in heats for case in heat])
    assert main(command) == 2 and "times for both a peer" in capsys.readouterr().err
    records.append(path, [Record(case, "marlin", us=30.0) for _, case in heats])
    assert main(command) == 0
    assert all(f"<!-- {name} -->" in plot.read_text() for name in ("int4", "nvfp4"))
