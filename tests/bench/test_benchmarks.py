"""The benchmarks at tiny sizes: their rows, floor, checks, CSV, summaries and plot."""

import json
import os
import sys
import types
import zipfile
from dataclasses import replace

import pytest
import torch
from harness.markdown import cells

from benchmarks import cases, contestants, race, records
from benchmarks.__main__ import main
from benchmarks.cases import SUITES, Subset
from benchmarks.entry import Bound, Entry
from benchmarks.floor import PEAKS, floor_us
from benchmarks.lineup import MIN_ROUTINGS, Lineup, calls_of
from benchmarks.peers.deepgemm import DeepGemm
from benchmarks.peers.padding import pad
from benchmarks.race import Track
from benchmarks.records import CANDIDATE, OURS, Record
from benchmarks.report import markdown
from benchmarks.summary import BEST_PEER, mean_speedup, rows_of, summarise
from gemm_dispatch.problem import Device
from gemm_dispatch.tune.jobs.presets import PRESETS
from gemm_dispatch.tune.workloads import base
from gemm_dispatch.tune.workloads.gemm import GemmOperands, GemmWorkload

CPU = torch.device("cpu")
TINY = ["--models", "tiny", "--projections", "w2", "--rounds", "1"]


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    monkeypatch.setattr(base, "MAX_CALLS", 2)
    monkeypatch.setattr(race, "_HOST_CALLS_PER_LAP", 2)


def tiny(*tokens, suite="grid"):
    return SUITES[suite](Subset(["tiny"], ["w2"], tokens))


def test_the_grid_has_sixty_rows():
    grid = {str(case): case for (case,) in SUITES["grid"](Subset())}
    assert len(grid) == 60
    case = grid["wide-128 w13 at 8192"]
    assert (case.groups, case.rows, case.n, case.k) == (128, 65536, 9472, 3584)


def test_no_preset_has_an_off_grid_shape():
    tuned = {(m.experts, *shape) for m in PRESETS.values() for shape in m.projections.values()}
    rows = [case for (case,) in SUITES["off-grid"](Subset())]
    assert len(rows) == 20
    assert not tuned & {(case.groups, case.n, case.k) for case in rows}
    assert all(case.tokens % 2 and case.routing == "skewed" for case in rows)


@pytest.mark.parametrize(
    ("counts", "expected"), [([1] * 8 + [0] * 120, 162.2), ([512] * 128, 5632.4)]
)
def test_the_floor_is_bytes_at_decode_and_flops_at_prefill(counts, expected):
    x, w, out = (
        torch.empty(shape, dtype=torch.bfloat16, device="meta")
        for shape in ((sum(counts), 3584), (128, 9472, 3584), (sum(counts), 9472))
    )
    call = GemmOperands(x, w, None, torch.tensor(counts), out)
    assert floor_us([call], PEAKS["NVIDIA H100 80GB HBM3"]) == pytest.approx(expected, abs=0.05)


def test_a_row_has_several_routings_and_the_same_on_every_run():
    ((case,),) = tiny(9)
    first, second = (
        [tuple(call.counts.tolist()) for call in calls_of(case, GemmWorkload(case.key, CPU))]
        for _ in range(2)
    )
    assert first == second
    assert len(set(first)) >= MIN_ROUTINGS


def test_every_plain_suite_runs(tmp_path, capsys, monkeypatch):
    plain = ["grid", "off-grid", "layer", "dense", "host", "scaling"]
    monkeypatch.setattr(cases, "DENSE_SHAPES", ((1, 3, 32, 64), (2, 3, 32, 64)))
    path = tmp_path / "new" / "all.csv"
    options = [*TINY, "--tokens", "3", "--peak", "1", "100", "--csv", str(path)]
    assert main(["run", *plain, *options]) == 0

    found = records.read(path)
    new_sizes = rows_of(record for record in found if record.case.suite == "new-size")
    assert len(new_sizes) == 6 and all(row.speedup(records.WARM) for row in new_sizes)
    rows = rows_of(record for record in found if record.case.suite != "new-size")
    suites = ["grid", "off-grid", "layer", "dense", "dense", "host", "scaling", "scaling"]
    assert [row.case.suite for row in rows] == suites
    assert all(row.us(OURS) > 0 and row.best(OURS).source for row in rows)
    assert all(row.speedup("torch") for row in rows[:-2])
    assert [bool(row.candidates) for row in rows] == [suite == "off-grid" for suite in suites]
    assert [row.case.tokens for row in rows[-2:]] == [3, 30]
    failed = {r.contestant: r.error for row in rows[:2] for r in row.records if r.error}
    assert set(failed) == {"deepgemm", "vllm", "triton_kernels"}
    assert all("needs --peers" in error for error in failed.values())
    printed = capsys.readouterr().out
    assert printed.count("\n## ") == len(plain) + 1
    assert Device.current().name in printed
    assert torch.__version__ in printed


def test_the_specialised_ops_race_torch(monkeypatch, tmp_path):
    monkeypatch.setattr(cases, "PERMUTE102_SHAPE", (3, 5, 12, 16))
    monkeypatch.setattr(cases, "PRENORM_DEPTHS", (256,))
    path = tmp_path / "all.csv"
    options = ["--tokens", "3", "--rounds", "1", "--peak", "1", "100", "--csv", str(path)]
    assert main(["run", "permute102", "prenorm", *options]) == 0
    rows = rows_of(records.read(path))
    assert [row.case.suite for row in rows] == ["permute102", "prenorm"]
    assert all(row.speedup("torch") and row.speedup("floor") for row in rows)


def test_the_masked_suite_runs_in_both_formats(monkeypatch, tmp_path):
    monkeypatch.setattr(cases, "MASKED_EXPERTS", (2,))
    monkeypatch.setattr(cases, "MASKED_CAPACITY", 32)
    path = tmp_path / "all.csv"
    assert main(["run", "masked", *TINY, "--tokens", "9", "--csv", str(path)]) == 0
    rows = rows_of(records.read(path))
    assert [(row.case.format, row.us(OURS) > 0) for row in rows] == [
        ("", True),
        ("fp8_block", True),
    ]


def test_wrong_and_broken_entries_get_a_reason_and_no_time(monkeypatch):
    def faulty(case, first):
        (right,) = contestants.installed(case, first)

        def spoiling(call):
            def run():
                right.bind(call).run()[-1, -1] += 1
                return call.out

            return Bound(run)

        idle = Entry("idle", lambda call: Bound(lambda: call.out))
        broken = Entry("broken", lambda call: Bound(lambda: 1 / 0))
        return [replace(right, variant="right"), idle, Entry("spoiling", spoiling), broken]

    monkeypatch.setattr(contestants, "loop", faulty)
    found = {r.variant: r for r in Track(CPU, Lineup(["loop"]), rounds=1).run(*tiny(3))}
    assert [name for name, record in found.items() if record.us] == ["right"]
    assert "out[0, 0] is nan" in found["idle"].error
    assert "out[5, 255]" in found["spoiling"].error
    assert "ZeroDivisionError" in found["broken"].error


def test_a_run_resumes_after_a_gpu_fault_without_its_kernel(tmp_path, monkeypatch):
    def bind(call):
        raise RuntimeError("illegal memory access")

    monkeypatch.setattr(
        contestants, "loop", lambda case, first: [Entry("bad", bind)] * (case.tokens > 1)
    )
    monkeypatch.setattr(race, "is_usable", lambda device: False)
    monkeypatch.setattr(os, "execv", lambda python, argv: sys.exit(main(argv[3:])))
    path = tmp_path / "grid.csv"
    options = ["--tokens", "1", "2", "3", "--contestants", "loop", OURS, "--csv", str(path)]
    with pytest.raises(SystemExit, match="0"):
        main(["run", "grid", *TINY, *options])
    found = records.read(path)
    assert [record.case.tokens for record in found if record.us] == [1, 2, 3]
    assert found[0].command.endswith("--csv grid.csv")
    assert "`loop/bad` has no time on tiny w2 at 2 and 1 more: GPU fault" in markdown(found)


def test_candidates_are_chosen_by_estimate_and_pattern():
    def entered(**options):
        found = Track(CPU, Lineup([], **options), rounds=1).run(*tiny(3))
        return [record.variant for record in found if record.us]

    everything = entered(candidates=float("inf"))
    assert len(everything) == 3
    assert entered(candidates=1) == everything[:1]
    assert entered(candidates=float("inf"), skip=[f"*/{everything[0]}"]) == everything[1:]


def test_an_existing_csv_is_left_alone(tmp_path, capsys):
    path = tmp_path / "grid.csv"
    path.write_text("precious\n")
    assert main(["run", "grid", *TINY, "--csv", str(path)]) == 2
    assert "--resume" in capsys.readouterr().err
    assert main(["run", "grid", *TINY, "--csv", str(path), "--resume"]) == 2
    assert "not a benchmark's CSV" in capsys.readouterr().err
    assert path.read_text() == "precious\n"


@pytest.fixture
def results():
    (one,), (eight,) = tiny(1, 8)
    return [
        Record(one, "torch", us=40.0, floor_us=5.0),
        Record(one, "vllm", "slow", us=90.0),
        Record(one, "vllm", "fast", us=20.0),
        Record(one, "deepgemm", us=30.0),
        Record(one, OURS, "a", us=10.0, source="heuristic", scratch_bytes=0),
        Record(one, CANDIDATE, "b", us=2.5, estimate_us=9.0),
        Record(one, CANDIDATE, "a", us=10.0, estimate_us=8.0),
        Record(eight, "torch", us=100.0, floor_us=25.0),
        Record(eight, "vllm", error='no "luck", today'),
        Record(eight, "deepgemm", us=50.0),
        Record(eight, OURS, "b", us=100.0, source="shipped table"),
        Record(eight, CANDIDATE, "b", us=100.0, estimate_us=80.0),
    ]


def test_the_csv_keeps_every_field(tmp_path, results):
    path = tmp_path / "grid.csv"
    records.append(path, results[:5])
    records.append(path, results[5:])
    assert records.read(path) == results
    path.write_text(path.read_text() + "grid,tiny\n")
    with pytest.raises(ValueError, match="line 14"):
        records.read(path)


def test_the_summary(results):
    rows = rows_of(results)
    assert mean_speedup(rows, "torch") == pytest.approx(2)
    text = summarise(rows)
    assert cells(text, "torch") == ["4.000", "1.000", "2.000", "2/2", "1.000", "tiny w2 at 8"]
    assert cells(text, BEST_PEER) == ["2.000", "0.500", "1.000", "2/2", "0.500", "tiny w2 at 8"]
    assert cells(text, "vllm")[:4] == ["2.000", "–", "2.000", "1/2"]
    assert cells(text, "floor")[:2] == ["0.500", "0.250"]
    assert "takes 2.000× the best candidate's time over 2 rows, and 4.000× at worst" in text
    assert '`vllm` has no time on tiny w2 at 8: no "luck", today' in text


def test_the_host_and_scaling_ratios():
    ((host,), *_), ((small, large),) = tiny(1, suite="host"), tiny(4, suite="scaling")
    text = summarise(rows_of([Record(host, OURS, "a", us=12.0), Record(host, "torch", us=16.0)]))
    assert cells(text, str(host)) == ["a", "12.0", "16.0", "0.75"]
    sizes = [Record(small, OURS, us=5.0, scratch_bytes=0), Record(large, OURS, us=52.0)]
    assert cells(summarise(rows_of(sizes)), "tiny w2") == ["4", "5.0", "52.0", "10.40", "0", "–"]


def test_the_report_shows_losses_and_draws_a_plot(tmp_path, results, capsys):
    pytest.importorskip("matplotlib")
    path, plot = tmp_path / "grid.csv", tmp_path / "grid.svg"
    records.append(path, results)
    assert main(["report", str(path), "--plot", str(plot)]) == 0
    loss = cells(capsys.readouterr().out.splitlines()[-1], "tiny w2")
    assert loss == ["8", "25.0", "100.0", "**50.0**", "–", "100.0", "1.00", "0.50", "`b`"]
    assert "DeepGEMM" in plot.read_text()


def test_cards_are_never_averaged_together(results):
    both = [replace(record, card=card) for card in ("H100", "H200") for record in results]
    assert markdown(both).count("## The GEMM grid") == 2


def test_padding_starts_each_expert_on_a_tile():
    positions, experts = pad(torch.tensor([0, 5, 0, 4, 1]), 4)
    assert positions.tolist() == [0, 1, 2, 3, 4, 8, 9, 10, 11, 12]
    assert experts.tolist() == [1, 1, 3, 4]


def test_deepgemm_is_given_its_contiguous_layout(tmp_path, monkeypatch):
    alignments = []

    def multiply(x, w, out, row_experts):
        tile = alignments[-1]
        assert row_experts.dtype == torch.int32
        assert len(x) == len(row_experts) and len(x) % tile == 0
        for row in range(0, len(x), tile):
            out[row : row + tile] = x[row : row + tile] @ w[row_experts[row]].T

    library = types.SimpleNamespace(
        set_pdl=lambda enabled: None,
        set_mk_alignment_for_contiguous_layout=alignments.append,
        m_grouped_bf16_gemm_nt_contiguous=multiply,
    )
    monkeypatch.setitem(sys.modules, "deep_gemm", library)
    monkeypatch.setattr(contestants, "loop", DeepGemm(tmp_path).entries)
    found = Track(CPU, Lineup(["loop"]), rounds=1).run(*tiny(5))
    assert [(r.variant, r.error) for r in found] == [("align16", ""), ("align64", "")]


def test_fetch_unpacks_only_what_is_needed(tmp_path, capsys):
    abi = "cpython-{}{}".format(*sys.version_info)
    moe = "model_executor/layers/fused_moe"
    needed = {
        "third_party/deep_gemm/__init__.py",
        f"third_party/deep_gemm/_C.{abi}-x86_64-linux-gnu.so",
        "third_party/deep_gemm/include/cute/arch/copy.hpp",
        "third_party/triton_kernels/matmul_ogs.py",
        f"{moe}/fused_moe.py",
        f"{moe}/utils.py",
        f"{moe}/configs/E=8,N=64,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json",
        f"{moe}/configs/E=8,N=64,device_name=NVIDIA_H200.json",
    }
    needed = {f"vllm/{name}" for name in needed}
    spare = {
        "vllm/third_party/deep_gemm/include/cutlass/conv/conv.h",
        f"vllm/{moe}/layer.py",
        f"vllm/{moe}/configs/E=8,N=64,device_name=NVIDIA_H200,dtype=fp8_w8a8.json",
    }

    def fetch(names, folder):
        wheel = tmp_path / "vllm-1.0-py3-none-any.whl"
        with zipfile.ZipFile(wheel, "w") as archive:
            for name in names:
                archive.writestr(name, json.dumps(name))
        return main(["fetch", str(tmp_path / folder), "--wheel", str(wheel)])

    assert fetch(needed | spare, "peers") == 0
    unpacked = [file for file in (tmp_path / "peers").glob("*/**/*") if file.is_file()]
    assert {json.loads(file.read_text()) for file in unpacked} == needed
    assert fetch(spare, "other") == 2
    assert "has no vllm/third_party/deep_gemm/" in capsys.readouterr().err


def test_a_csv_that_an_editor_saved_is_added_to(tmp_path, results):
    path = tmp_path / "times.csv"
    records.append(path, results[:2])
    path.write_text(path.read_text().rstrip(), encoding="utf-8-sig")
    records.append(path, results[2:])
    assert [(r.case, r.name) for r in records.read(path)] == [(r.case, r.name) for r in results]


def test_a_row_of_no_suite_is_named(tmp_path, results, capsys):
    stray = replace(results[0], case=replace(results[0].case, suite="Total"))
    records.append(tmp_path / "times.csv", [stray])
    assert main(["report", str(tmp_path / "times.csv")]) == 2
    assert "suite is 'Total'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    [
        "prenorm --dtype fp16",
        "dense --models tiny",
        "grid --formats int4",
        "layer --projections w2",
    ],
)
def test_an_option_that_no_suite_takes_is_refused(tmp_path, capsys, words):
    suite, option, _ = words.split()
    assert main(["run", *words.split(), "--csv", str(tmp_path / "times.csv")]) == 2
    assert f"{option} does not apply to {suite}" in capsys.readouterr().err


def test_the_published_command_has_no_folders(tmp_path):
    path = tmp_path / "times.csv"
    main(["run", "grid", *TINY, "--tokens", "1", "--contestants", OURS, f"--csv={path}"])
    assert records.read(path)[0].command.endswith("--csv times.csv")


def test_a_row_that_the_host_cannot_hold_gets_a_reason(monkeypatch):
    monkeypatch.setattr(race, "workload_of", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    (record,) = Track(CPU, Lineup([OURS])).run(tiny(1)[0])
    assert record.error.startswith("the row does not fit in memory")


def test_new_sizes_are_timed_in_any_group_size():
    case = SUITES["host"](Subset(["tiny"], tokens=[3], formats=["int4-g32"]))[-1]
    assert all(record.us for record in Track(CPU, Lineup([OURS])).run(case))
    assert Track(CPU, Lineup(["torch"])).run(case) == []
