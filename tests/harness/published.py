"""Experts as each kind of checkpoint holds them, beside the same weights as we hold them."""

import torch

from gemm_dispatch import QuantizedTensor, quantize

_DENSE = ["lm_head", r"re:.*self_attn.*", r"re:.*mlp.gate$", r"re:.*shared_expert.*"]


def compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"format": format, "config_groups": {"experts": group}, "ignore": _DENSE}
    return {"quant_method": "compressed-tensors", **config}


def int4(**changes):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64}
    return compressed("pack-quantized", weights | changes)


_FLOAT8, _INT8 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 8}
_OTHERS = [f"self_attn.{name}_proj" for name in "qkvo"] + ["mlp.gate", "mlp.shared_expert_gate"]
_OTHERS += [f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "gate_up", "down")]
CONFIGS = {
    "bf16": None,
    "fp8": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "ignored_layers": [f"model.layers.0.{name}" for name in _OTHERS],
    },
    "compressed fp8": compressed(
        "float-quantized",
        _FLOAT8 | {"strategy": "block", "block_structure": [128, 128]},
        _FLOAT8 | {"strategy": "group", "group_size": 128, "dynamic": True},
    ),
    "int8": compressed(
        "int-quantized",
        _INT8 | {"strategy": "channel"},
        _INT8 | {"strategy": "token", "dynamic": True},
    ),
    "int4": int4(),
    "gptq": {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": 128,
        "sym": True,
        "desc_act": False,
        "dynamic": {r"-:.*self_attn.*": {}, r"-:.*mlp\.gate$": {}, r"-:.*shared_expert.*": {}},
    },
    "gpt-oss": {"quant_method": "gpt_oss_mxfp4"},
}


def publish(kind, weights):
    """A checkpoint's tensors for `weights[..., N, K]`, by suffix; and what they stand for.

    4-bit ones are random, at about the size of `weights`.
    """
    *rows, k = weights.shape
    size, generator = (
        weights.float().std(),
        torch.Generator().manual_seed(int(weights.view(torch.int16).sum())),
    )
    if kind == "bf16":
        return {"weight": weights}, weights
    if kind in ("fp8", "compressed fp8", "int8"):
        ours = quantize(weights, "int8" if kind == "int8" else "fp8_block")
        scales = "weight_scale_inv" if kind == "fp8" else "weight_scale"
        return {"weight": ours.values, scales: ours.scales}, ours

    low, high = torch.randint(1, 16, (2, *rows, k // 2), dtype=torch.uint8, generator=generator)
    pairs = low + 16 * high
    if kind == "gpt-oss":
        noise = torch.randint(2, (*rows, k // 32), generator=generator)
        scales = (125 + size.log2() + noise).to(torch.uint8)
        ours = QuantizedTensor.from_checkpoint("mxfp4", pairs, scales, dtype=weights.dtype)
        return {"weight": pairs, "weight_scale": scales}, ours
    words, group_size = pairs.view(torch.int32), 64 if kind == "int4" else 128
    scales = ((torch.rand(*rows, k // group_size, generator=generator) + 1) * size / 6).to(
        weights.dtype
    )
    ours = QuantizedTensor.from_checkpoint("int4", words, scales)
    if kind == "int4":
        return {"weight_packed": words, "weight_scale": scales}, ours
    sevens = torch.full((*rows[:-1], k // group_size, rows[-1] // 8), 0x77777777, dtype=torch.int32)
    return {"qweight": words.mT, "scales": scales.mT, "qzeros": sevens}, ours


def expert_tensors(kind, w13, w2):
    """By name under a layer's `experts`, with gate and up apart; and the two as we hold them."""
    (both, our_w13), (down, our_w2), tensors = publish(kind, w13), publish(kind, w2), {}
    for suffix in both:
        gate, up = both[suffix].chunk(2, dim=-1 if kind == "gptq" else 1)
        for name, stacked in (("gate", gate), ("up", up), ("down", down[suffix])):
            for expert, tensor in enumerate(stacked):
                tensors[f"{expert}.{name}_proj.{suffix}"] = tensor.clone().contiguous()
    return tensors, our_w13, our_w2
