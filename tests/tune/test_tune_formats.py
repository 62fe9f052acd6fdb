"""From a config's quantisation to the formats that get tuned."""

import json

import pytest

from gemm_dispatch.quant.config import QuantizationConfig
from gemm_dispatch.tune.cli import main
from gemm_dispatch.tune.jobs.model_config import find_models, models_from_config
from gemm_dispatch.tune.jobs.models import model_jobs

DENSE = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 12}
CONFIG = DENSE | {"num_experts": 4, "num_experts_per_tok": 2}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
OWN = {"quant_method": "gemm_dispatch", "formats": [{"format": "int4", "group_size": 32}]}
BLOCKS = {"type": "float", "num_bits": 8, "block_structure": [128, 128]}
INT8 = {"type": "int", "num_bits": 8, "strategy": "channel"}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
MXFP4 = INT4 | {"type": "float"}
NVFP4 = MXFP4 | {"strategy": "tensor_group", "group_size": 16}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "GEMM"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MIXED = MODELOPT | {"quant_algo": "MIXED_PRECISION"}


def compressed(*groups, ignore=()):
    """Each group is its weights, or its one target and its weights."""
    pairs = [group if isinstance(group, tuple) else ("Linear", group) for group in groups]
    named = {f"group_{i}": {"targets": [t], "weights": w} for i, (t, w) in enumerate(pairs)}
    return {"quant_method": "compressed-tensors", "config_groups": named, "ignore": list(ignore)}


def schemes(method, config=CONFIG, **fields):
    models = models_from_config("", config | {"quantization_config": method} | fields)
    return [tuple(model.schemes.values()) for model in models]


@pytest.mark.parametrize(
    ("method", "scheme"),
    [
        (None, ""),
        (FP8, "fp8_block"),
        (FP8 | {"weight_block_size": ["128", "128.0"]}, "fp8_block"),
        *((FP8 | {"dequantize": yes}, "") for yes in (True, 1, "True")),
        (FP8 | {"checksum": "9" * 5000}, "fp8_block"),
        (FP8 | {"modules_to_not_convert": ["gate", "model.layers.1.mlp.gate"]}, "fp8_block"),
        (FP8 | {"ignored_layers": ["mlp.experts"]}, ""),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.attn"]}, "mxfp4"),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.mlp"]}, ""),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}}}, "int4-g64"),
        (GPTQ | {"dynamic": {"-:.*experts.*": {}}}, ""),
        (GPTQ | {"dynamic": {"+:.*experts.*": {"group_size": 128}}}, "int4"),
        (GPTQ | {"sym": False}, "int4_zp-g64"),
        (GPTQ | {"group_size": -1, "desc_act": True}, "int4"),
        (GPTQ | {"desc_act": True, "static_groups": True}, "int4-g64"),
        (
            GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"], ["mlp.experts"]]},
            "int4-g64",
        ),
        (GPTQ | {"modules_in_block_to_quantize": ["self_attn.q_proj"]}, ""),
        (AWQ, "int4_zp"),
        ({"quant_method": "awq", "w_bit": 4, "q_group_size": 32}, "int4_zp-g32"),
        (AWQ | {"modules_to_not_convert": ["mlp.experts"]}, ""),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "fp8"),
        (FP8 | {"scale_fmt": "ue8m0"}, "fp8_block"),
        (MODELOPT | {"ignore": ["*.self_attn*", "*.mlp.gate", "*.shared_expert*"]}, "nvfp4"),
        (MODELOPT | {"exclude_modules": ["model.layers.*.mlp*"]}, ""),
        ({"quant_method": "modelopt", "quantization": {"quant_algo": "fp8"}}, "fp8"),
        (MIXED | {"quantized_layers": {"mixer.experts": {"quant_algo": "FP8"}}}, "fp8"),
        (MIXED | {"quantized_layers": {"mixer.in_proj": {"quant_algo": "FP8"}}}, ""),
        (FP8 | {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4"}, "nvfp4"),
        (OWN, "int4-g32"),
        (compressed(INT8 | {"type": "float"}), "fp8"),
        (compressed(INT4 | {"symmetric": "false"}), "int4_zp-g32"),
        (compressed(INT8 | {"num_bits": 4}), "int4"),
        (compressed(("re:.*attn.*", BLOCKS), ("re:.*experts.*", NVFP4)), "nvfp4"),
        (compressed(BLOCKS), "fp8_block"),
        (compressed(INT8), "int8"),
        (compressed(INT4 | {"actorder": "weight"}), "int4-g32"),
        (compressed(INT4 | {"num_bits": "4", "group_size": "128"}), "int4"),
        (compressed(MXFP4), "mxfp4"),
        (compressed(("re:.*attn.*", BLOCKS), ("re:.*ffn.*(gate|up|down)_proj$", MXFP4)), "mxfp4"),
        (compressed(NVFP4, (r"re:.*block_sparse_moe\.experts\.\d+\.w[123]$", INT4)), "int4-g32"),
        (compressed(("re:.*attn.*", NVFP4), ("re:.*shared_experts.*", INT8)), ""),
        (compressed(("GptOssExperts", MXFP4)), "mxfp4"),
        (compressed(INT8, ignore=["re:.*experts.*"]), ""),
        (compressed(INT8, ignore=["re:.*shared_experts.*", "re:.*mlp.gate$", "lm_head"]), "int8"),
        (compressed(INT8, ignore=[r"re:^(?!.*mlp\.experts).*"]), "int8"),
    ],
)
def test_a_config_names_its_experts_format(method, scheme):
    assert schemes(method) == [(scheme, scheme)]
    assert schemes(method, {"text_config": CONFIG}) == [(scheme, scheme)]


def test_expert_dtype():
    assert schemes(FP8, expert_dtype="fp4") == [("mxfp4_fp8",) * 2]
    assert schemes(FP8, {"text_config": CONFIG}, expert_dtype="fp4") == [("mxfp4_fp8",) * 2]
    assert schemes(FP8, expert_dtype="fp8") == [("fp8_block", "fp8_block")]
    assert schemes(compressed(INT8), expert_dtype="fp4") == [("int8", "int8")]  # requantised
    with pytest.raises(ValueError, match="expert_dtype='fp6'"):
        schemes(FP8, expert_dtype="fp6")
    config = QuantizationConfig({"quantization_config": FP8, "expert_dtype": "fp4"})
    assert config.format_of("model.layers.0.mlp.experts.0.up_proj")[:2] == ("mxfp4_fp8", 32)
    assert config.format_of("model.layers.0.mlp.shared_experts.up_proj").name == "fp8_block"


def read(method, name="model.layers.0.mlp.experts.0.up_proj"):
    return QuantizationConfig({"quantization_config": method}).format_of(name)


def test_what_modelopt_left_keeps_the_format_that_it_started_from():
    method = FP8 | {"quant_algo": "NVFP4", "ignore": ["*.attn.*"]}
    assert (read(method).name, read(method, "layers.0.attn.wq_a").name) == ("nvfp4", "fp8_block")


def test_what_tuning_does_not_tell_apart():
    assert read(FP8 | {"scale_fmt": "ue8m0"}).name == "fp8_block_ue8m0"
    assert read(GPTQ | {"group_size": -1})[:2] == ("int4", 0)
    assert read(compressed(INT8 | {"num_bits": 4}))[:2] == ("int4", 0)
    methods = FP8, GPTQ, GPTQ | {"checkpoint_format": "gptq_v2"}, AWQ
    assert [read(method).layout for method in methods] == [None, "gptq", "gptq_v2", "awq"]


def test_activations_that_we_treat_otherwise_get_a_remark():
    assert "dynamic scales" in read(MODELOPT | {"quant_algo": "FP8"}).remark
    assert "stay in 16 bits" in read(MODELOPT).remark
    assert "quantised to 8 bits" in read(compressed(INT8)).remark
    alike = FP8, AWQ, OWN, MODELOPT | {"quant_algo": "W4A16_NVFP4"}
    assert [read(method).remark for method in alike] == [None] * 4


def test_each_combination_that_the_layers_have():
    first_plain = FP8 | {"modules_to_not_convert": ["model.layers.0"]}
    assert schemes(first_plain) == [("", ""), ("fp8_block", "fp8_block")]
    for one in (1, 1.0):
        assert schemes(first_plain, first_k_dense_replace=one) == [("fp8_block", "fp8_block")]
    assert schemes(compressed(INT8, ignore=["re:.*experts.*"]), DENSE) == [("int8", "int8")]
    assert schemes(compressed(INT8, ignore=["re:.*down_proj"]), DENSE) == [("int8", "")]

    method = compressed(INT4, ("re:.*down_proj$", INT8))
    (model,) = models_from_config("", CONFIG | {"quantization_config": method})
    assert [str(job.key) for job in model_jobs(model, [1], "bfloat16")] == [
        "group_gemm bfloat16 E=4 N=64 K=64 w:int4-g32",
        "group_gemm bfloat16 E=4 N=64 K=32 x:int8 w:int8",
        "fused_moe bfloat16 E=4 top=2 H=64 I=32 w13:int4-g32 w2:int8",
    ]


@pytest.mark.parametrize(
    ("method", "named"),
    [
        ("awq", "must be an object, got 'awq'"),
        ({"bits": 4}, "quant_method=None"),
        ({"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
        (AWQ | {"version": "gemv"}, "version='gemv'"),
        (AWQ | {"group_size": 16}, "group_size=16"),
        (GPTQ | {"bits": 8}, "bits=8"),
        (GPTQ | {"sym": "no"}, "sym must be true or false, got 'no'"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        (MODELOPT | {"quant_algo": "W4A8_AWQ"}, "quant_algo='W4A8_AWQ'"),
        (MODELOPT | {"group_size": 32}, "group_size=32"),
        (MIXED, "quantized_layers=None"),
        (compressed(INT8 | {"symmetric": False}), "strategy='channel', symmetric=False"),
        (compressed(INT4) | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (compressed(INT4) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (FP8 | {"weight_block_size": [1, 32]}, "weight_block_size=[1, 32]"),
        (FP8 | {"modules_to_not_convert": "mlp"}, "must be a list of names"),
        (GPTQ | {"desc_act": "true"}, "desc_act=True"),
        (OWN | {"formats": [*OWN["formats"], {"format": "int8", "group_size": 0}]}, "'int8'"),
        (compressed(), "config_groups={}"),
        (compressed() | {"config_groups": {"W4A16": ["Linear"]}}, "W4A16 must be an object"),
        (compressed(INT4 | {"actorder": "group"}), "actorder='group'"),
        (compressed(INT4 | {"actorder": "GROUP"}), "actorder='GROUP'"),
        (GPTQ | {"group_size": False}, "group_size=False"),
        (FP8 | {"dequantize": "yes"}, "dequantize must be true or false, got 'yes'"),
        (compressed(ignore=["Linear"]) | {"config_groups": {"W4": "x"}}, "W4 must be an object"),
        *(
            (compressed(INT4, ignore=[f"re:{pattern}"]), "bad pattern")
            for pattern in ("(", "(?a)(?u)", "a{99999999999999999999}", "(" * 2000 + ")" * 2000)
        ),
        (compressed(INT4, ignore=["re:.*gate_proj"]), "mixes plain and int4-g32"),
        (compressed(("re:.*novel_block.experts.*", INT4)), "novel_block"),
        (compressed(("linear", INT4)), 'target "linear" fits nothing'),
        (compressed((" Linear ", INT4)), 'target " Linear " fits nothing'),
    ],
)
def test_what_cannot_be_read_is_named_unless_a_format_is_given(tmp_path, capsys, method, named):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": method}))
    assert main(["--model", str(tmp_path)]) == 2
    err = capsys.readouterr().err
    assert named in err and "config.json" in err and "--format" in err
    assert [model.scheme for model in find_models(str(tmp_path), ["int8", ""])] == ["int8", ""]


def test_a_format_stated_only_beside_the_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert find_models(str(tmp_path))[0].scheme == "nvfp4"
    assert find_models(str(tmp_path), ["mxfp4"])[0].scheme == "mxfp4"
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": null}}')
    assert find_models(str(tmp_path))[0].scheme == ""
    (tmp_path / "hf_quant_config.json").write_text('{"quantisation": {"quant_algo": "NVFP4"}}')
    with pytest.raises(ValueError, match=r"hf_quant_config\.json must have a quant_algo"):
        find_models(str(tmp_path))


@pytest.mark.parametrize(
    ("weights", "inputs", "scheme"),
    [
        (INT4, {"type": "float", "num_bits": 8}, "int4_fp8-g32"),
        (MXFP4, {"type": "float", "num_bits": 8}, "mxfp4_fp8"),
        (INT4, {"type": "int", "num_bits": 8}, "int4-g32"),
        (MXFP4, {"type": "float", "num_bits": 4}, "mxfp4"),
        (INT4 | {"symmetric": False}, {"type": "float", "num_bits": 8}, "int4_zp-g32"),
    ],
)
def test_four_bit_weights_get_fp8_activations_only_if_those_are_asked_for(weights, inputs, scheme):
    method = compressed(weights)
    method["config_groups"]["group_0"]["input_activations"] = inputs | {"dynamic": True}
    assert schemes(method) == [(scheme, scheme)]
