"""The expert layer in the tables, the log of misses and the tuner."""

import json
from dataclasses import replace

import pytest
import torch
from harness.examples import seeded
from harness.kernels import every_candidate
from hypothesis import given, settings
from hypothesis import strategies as st

from gemm_dispatch import explain, fused_moe
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.backends.layer import paired
from gemm_dispatch.dispatch.candidates import automatic_candidates
from gemm_dispatch.dispatch.misses import misses_path
from gemm_dispatch.dispatch.resolver import resolve
from gemm_dispatch.dispatch.table import table_paths
from gemm_dispatch.dispatch.table_file import Entry, Timing, read_table
from gemm_dispatch.dispatch.table_key import LayerKey
from gemm_dispatch.problem import Device
from gemm_dispatch.tune import search
from gemm_dispatch.tune.cli import main
from gemm_dispatch.tune.jobs import Job
from gemm_dispatch.tune.jobs.misses import read_misses
from gemm_dispatch.tune.jobs.model_config import models_from_config
from gemm_dispatch.tune.jobs.models import model_jobs
from gemm_dispatch.tune.jobs.presets import PRESETS, Model
from gemm_dispatch.tune.store import Store
from gemm_dispatch.tune.workloads import baseline
from gemm_dispatch.tune.workloads.layer import LayerWorkload
from gemm_dispatch.tune.workloads.reference import Reference
from gemm_dispatch.tune.workloads.routing import lopsided_ids, sample_ids

CPU = Device.of(torch.device("cpu"))
KEY = LayerKey("bfloat16", 4, 2, 64, 32)
CONFIG = {"hidden_size": 64, "intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
GPT_OSS = {"gating": "interleaved", "w13_layout": "col", "w2_layout": "col"}
GPT_OSS |= {"w13_bias": True, "w2_bias": True}
layouts = st.sampled_from(["row", "col", "strided"])
sizes = st.sampled_from([2, 7, 16, 40])


@pytest.fixture(autouse=True, scope="module")
def few_calls():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gemm_dispatch.tune.workloads.base.MAX_CALLS", 2)
        yield


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(Device, "current", lambda: CPU)


def call_of(key, tokens, device=CPU.handle):
    return LayerWorkload(key, device).calls(tokens * key.top_k)[0]


def arguments(call):
    return call.x, call.w13, call.w2, call.topk_weights, call.topk_ids


def test_a_layers_key_spells_only_what_is_unusual():
    assert str(KEY) == "fused_moe bfloat16 E=4 top=2 H=64 I=32"
    unusual = replace(KEY, **GPT_OSS, x_layout="strided", alignment=4, map_size=8)
    tail = "gating=interleaved x=strided w13=col w2=col align=4 w13_bias w2_bias map=8"
    assert str(unusual) == f"{KEY} {tail}"


def test_an_entry_serves_its_class_and_passes_over_a_kernel_that_is_gone():
    call = call_of(KEY, 4)
    slowest = automatic_candidates(call.problem())[-1]
    last, revision = slowest.kernel, slowest.revision(call.problem())
    timings = Timing("torch/composed_gone+gone", revision, 1), Timing(last, revision, 2)
    Store(CPU).add(KEY, 8, Entry(timings, last, 3))
    for activation in ("silu", "gelu"):
        found = explain(fused_moe, *arguments(call), activation=activation)
        assert (found.kernel, found.source) == (last, "user table")
    assert explain(fused_moe, *arguments(call), activation="swiglu_oai").source == "heuristic"
    assert explain(fused_moe, *arguments(call_of(KEY, 40))).source == "heuristic"


def test_a_stored_pair_holds_in_its_bucket_whatever_its_estimate(monkeypatch):
    monkeypatch.setattr(paired, "_PLAUSIBLE_HALVES", 2)  # of the three that torch has
    call, backend = call_of(KEY, 4), BACKENDS["torch"]
    slowest = every_candidate(backend, call.problem())[-1]
    assert slowest not in automatic_candidates(call.problem())
    timing = Timing(slowest.kernel, slowest.revision(call.problem()), 2)
    Store(CPU).add(KEY, 8, Entry((timing,), slowest.kernel, 3))
    found = explain(fused_moe, *arguments(call))
    assert (found.kernel, found.source) == (slowest.kernel, "user table")
    assert found.backends["torch"] == f"{slowest.name}: 2.0 us measured"
    assert Reference(call).check(lambda: fused_moe(*arguments(call), out=call.out)) is None
    assert explain(fused_moe, *arguments(call_of(KEY, 2))).source == "heuristic"


@pytest.mark.parametrize("top_k", [2, 5], ids=["distinct", "more choices than experts"])
def test_a_missed_layer_is_recorded_once_and_tuned(on_cpu, monkeypatch, top_k):
    monkeypatch.setenv("GEMM_DISPATCH_RECORD_MISSES", "1")
    key = replace(KEY, top_k=top_k, gating="none", w2_layout="col", w2_bias=True, map_size=4)
    for tokens in (5, 6):
        call = call_of(key, tokens)
        options = {"activation": "relu2", "w2_bias": call.w2_bias, "expert_map": call.expert_map}
        fused_moe(*arguments(call), **options)
    assert read_misses(misses_path(CPU)) == ([(key, 5 * top_k)], [])
    assert misses_path(CPU).read_text().count("\n") == 1
    assert main(["--from-misses"]) == 0
    assert explain(fused_moe, *arguments(call), **options).source == "user table"


@pytest.mark.parametrize("damage", [{"map_size": -1}, {"w2_bias": 1}, {"n": 4}, {"op": "later"}])
def test_a_damaged_miss_is_named(tmp_path, damage):
    line = vars(KEY) | {"op": "fused_moe", "rows": 8}
    (tmp_path / "log").write_text(f"{json.dumps(line)}\n{json.dumps(line | damage)}\n")
    assert read_misses(tmp_path / "log") == ([(KEY, 8)], [2])


def test_a_recorded_layer_without_operands_is_not_called_damaged(on_cpu, monkeypatch, capsys):
    monkeypatch.setenv("GEMM_DISPATCH_RECORD_MISSES", "1")
    x, w13, w2, weights, ids = arguments(call_of(KEY, 4))
    fused_moe(x, w13, w2, weights[:, :0], ids[:, :0])
    with misses_path(CPU).open("a") as log:
        print(json.dumps(vars(KEY) | {"op": "fused_moe", "rows": 8, "gating": "thirds"}), file=log)
    assert main(["--from-misses"]) == 1
    err = capsys.readouterr().err
    assert err.count("cannot make operands for fused_moe") == 2 and "damaged" not in err
    assert "top=0 H=64 I=32, 0 rows: a size is 0" in err and "gating=thirds" in err


def test_a_models_layer():
    def layer(model, **options):
        return model_jobs(model, [3], "bfloat16", **options)[-1]

    sharded = LayerKey("bfloat16", 64, 8, 7168, 256, map_size=256)
    assert layer(PRESETS["deepseek-v3"], tp=8, ep=4) == Job(sharded, 24, 8)
    assert layer(PRESETS["gpt-oss-120b"]).key == LayerKey("bfloat16", 128, 4, 2880, 2880, **GPT_OSS)
    for family, fields in {"gpt_oss": GPT_OSS, "nemotron_h": {"gating": "none"}, "": {}}.items():
        (model,) = models_from_config("", CONFIG | {"model_type": family})
        assert layer(model).key == replace(KEY, **fields)
    assert layer(Model("odd", 4, 2, 64, 34)).key.alignment == 4
    assert layer(Model("dense", 1, 1, 64, 32)).key.op == "batched_gemm"
    preset = model_jobs(PRESETS["gpt-oss-120b"], [1], "bfloat16")[0]
    assert str(preset.key) == "group_gemm bfloat16 E=128 N=5760 K=2880"


def test_a_table_with_the_gemms_gains_only_the_layer(on_cpu, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"model_type": "gpt_oss"}))
    words = ["--model", str(tmp_path), "--tokens", "1,64"]
    assert main(words) == 0
    path, layer = table_paths(CPU)["user table"], str(replace(KEY, **GPT_OSS))
    document = json.loads(path.read_text())
    assert list(document["entries"].pop(layer)) == ["2", "128"]
    path.write_text(json.dumps(document))
    assert main(words) == 0
    assert "2 entries to tune, 4 already done" in capsys.readouterr().out
    assert layer in read_table(path)


def test_a_wrong_layer_kernel_is_reported_and_left_out(monkeypatch):
    spoilt, *others = automatic_candidates(call_of(KEY, 4).problem())
    prepare = spoilt.family.prepare

    def prepare_layer(problem, name):
        kernel = prepare(problem, name)
        if name != spoilt.name:
            return kernel
        return lambda call: kernel(call._replace(topk_weights=call.topk_weights.flip(1)))

    monkeypatch.setattr(spoilt.family, "prepare", prepare_layer)
    failures = {}
    entry = search.tune(LayerWorkload(KEY, CPU.handle), 8, 2, failures.__setitem__)
    assert list(failures) == [spoilt.kernel]
    assert {timing.kernel for timing in entry.timings} == {other.kernel for other in others}


def test_choices_are_distinct_and_can_be_lopsided():
    ids = sample_ids("skewed", 50, 8, 4, samples=2)
    assert ids.shape == (2, 50, 4) and ids.sort().values.diff().all()
    assert lopsided_ids(50, 8, 2).flatten().bincount().tolist() == [47, 47] + [1] * 6


@settings(seeded, max_examples=60)
@given(
    st.builds(
        LayerKey,
        st.sampled_from(["bfloat16", "float16", "float32"]),
        st.integers(1, 5),
        st.integers(1, 3),
        sizes,
        sizes,
        st.sampled_from(["halves", "interleaved", "none"]),
        *[layouts] * 4,
        st.sampled_from([4, 16]),
        st.booleans(),
        st.booleans(),
        st.sampled_from([0, 3, 20]),
    ),
    sizes,
)
def test_a_workload_has_its_key_and_right_results_pass(key, tokens):
    call = call_of(key, tokens)
    problem, check = call.problem(), Reference(call)
    assert (LayerKey.of(problem), problem.tokens) == (key, tokens)
    assert check.check(lambda: resolve(problem).candidate.prepare(problem)(*call)) is None
    assert check.mismatch(call.baseline()()) is None


@pytest.mark.parametrize("fields", [{}, GPT_OSS | {"map_size": 8}], ids=["plain", "gpt-oss"])
def test_torchs_layer_is_grouped_where_it_can_be(device, monkeypatch, fields):
    call = call_of(replace(KEY, **fields), 30, device)
    if not baseline.grouped_mm_takes(call.gemms()[0]):
        pytest.skip("this torch has no _grouped_mm for this device")
    monkeypatch.setattr(baseline, "loop", None)
    assert Reference(call).mismatch(call.baseline()()) is None


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_check_finds_small_faults(device, monkeypatch, dtype):
    monkeypatch.setattr("gemm_dispatch.tune.workloads.layer._CHUNK_ELEMENTS", 8000)
    call = call_of(LayerKey(dtype, 4, 2, 256, 128), 50, device)
    check, right = Reference(call), fused_moe(*arguments(call))
    assert check.mismatch(right) is None
    right[49, 255] += 0.1
    assert "out[49, 255]" in check.mismatch(right)
    short_x, short_w2 = call.x.clone(), call.w2.clone()
    short_x[:, -1], short_w2[:, :, -1] = 0, 0
    for fault in ({"x": short_x}, {"w2": short_w2}, {"w13": call.w13.roll(128, 1)}):
        assert check.mismatch(fused_moe(*arguments(replace(call, **fault))))
