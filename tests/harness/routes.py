"""Routers' logits, and `route` in float64."""

import math

import torch

from gemm_dispatch.backends.steps.route import MAX_EXPERTS

INF, NAN = math.inf, math.nan


DEEPSEEK = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}


SCORES = {
    "softmax": lambda logits: logits.softmax(dim=1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits, threshold=50).sqrt(),
}


RULES = {
    "mixtral": (8, 2, False, {}),
    "qwen": (60, 4, False, {"renormalize": False}),
    "sigmoid": (129, 8, False, {"scoring": "sigmoid", "renormalize": False, "scale": 0.5}),
    "deepseek_v2": (160, 6, False, {"groups": 8, "top_groups": 3, "renormalize": False}),
    "deepseek_v3": (256, 8, True, DEEPSEEK),
    "deepseek_v4": (256, 6, True, {"scoring": "sqrtsoftplus", "scale": 1.5}),
    "softplus": (40, 6, False, {"scoring": "sqrtsoftplus", "renormalize": False}),
    "biased_softmax": (33, 5, True, {}),
    "one_expert": (1, 1, False, {}),
    "every_expert": (70, 70, False, {}),
    "whole_groups": (24, 12, True, DEEPSEEK),
    "groups_of_one": (40, 3, True, {"groups": 40, "top_groups": 35}),
    "largest": (MAX_EXPERTS, 40, False, {"groups": MAX_EXPERTS, "top_groups": 50}),
    "past_the_kernel": (MAX_EXPERTS + 1, 3, False, {}),
}


def best(keys, among, count):
    return sorted(among, key=lambda i: (INF if math.isnan(keys[i]) else -keys[i], i))[:count]


def reference(
    logits, top_k, bias, scoring="softmax", renormalize=True, groups=1, top_groups=1, scale=1
):
    logits = logits.double()
    scores = SCORES[scoring](logits)
    size, ids = logits.shape[1] // groups, []
    members = [range(group * size, (group + 1) * size) for group in range(groups)]
    for row in (logits if bias is None else scores + bias.double()).tolist():
        keys = [-INF if math.isnan(key) else key for key in row]
        leaders = [best(keys, group, 1 if bias is None else 2) for group in members]
        kept = best([sum(keys[e] for e in group) for group in leaders], range(groups), top_groups)
        ids.append(best(keys, [e for group in kept for e in members[group]], top_k))
    ids = torch.tensor(ids)
    weights = scores.gather(1, ids)
    if renormalize:
        total = weights.sum(dim=1, keepdim=True)
        weights = torch.where(total == 0, weights, weights / total)
    return weights * scale, ids


def case(name, tokens, dtype=torch.float32):
    experts, top_k, has_bias, options = RULES[name]
    bias = torch.randn(experts) / 4 if has_bias else None
    return (2 * torch.randn(tokens, experts)).to(dtype), top_k, bias, options


def assert_routes(result, logits, top_k, bias, options):
    weights, ids = reference(logits.cpu(), top_k, bias if bias is None else bias.cpu(), **options)
    assert (result[0].dtype, result[1].dtype) == (torch.float32, torch.int32)
    assert result[1].tolist() == ids.tolist()
    torch.testing.assert_close(
        result[0].cpu().double(), weights, rtol=1e-5, atol=1e-12, equal_nan=True
    )
