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
        (FP8 | {"dequantize": True}, ""),
        (FP8 | {"modules_to_not_convert": ["gate", "model.layers.1.mlp.gate"]}, "fp8_block"),
        (FP8 | {"ignored_layers": ["mlp.experts"]}, ""),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.attn"]}, "mxfp4"),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.mlp"]}, ""),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}}}, "int4-g64"),
        (GPTQ | {"dynamic": {"-:.*experts.*": {}}}, ""),
        (GPTQ | {"dynamic": {"+:.*experts.*": {"group_size": 128}}}, "int4"),
        (OWN, "int4-g32"),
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
    assert schemes(FP8, expert_dtype="fp4") == [("mxfp4", "mxfp4")]
    assert schemes(FP8, {"text_config": CONFIG}, expert_dtype="fp4") == [("mxfp4", "mxfp4")]
    assert schemes(FP8, expert_dtype="fp8") == [("fp8_block", "fp8_block")]
    assert schemes(compressed(INT8), expert_dtype="fp4") == [("int8", "int8")]  # requantised
    with pytest.raises(ValueError, match="expert_dtype='fp6'"):
        schemes(FP8, expert_dtype="fp6")
    config = QuantizationConfig({"quantization_config": FP8, "expert_dtype": "fp4"})
    assert config.format_of("model.layers.0.mlp.experts.0.up_proj") == ("mxfp4", 32)
    assert config.format_of("model.layers.0.mlp.shared_experts.up_proj") == ("fp8_block", 128)


def test_each_combination_that_the_layers_have():
    first_plain = FP8 | {"modules_to_not_convert": ["model.layers.0"]}
    assert schemes(first_plain) == [("", ""), ("fp8_block", "fp8_block")]
    assert schemes(first_plain, first_k_dense_replace=1) == [("fp8_block", "fp8_block")]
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
        ({"quant_method": "awq"}, "quant_method='awq'"),
        ({"bits": 4}, "quant_method=None"),
        ({"quant_method": "fp8"}, "weight_block_size=None"),
        (FP8 | {"weight_block_size": [1, 32]}, "weight_block_size=[1, 32]"),
        (FP8 | {"activation_scheme": "static"}, "activation_scheme='static'"),
        (FP8 | {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4"}, "quant_algo='NVFP4'"),
        (FP8 | {"modules_to_not_convert": "mlp"}, "must be a list of names"),
        (GPTQ | {"desc_act": "true"}, "desc_act=True"),
        (GPTQ | {"bits": 8, "group_size": -1}, "bits=8, group_size=-1"),
        (OWN | {"formats": [*OWN["formats"], {"format": "int8", "group_size": 0}]}, "'int8'"),
        (compressed(), "config_groups={}"),
        (compressed() | {"config_groups": {"W4A16": ["Linear"]}}, "W4A16 must be an object"),
        (compressed(("re:.*attn.*", BLOCKS), ("re:.*experts.*", NVFP4)), "group_size=16"),
        (compressed(INT8 | {"type": "float"}), "type='float', num_bits=8, strategy='channel'"),
        (compressed(INT4 | {"symmetric": "false"}), "symmetric=False"),
        (compressed(INT4 | {"actorder": "group"}), "actorder='group'"),
        (compressed(INT4, ignore=["re:("]), "bad pattern"),
        (compressed(INT4, ignore=["re:.*gate_proj"]), "mixes plain and int4-g32"),
        (compressed(("re:.*novel_block.experts.*", INT4)), "novel_block"),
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
    with pytest.raises(ValueError, match="NVFP4"):
        find_models(str(tmp_path))
    assert find_models(str(tmp_path), ["mxfp4"])[0].scheme == "mxfp4"
