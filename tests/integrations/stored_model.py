"""The model in data/model_*.pt, whose pickles name these classes and none of transformers'."""

import types

import torch
from torch import nn
from transformers.integrations.moe import use_experts_implementation

VOCABULARY, EXPERTS, HIDDEN, WIDTH = 8, 2, 136, 12
TOKENS = torch.arange(VOCABULARY)
CASES = {
    "fp8_block": ("fp8_block", None),
    "int8": ("int8", None),
    "int4_128": ("int4", 128),
    "int4_32": ("int4", 32),
    "mxfp4": ("mxfp4", None),
}
NEW_IN_0_2 = {
    **{name: (name, None) for name in ("fp8", "fp8_block_ue8m0", "nvfp4", "mxfp4_fp8")},
    "int4_0": ("int4", 0),
    "int4_zp_64": ("int4_zp", 64),
    "int4_fp8_128": ("int4_fp8", 128),
}
BY_RELEASE = {"0.1.0": CASES, "0.2.0": CASES | NEW_IN_0_2}


@use_experts_implementation(has_bias=True)
class Experts(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.act_fn = nn.SiLU()
        for name, n, k in (("gate_up_proj", 2 * WIDTH, HIDDEN), ("down_proj", HIDDEN, WIDTH)):
            setattr(self, name, nn.Parameter(torch.randn(EXPERTS, n, k) / k**0.5))
            setattr(self, f"{name}_bias", nn.Parameter(torch.randn(EXPERTS, n) / 10))


class Model(nn.Module):
    """Its layers stand side by side, so that each one's logits can be told apart."""

    def __init__(self, layers=1):
        super().__init__()
        config = types.SimpleNamespace(_experts_implementation="eager")
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.layers = nn.ModuleList(Experts(config) for _ in range(layers))

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        weights, ids = hidden[:, :EXPERTS].softmax(dim=1).topk(EXPERTS)
        results = [experts(hidden, ids, weights) for experts in self.layers]
        return torch.stack(results) @ self.embedding.weight.T
