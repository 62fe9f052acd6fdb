"""`load_model`'s arguments, what it logs, and how it meets damaged or unsuitable checkpoints."""

import json
import warnings

import pytest
import torch

transformers = pytest.importorskip("transformers")

from harness.checkpoints import (  # noqa: E402
    HIDDEN,
    WIDTH,
    assert_close_logits,
    logits,
    publish,
    save_tensors,
    small_config,
)
from harness.layouts import E4M3, LAYOUTS  # noqa: E402
from harness.tiny_models import experts_of, seeded_inference  # noqa: E402, F401
from safetensors.torch import load  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from gemm_dispatch.formats import FORMATS  # noqa: E402
from gemm_dispatch.integrations.transformers import load_model, packed, quantize_experts  # noqa: E402

EXPERT, ATTENTION = "model.layers.0.mlp.experts.2.up_proj", "model.layers.0.self_attn.q_proj"
from_config = transformers.AutoModelForCausalLM.from_config


def change_tensors(folder, changes):
    """Each change is None to remove a tensor, a new one, or a function of the old one."""
    tensors = load((folder / "model.safetensors").read_bytes())
    for key, change in changes.items():
        tensors[key] = change(tensors[key]) if callable(change) else change
    save_tensors({key: tensor for key, tensor in tensors.items() if tensor is not None}, folder)


def change_config(folder, **changes):
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | changes))


@pytest.mark.parametrize(
    ("family", "format", "group_size"),
    [
        *(("mixtral", format, None) for format in FORMATS),
        *(("gpt_oss", "mxfp4", None), ("llama4", "int4", 32), ("nemotron_h", "int4", 0)),
        *(("gemma4", "fp8_block", None), ("step3p7", "int8", None), ("qwen3_vl_moe", "fp8", None)),
        ("inkling_mm_model", "int4_zp", 64),  # published with gate and up interleaved
    ],
)
def test_a_format_gives_what_quantize_experts_does(tmp_path, family, format, group_size):
    expected = publish(tmp_path, family, "plain", stacked=True)
    quantize_experts(expected, format, group_size=group_size)
    model = load_model(tmp_path, format=format, group_size=group_size)
    assert packed.layout_of(experts_of(model), "down_proj").format == format
    assert torch.equal(logits(model), logits(expected))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(type(model).from_pretrained(tmp_path / "saved")), logits(model))


def test_a_format_quantises_only_what_is_plain(tmp_path):
    publish(tmp_path, "qwen3_moe", "GPTQ")
    with pytest.raises(ValueError, match="quantised already"):
        load_model(tmp_path, format="int8")
    for expert in range(4):
        name = f"model.layers.0.mlp.experts.{expert}.down_proj"
        gone = {f"{name}.{suffix}": None for suffix in ("qweight", "qzeros", "scales", "g_idx")}
        change_tensors(tmp_path, gone | {f"{name}.weight": torch.randn(256, 128)})
    with pytest.raises(ValueError, match="only some projections"):
        load_model(tmp_path)
    model = load_model(tmp_path, format="int8")
    assert [layout[0] for layout in experts_of(model).packed_layouts.values()] == ["int4", "int8"]
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load_model(tmp_path / "saved")), logits(model))
    with pytest.raises(ValueError, match="quantised already"):
        load_model(tmp_path / "saved", format="int8")


def test_a_format_holds_one_plain_expert_at_a_time(tmp_path):
    publish(tmp_path, "qwen3_moe", "plain", num_experts=16)
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not (function.is_view or result.is_meta):
                sizes.append(result.numel() * result.is_floating_point())
            return result

    with Watch():
        load_model(tmp_path, format="int4")
    assert max(sizes) == 2 * WIDTH * HIDDEN


@pytest.mark.parametrize("options", [{}, {"format": "int4"}], ids=str)
def test_a_layer_goes_to_disk(tmp_path, options):
    pytest.importorskip("accelerate")
    publish(tmp_path, "qwen3_moe", "plain" if options else "AWQ", dense=None if options else "AWQ")
    places = {"model.layers.0": "disk"}
    places |= dict.fromkeys(
        ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu"
    )
    model = load_model(tmp_path, device_map=places, offload_folder=tmp_path / "offload", **options)
    assert torch.equal(logits(model), logits(load_model(tmp_path, **options)))
    assert experts_of(model).down_proj.is_meta


def test_an_automatic_device_map_counts_packed_bytes(tmp_path):
    pytest.importorskip("accelerate")
    plain = publish(tmp_path, "qwen3_moe", "plain", num_experts=16)
    room = {"cpu": plain.get_memory_footprint() * 3 // 4}
    model = load_model(tmp_path, format="int4", device_map="auto", max_memory=room)
    assert not any(parameter.is_meta for parameter in model.parameters())


def test_other_arguments_reach_the_config_and_the_class(tmp_path):
    reference = publish(tmp_path, "qwen3_5_moe", "GPTQ", dense="GPTQ")
    model = load_model(
        tmp_path, model_class=transformers.AutoModelForCausalLM, attn_implementation="eager"
    )
    assert type(model).__name__ == "Qwen3_5MoeForCausalLM"
    assert model.config._attn_implementation == "eager"
    assert_close_logits(model, reference, 1e-4)
    publish(tmp_path, "qwen3_moe", "GPTQ")
    assert load_model(tmp_path, num_experts_per_tok=3).config.num_experts_per_tok == 3


def test_a_loaded_model_generates_casts_and_compiles(tmp_path):
    reference, prompt = (
        publish(tmp_path, "qwen3_moe", "AWQ", dense="AWQ"),
        torch.tensor([[3, 4, 5]]),
    )
    model, options = load_model(tmp_path), {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(prompt, **options), reference.generate(prompt, **options))
    linear, x = model.get_submodule(ATTENTION), torch.randn(3, 256)
    assert torch.equal(torch.compile(linear, backend="aot_eager", fullgraph=True)(x), linear(x))
    assert_close_logits(model.half(), reference, 0.01)
    assert linear.weight.dtype == torch.float16


def test_saving_over_the_source(tmp_path):
    publish(tmp_path, "qwen3_moe", "ModelOpt NVFP4", dense="ModelOpt NVFP4")
    model = load_model(tmp_path)
    expected = logits(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load_model(tmp_path)), expected)


def test_a_loose_list_of_plain_layers_does_not_hide_quantised_ones(tmp_path):
    reference = publish(tmp_path, "qwen3_moe", "AWQ")
    stated = LAYOUTS["AWQ"].stated | {"modules_to_not_convert": [".*gate"]}
    change_config(tmp_path, quantization_config=stated)
    assert_close_logits(load_model(tmp_path), reference, 1e-4)


@pytest.mark.parametrize(
    ("family", "layout", "said"),
    [
        ("qwen3_moe", "ModelOpt FP8", "get dynamic scales"),
        ("qwen3_moe", "ModelOpt NVFP4", "stay in 16 bits"),
        ("deepseek_v4", "DeepSeek's FP8", "dequantising 1 weight(s)"),
        ("qwen3_moe", "FP8 blocks", None),
    ],
)
def test_what_differs_from_the_checkpoint_is_logged_once(tmp_path, caplog, family, layout, said):
    publish(tmp_path, family, layout, dense=layout)
    logits(load_model(tmp_path))
    lines = [record.getMessage() for record in caplog.records if record.name == "gemm_dispatch"]
    assert [said in line for line in lines] == [True] * bool(said)


@pytest.mark.parametrize(
    ("layout", "suffix", "idle"),
    [
        ("GPTQ", "qzeros", lambda t: t + 0x11111111),
        ("compressed W4A16", "weight_zero_point", torch.zeros(WIDTH, 8, dtype=torch.int8)),
        ("compressed FP8 channels", "weight_zero_point", torch.zeros(WIDTH, 1, dtype=E4M3)),
    ],
)
def test_zero_points_that_change_nothing_are_taken(tmp_path, layout, suffix, idle):
    publish(tmp_path, "qwen3_moe", layout)
    expected = logits(load_model(tmp_path, quantization_config=None))
    change_tensors(tmp_path, everywhere(suffix, idle))
    assert torch.equal(logits(load_model(tmp_path)), expected)


def everywhere(suffix, change):
    return {f"{EXPERT.replace('.2.', f'.{e}.')}.{suffix}": change for e in range(4)}


DAMAGE = [
    ("plain", {f"{EXPERT}.weight": None}, rf"4 experts, and needs {EXPERT}\.weight"),
    ("plain", {f"{EXPERT}.weight": lambda t: t[1:]}, rf"{EXPERT}\.weight is F32 \[127, 256\]"),
    ("plain", everywhere("weight", None), r"lacks .*experts\.up_proj"),
    ("plain", {f"{ATTENTION}.weight": None}, rf"lacks {ATTENTION}\.weight"),
    ("plain", {f"{ATTENTION}.weight": lambda t: t[1:]}, rf"{ATTENTION}\.weight must have shape"),
    ("plain", {f"{EXPERT}.weight_scale": torch.ones(1)}, "is not quantised, yet"),
    (
        "plain",
        {f"{EXPERT[:-9]}4.up_proj.weight": torch.ones(128, 256)},
        r"no place for .*\.4\.up_proj",
    ),
    ("FP8 blocks", {f"{EXPERT}.weight_scale_inv": None}, rf"lacks the scales of {EXPERT}\.weight"),
    ("FP8 blocks", {f"{ATTENTION}.weight_scale_inv": None}, f"lacks the scales of {ATTENTION}"),
    (
        "FP8 blocks",
        everywhere("weight_scale_inv", lambda t: t[:, :1]),
        r"0\.up_proj .* scales must have",
    ),
    (
        "FP8 blocks",
        {f"{ATTENTION}.weight": lambda t: t[:, 1:]},
        f"cannot read {ATTENTION} as fp8_block",
    ),
    (
        "FP8 tensors",
        {f"{ATTENTION}.weight_scale_inv": torch.ones(1, 2)},
        f"cannot read {ATTENTION}",
    ),
    (
        "compressed FP8 channels",
        everywhere("weight_scale", lambda t: t[:64]),
        r"128 rows, .*\[64, 1\]",
    ),
    ("AWQ", {f"{EXPERT}.qzeros": None}, f"lacks the zero points of {EXPERT}"),
    ("AWQ", {f"{EXPERT}.qweight": None}, f"needs {EXPERT}.qweight"),
    ("AWQ", {f"{ATTENTION}.qweight": None}, f"lacks {ATTENTION}"),
    ("GPTQ", {f"{EXPERT}.g_idx": lambda t: t.flip(0)}, f"{EXPERT} .* act-order"),
    ("GPTQ", {f"{EXPERT}.bias": lambda t: t + 1}, f"no place for {EXPERT}.bias"),
    ("GPTQ", {f"{EXPERT}.qzeros": lambda t: t + 1}, f"{EXPERT} .* has zero points, but"),
    (
        "compressed W8A8",
        {f"{ATTENTION}.weight_zero_point": torch.ones(256, 1, dtype=torch.int8)},
        f"{ATTENTION} .* has zero points, but",
    ),
    ("ModelOpt FP8", {f"{EXPERT}.weight_scale_2": torch.ones(())}, "apply .*weight_scale_2"),
    ("ModelOpt NVFP4", {f"{EXPERT}.weight_scale_2": None}, f"lacks the global scales of {EXPERT}"),
    ("ModelOpt NVFP4", {f"{EXPERT}.pre_quant_scale": torch.ones(256)}, "pre_quant_scale"),
]


@pytest.mark.parametrize(("layout", "changes", "message"), DAMAGE)
def test_a_damaged_tensor_is_named(tmp_path, layout, changes, message):
    publish(tmp_path, "qwen3_moe", layout, dense=layout)
    change_tensors(tmp_path, changes)
    # Later releases of transformers report a plain tensor of the wrong shape themselves.
    with pytest.raises((ValueError, RuntimeError), match=f"{message}|ignore_mismatched_sizes"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "change"),
    [
        ("blocks", None),
        ("scales", None),
        ("bias", None),
        ("blocks", lambda t: t[:3]),
        ("scales", lambda t: t[:3]),
        ("scales", lambda t: t[:1]),
    ],
)
def test_a_damaged_stack_is_named(tmp_path, suffix, change):
    publish(tmp_path, "gpt_oss", "gpt-oss's MXFP4", stacked=True)
    change_tensors(tmp_path, {f"model.layers.0.mlp.experts.down_proj_{suffix}": change})
    with pytest.raises(ValueError, match=r"model\.layers\.0\.mlp\.experts\.down_proj"):
        load_model(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "hf_quant_config.json", "model.safetensors"])
def test_a_truncated_or_missing_file_is_named(tmp_path, name):
    publish(tmp_path, "qwen3_moe", "ModelOpt FP8")
    change_config(tmp_path, dtype=None)  # so transformers opens the weights first
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: len(content) // 2])
    with pytest.raises((OSError, ValueError), match=name):
        load_model(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises((OSError, ValueError), match=name):
        load_model(tmp_path)


def test_a_damaged_shard_or_index_is_named(tmp_path):
    publish(tmp_path, "qwen3_moe", "plain").save_pretrained(
        folder := tmp_path / "shards", max_shard_size="1MB"
    )
    shard, index = sorted(folder.glob("*.safetensors"))[1], folder / "model.safetensors.index.json"
    assert packed.is_packed(experts_of(load_model(folder, format="int4")))
    for damage in (lambda: shard.write_bytes(shard.read_bytes()[:-1]), shard.unlink):
        damage()
        with pytest.raises((OSError, ValueError), match=shard.name):
            load_model(folder)
    index.write_text(index.read_text()[:50])
    with pytest.raises(ValueError, match=r"index of .* is not valid JSON"):
        load_model(folder)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"desc_act": True}, "desc_act=True"),
        ({"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
        ({"group_size": 64}, "scales must have shape"),
    ],
)
def test_a_scheme_that_cannot_run_is_refused_at_load(tmp_path, stated, message):
    publish(tmp_path, "qwen3_moe", "GPTQ")
    change_config(tmp_path, quantization_config=LAYOUTS["GPTQ"].stated | stated)
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)


def test_a_mistyped_folder_is_called_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (
        tmp_path / "modle",
        "./modle",
        "~/modle",
        "a/b/modle",
        "modle/",
        "modle",
        "my/modle",
    ):
        with pytest.raises(OSError, match=f"{name}: no such folder") as raised:
            load_model(name, local_files_only=True)
        assert "connection" not in str(raised.value)
    (tmp_path / "config.json").touch()
    with pytest.raises(NotADirectoryError, match="pass the folder"):
        load_model("config.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int3"}, "format must be one of"),
        ({"use_kernels": True}, "to another library"),
        ({"group_size": 32}, "needs a format"),
        ({"experts_implementation": "eager"}, "only experts_implementation"),
        ({"ignore_mismatched_sizes": True}, "does not take ignore_mismatched_sizes"),
        ({"format": "int4", "tp_plan": "auto"}, "cannot shard"),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    small_config("gpt_oss").save_pretrained(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        load_model(tmp_path, **options)


@pytest.mark.filterwarnings("ignore:experts_implementation")
@pytest.mark.parametrize(
    ("family", "message"), [("llama", "no routed experts"), ("jetmoe", "JetMoeParallelExperts")]
)
def test_a_model_that_would_not_use_us_is_refused(tmp_path, family, message):
    from_config(small_config(family)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)


def test_from_pretrained_says_where_it_will_not_run_packed_experts():
    with pytest.warns(UserWarning, match="does not reach JetMoeParallelExperts"):
        from_config(small_config("jetmoe"), experts_implementation="gemm_dispatch")
    config = small_config("qwen3_moe")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        from_config(config, experts_implementation="gemm_dispatch")
    for stated, said in (
        (transformers.Mxfp4Config(), r"cannot run mxfp4 experts packed .*load_model can"),
        (LAYOUTS["compressed W4A16"].stated, "cannot run compressed-tensors experts packed"),
        (transformers.FineGrainedFP8Config(weight_block_size=(64, 64)), r"not run .*\[64, 64\]"),
        (transformers.FbgemmFp8Config(), "not run this model: .* quant_method='fbgemm_fp8'"),
        (transformers.FineGrainedFP8Config("static"), "get dynamic scales"),
    ):
        config.quantization_config = stated
        with pytest.warns(UserWarning, match=said):
            from_config(config, experts_implementation="gemm_dispatch")
