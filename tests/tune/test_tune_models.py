"""From `--model` to the shapes that get tuned."""

import json
import re
import sys

import pytest
import torch

from gemm_dispatch.dispatch.table_key import Key
from gemm_dispatch.tune.jobs import Job, in_order
from gemm_dispatch.tune.jobs.model_config import find_models
from gemm_dispatch.tune.jobs.models import model_jobs
from gemm_dispatch.tune.jobs.presets import PRESETS, Model

BASE = {"hidden_size": 64, "intermediate_size": 32}
MIXTRAL = BASE | {"num_local_experts": 8, "num_experts_per_tok": 2}
NARROW = BASE | {"intermediate_size": 999, "moe_intermediate_size": 32}
FAMILIES = {
    "mixtral": MIXTRAL,
    "qwen": NARROW | {"num_experts": 8, "num_experts_per_tok": 2},
    "deepseek": NARROW | {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "ernie": NARROW | {"moe_num_experts": 8, "moe_k": 2},
    "hunyuan": NARROW | {"num_experts": 8, "moe_topk": [2, 2], "moe_intermediate_size": [32, 32]},
    "dbrx": {
        "d_model": 64,
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 8, "moe_top_k": 2},
    },
    "vision": {"hidden_size": 7, "text_config": MIXTRAL, "vision_config": {"hidden_size": 9}},
    "omni": {"thinker_config": {"text_config": MIXTRAL}},
    "ernie vl": NARROW
    | {"model_type": "ernie4_5_vl_moe_text", "moe_num_experts": 8, "moe_k": 2}
    | {"moe_intermediate_size": [32, 16]},
    "nested twice": {"llm_config": {"text_config": MIXTRAL}},
    **{
        name: NARROW | {"num_experts": 8, "num_experts_per_tok": 2, "hidden_size": 256, name: "64"}
        for name in ("moe_latent_size", "moe_hidden_size", "routed_expert_hidden_size")
    },
    "retyped": MIXTRAL | {"hidden_size": 64.0, "num_local_experts": "8", "num_experts": None},
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    """What the fields alone say."""

    def model(config, encoding="utf-8"):
        text = config if isinstance(config, str) else json.dumps(config, ensure_ascii=False)
        (tmp_path / "config.json").write_text(text, encoding)
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "transformers", None)
            (found,) = find_models(str(tmp_path))
        return found.experts, found.top_k, found.projections, found.bias

    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_fields(read, family):
    assert read(FAMILIES[family]) == (8, 2, {"w13": (64, 64), "w2": (64, 32)}, False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(read, encoding):
    assert read(MIXTRAL | {"name": "modèle"}, encoding) == read(MIXTRAL)


def test_dense_and_biased_models(read):
    assert read(BASE) == (1, 1, {"w13": (64, 64), "w2": (64, 32)}, False)
    assert read(NARROW | {"num_experts": None})[2]["w2"] == (64, 999)
    gpt2 = {"model_type": "gpt2", "n_embd": 8, "n_inner": None}
    assert read(gpt2) == (1, 1, {"w13": (32, 8), "w2": (8, 32)}, True)
    assert read(MIXTRAL | {"model_type": "gpt_oss"})[3]
    assert all(read(BASE | {"mlp_bias": yes})[3] for yes in (True, 1, "true", "TRUE"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{,", "not valid JSON.*line 1"),
        ("[]", "expected a JSON object"),
        ({}, "no hidden size"),
        (BASE | {"experts_total": 8}, "no number of experts;"),
        (BASE | {"num_experts": 8}, "no number of experts per token"),
        (BASE | {"model_type": "mixtral"}, "no number of experts;"),
        ({"model_type": "llama4", "text_config": BASE}, "no number of experts;"),
        (MIXTRAL | {"num_local_experts": None}, "no number of experts;"),
        (MIXTRAL | {"num_local_experts": True}, "num_local_experts must"),
        (MIXTRAL | {"num_experts": 4}, "ambiguous: num_local_experts is 8 and num_experts is 4"),
        (MIXTRAL | {"model_type": "qwen3_moe"}, "no expert's intermediate size"),
        (MIXTRAL | {"expert_intermediate_dim": 8}, "no expert's intermediate size"),
        (MIXTRAL | {"moe_latent_dim": 8}, "cannot tell what moe_latent_dim means"),
        (MIXTRAL | {"num_hidden_layers": 10**6}, "at most 1024 layers"),
        (MIXTRAL | {"first_k_dense_replace": -(10**9)}, "first_k_dense_replace must"),
        (MIXTRAL | {"is_moe": "no"}, "is_moe must be true or false, got 'no'"),
        (BASE | {"mlp_bias": "yes"}, "mlp_bias must be true or false, got 'yes'"),
        ({"model_type": "gpt2", "n_embd": 2**20}, "intermediate size must be from 1"),
        ('{"a": ' * 100 + "1" + "}" * 100, "nested over 64 deep"),
        (BASE | {"text_config": "llama"}, "text_config must be an object"),
        (BASE | {"model_type": "mamba"}, "no feed-forward layer"),
        (MIXTRAL | {"model_type": "doge", "is_moe": True}, "make no GEMM"),
        ("", "empty"),
        ("version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (MIXTRAL | {"num_experts_per_tok": 9}, "9 of 8"),
        *((MIXTRAL | {"hidden_size": bad}, "hidden_size must") for bad in (-1, 1.5, 1e12, [1, 2])),
    ],
)
def test_a_bad_config_names_its_file_and_cause(read, config, message):
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        read(config)


@pytest.mark.parametrize(
    "off",
    [{"is_moe": False}, {"is_moe": 0}, {"enable_moe_block": "False"}, {"num_local_experts": "1"}],
)
def test_experts_that_are_switched_off(read, off):
    assert read(MIXTRAL | off) == read(BASE)


@pytest.mark.parametrize(
    "family",
    [
        *("qwen3_moe", "qwen3_vl_moe_text", "deepseek_v3", "ernie4_5_moe", "nemotron_h", "gpt_oss"),
        *("openai_privacy_filter", "switch_transformers", "nllb-moe", "llama", "falcon", "gptj"),
        *("bloom", "mpt", "gpt_neo", "ctrl", "arcee", "bert", "lfm2", "moshi", "recurrent_gemma"),
    ],
)
def test_sizes_are_those_of_the_weights_that_transformers_makes(read, family):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family)
    experts, _, projections, bias = read(config.to_json_string(use_diff=False))
    with torch.device("meta"):
        parameters = dict(transformers.AutoModel.from_config(config).named_parameters())
    part = r"\.experts\." if experts > 1 else r"mlp|ffn|feed_forward|intermediate|\d\.output"
    names = [name for name in parameters if re.search(part, name) and "norm" not in name.lower()]
    layer = re.match(r"\D*\d+\.", names[0])[0]
    own = [name for name in names if name.startswith(layer)]
    weights = sum(parameters[name].numel() for name in own if not name.endswith("bias"))
    assert weights == experts * sum(n * k for n, k in projections.values())
    assert bias == any(name.endswith("bias") for name in own)


def layer_of(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (model,) = find_models(str(tmp_path))
    return [str(job.key) for job in model_jobs(model, [1], "bfloat16")]


@pytest.mark.parametrize("installed", [True, False], ids=["module", "fields"])
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("aria_text", BASE | {"moe_num_experts": "8", "moe_topk": 2, "num_attention_heads": 2}),
        ("llama4_text", MIXTRAL),
    ],
)
def test_transposed_experts(tmp_path, monkeypatch, capsys, family, sizes, installed):
    if installed:
        pytest.importorskip("transformers")
    else:
        monkeypatch.setitem(sys.modules, "transformers", None)
    outer = {"model_type": family.removesuffix("_text")}
    assert layer_of(tmp_path, outer | {"text_config": sizes | {"model_type": family}}) == [
        "group_gemm bfloat16 E=8 N=64 K=64 w=col",
        "group_gemm bfloat16 E=8 N=64 K=32 w=col",
        "fused_moe bfloat16 E=8 top=2 H=64 I=32 w13=col w2=col",
    ]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("config", "layer"),
    [
        ({"model_type": "qwen3_moe"}, "E=128 top=8 H=2048 I=768"),
        # Mixtral has no such field, and ignores it.
        (MIXTRAL | {"model_type": "mixtral", "moe_intermediate_size": 8}, "E=8 top=2 H=64 I=32"),
        (
            {"model_type": "nemotron_h", "moe_latent_size": "64"},
            "E=8 top=2 H=64 I=7688 gating=none",
        ),
        (
            {"model_type": "nemotron_h", "time_step_limit": [0.0, {"__float__": "Infinity"}]},
            "E=8 top=2 H=4096 I=7688 gating=none",
        ),
        (MIXTRAL | {"model_type": "jetmoe"}, "E=8 top=2 H=64 I=32"),  # not its attention's experts
        ({"model_type": "ernie4_5_vl_moe"}, "E=64 top=6 H=2560 I=1536"),
        ({"model_type": "new", "text_config": {"model_type": "olmoe"}}, "E=64 top=8 H=2048 I=2048"),
    ],
)
def test_transformers_module_gives_the_layer(tmp_path, config, layer):
    pytest.importorskip("transformers")
    assert layer_of(tmp_path, config)[-1] == f"fused_moe bfloat16 {layer}"


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({"hidden_size": 256, "moe_hidden_size": 64}, "does not make this model's experts 64 wide"),
        ({"num_local_experts": None, "moe_num_experts": 8}, "does not give this model 8 experts"),
        ({"hidden_act": "unheard_of"}, "cannot build this model (KeyError"),
        ({"vision_config": {"depth": 10**9}}, "depth is over 16384"),
    ],
)
def test_a_model_that_transformers_would_get_wrong(tmp_path, capsys, change, note):
    pytest.importorskip("transformers")
    config = MIXTRAL | {"model_type": "qwen3_moe", "moe_intermediate_size": 32} | change
    config = {name: value for name, value in config.items() if value is not None}
    assert layer_of(tmp_path, config)[-1] == "fused_moe bfloat16 E=8 top=2 H=64 I=32"
    assert note in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "field"), [("mixtral", "hidden_size"), ("switch_transformers", "num_experts")]
)
def test_a_size_that_transformers_would_try_to_build_is_refused(tmp_path, family, field):
    pytest.importorskip("transformers")
    with pytest.raises(ValueError, match=f"{field} must be one whole number"):
        layer_of(tmp_path, BASE | {"model_type": family, field: 2**24})


def test_a_classifiers_labels_are_not_made(tmp_path):
    pytest.importorskip("transformers")
    config = MIXTRAL | {"model_type": "mixtral", "num_labels": 10**9}
    assert layer_of(tmp_path, config)[-1] == "fused_moe bfloat16 E=8 top=2 H=64 I=32"


@pytest.mark.parametrize("family", ["mixtral", "its_own"])
def test_a_models_own_code_is_never_run(tmp_path, capsys, family):
    pytest.importorskip("transformers")
    (tmp_path / "own.py").write_text("raise SystemExit")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    own |= {"_name_or_path": str(tmp_path), "attn_implementation": "flash_attention_2"}
    assert layer_of(tmp_path, MIXTRAL | own | {"model_type": family})[-1].endswith("H=64 I=32")
    assert capsys.readouterr() == ("", "")


def test_hub_ids(monkeypatch, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    (tmp_path / "config.json").write_text(json.dumps(MIXTRAL))

    def download(repo, name):
        if repo != "owner/model":
            raise OSError("404")
        if name == "hf_quant_config.json":
            if not published:
                raise hub.errors.EntryNotFoundError(name)
            (tmp_path / name).write_text(published)
        return tmp_path / name

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner").mkdir()  # as downloading another of their models leaves it
    published = ""
    assert find_models("owner/model") == [Model("owner/model", 8, 2, 64, 32)]
    published = '{"quantization": {"quant_algo": "NVFP4"}}'
    assert find_models("owner/model")[0].scheme == "nvfp4"
    with pytest.raises(ValueError, match="no such folder, and the Hub gave no config: 404"):
        find_models("owner/other")
    with pytest.raises(ValueError, match="No such file"):
        find_models("folder/config.json")


@pytest.mark.parametrize(
    "name", ["modle", "./modle", "/models/modle", "a/b/modle", "models/modle/", "models/modle"]
)
@pytest.mark.parametrize("has_hub", [True, False], ids=["offline", "no huggingface_hub"])
def test_a_mistyped_folder_is_called_one(monkeypatch, tmp_path, name, has_hub):
    if has_hub:
        constants = pytest.importorskip("huggingface_hub.constants")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    else:
        monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=f"^{name}: no such folder") as caught:
        find_models(name)
    assert "connection" not in str(caught.value)
    if name == "models/modle":  # it could be an id, so the Hub's silence is explained too
        assert ("offline mode" if has_hub else "pip install") in str(caught.value)


def test_one_ranks_shapes():
    assert model_jobs(PRESETS["deepseek-v3"], [16], "bfloat16", tp=8, ep=4)[:2] == [
        Job(Key("group_gemm", "bfloat16", 64, 512, 7168), 32, 2),
        Job(Key("group_gemm", "bfloat16", 64, 7168, 256), 32, 2),
    ]
    odd_dense = model_jobs(Model("dense", 1, 1, 64, 34), [3], "float16")[1]
    assert odd_dense == Job(Key("batched_gemm", "float16", 1, 64, 34, alignment=4), 3)


def test_a_bucket_is_tuned_once():
    jobs = in_order(model_jobs(PRESETS["mixtral"], [4, 3, 1], "bfloat16") * 2)
    assert [job.rows for job in jobs] == [2, 8] * 3
    assert [job.key.k for job in jobs[:4]] == [4096, 4096, 14336, 14336]
