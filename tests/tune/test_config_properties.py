"""A model's config and its quantisation, retyped or with any one field wrong."""

import copy
import json
import sys

import pytest
from harness.examples import seeded
from hypothesis import given
from hypothesis import strategies as st

from gemm_dispatch.tune.jobs.model_config import find_models
from gemm_dispatch.tune.jobs.models import model_jobs

SIZES = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
LAYERS = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "mlp_bias": True, "is_moe": True}
FIRST_PLAIN = {"modules_to_not_convert": ["model.layers.0"], "dequantize": False}
INT4 = {"type": "int", "num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "weight"}
METHODS = [
    FIRST_PLAIN | {"quant_method": "fp8", "weight_block_size": [128, 128]},
    FIRST_PLAIN | {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True},
    {"quant_method": "gptq", "bits": 4, "sym": False, "dynamic": {".*": {"group_size": 32}}},
    {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"*.experts": {"quant_algo": "FP8"}}},
    *(
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
            "ignore": [ignored],
        }
        for ignored in ("lm_head", "re:.*experts.*")
    ),
]
configs = st.sampled_from([SIZES | LAYERS | {"quantization_config": each} for each in METHODS])
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("re:(.*{9}1x", max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "config.json"

    def models(config):
        path.write_text(json.dumps(config))
        return find_models(str(path))

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        yield models


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@seeded
@given(configs, st.data())
def test_any_spelling_of_its_numbers_and_switches_gives_the_same_model(read, config, data):
    retyped = json.loads(json.dumps(config))
    for node, key in places(retyped):
        if isinstance(value := node[key], int):
            spellings = [value, int(value), float(value), str(value), f" {json.dumps(value)} "]
            node[key] = data.draw(st.sampled_from(spellings))
    assert read(retyped) == read(config)


@seeded
@given(configs, json_values, st.data())
def test_any_wrong_value_is_refused_or_gives_a_model_to_tune(read, config, value, data):
    config = copy.deepcopy(config)
    node, key = data.draw(st.sampled_from(list(places(config))))
    node[key] = value
    try:
        models = read(config)
    except ValueError as error:
        assert "config.json: " in str(error) and len(str(error)) < 1000
    else:
        assert models and all(model_jobs(model, [1], "bfloat16") for model in models)
