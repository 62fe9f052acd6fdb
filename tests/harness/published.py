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
_PLAIN_LAYERS = [f"model.layers.0.{name}" for name in _OTHERS]
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": _PLAIN_LAYERS}
_MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head", *_PLAIN_LAYERS]}
_NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_GPTQ = {
    "quant_method": "gptq",
    "bits": 4,
    "group_size": 128,
    "sym": True,
    "desc_act": False,
    "dynamic": {r"-:.*self_attn.*": {}, r"-:.*mlp\.gate$": {}, r"-:.*shared_expert.*": {}},
}
_NOT_CONVERTED = {"modules_to_not_convert": ["self_attn", "mlp.gate", "shared_expert"]}
CONFIGS = {
    "bf16": None,
    "fp8": _FP8 | {"weight_block_size": [128, 128]},
    "fp8 ue8m0": _FP8 | {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
    "fp8 by tensor": _FP8 | {"activation_scheme": "static"},
    "fp8 by channel": compressed(
        "float-quantized",
        _FLOAT8 | {"strategy": "channel"},
        _FLOAT8 | {"strategy": "token", "dynamic": True},
    ),
    "compressed fp8": compressed(
        "float-quantized",
        _FLOAT8 | {"strategy": "block", "block_structure": [128, 128]},
        _FLOAT8 | {"strategy": "group", "group_size": 128, "dynamic": True},
    ),
    "modelopt fp8": _MODELOPT | {"quant_algo": "FP8"},
    "int8": compressed(
        "int-quantized",
        _INT8 | {"strategy": "channel"},
        _INT8 | {"strategy": "token", "dynamic": True},
    ),
    "int4": int4(),
    "int4 by row": int4(strategy="channel", group_size=None),
    "int4 with zeros": int4(symmetric=False),
    "gptq": _GPTQ,
    "gptq with zeros": _GPTQ | _NOT_CONVERTED | {"sym": False},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
    | _NOT_CONVERTED,
    "modelopt nvfp4": _MODELOPT | {"quant_algo": "NVFP4", "group_size": 16},
    "compressed nvfp4": compressed("nvfp4-pack-quantized", _NVFP4, _NVFP4 | {"dynamic": "local"}),
    "gpt-oss": {"quant_method": "gpt_oss_mxfp4"},
}
SGLANGS = [kind for kind in CONFIGS if kind not in ("int4 with zeros", "compressed nvfp4")]
"""Those that SGLang can load on a Hopper card."""
REMARKS = {
    **dict.fromkeys(("fp8 by tensor", "modelopt fp8"), "not the checkpoint's static ones"),
    **dict.fromkeys(("modelopt nvfp4", "compressed nvfp4"), "though the checkpoint has fewer"),
}
"""How the log's line ends, where we treat activations otherwise than the checkpoint."""
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def publish(kind, weights):
    """A checkpoint's tensors for `weights[E, N, K]`, by suffix; and what they stand for.

    4-bit ones are random, at about the size of `weights`.
    """
    if kind == "bf16":
        return {"weight": weights}, weights
    generator = torch.Generator().manual_seed(int(weights.view(torch.int16).sum()))
    if "8" in kind:
        return _bytes(kind, weights, generator)
    nibbles = torch.randint(1, 16, weights.shape, generator=generator)
    of_nibbles = _fp4 if "fp4" in kind or kind == "gpt-oss" else _int4
    return of_nibbles(kind, nibbles, weights.float().std(), generator)


def _bytes(kind, weights, generator):
    if kind in ("fp8 by tensor", "modelopt fp8"):
        scales = weights.float().abs().amax((1, 2)) / 448
        scales *= 1 + torch.rand(len(weights), generator=generator)
        values = (weights / scales[:, None, None]).to(torch.float8_e4m3fn)
        parts = {"weight": values, "weight_scale": scales, "input_scale": scales * 0 + 0.1}
        return parts, QuantizedTensor.from_checkpoint("fp8", values, scales)
    formats = {"int8": "int8", "fp8 by channel": "fp8", "fp8 ue8m0": "fp8_block_ue8m0"}
    ours = quantize(weights, formats.get(kind, "fp8_block"))
    scales = "weight_scale_inv" if kind in ("fp8", "fp8 ue8m0") else "weight_scale"
    return {"weight": ours.values, scales: ours.scales}, ours


def _fp4(kind, nibbles, size, generator):
    pairs, (*rows, k) = _words(nibbles).view(torch.uint8), nibbles.shape
    if kind == "gpt-oss":
        noise = torch.randint(2, (*rows, k // 32), generator=generator)
        scales = (125 + size.log2() + noise).to(torch.uint8)
        ours = QuantizedTensor.from_checkpoint("mxfp4", pairs, scales)
        return {"weight": pairs, "weight_scale": scales}, ours
    scales = (torch.rand(*rows, k // 16, generator=generator) * 200 + 200).to(torch.float8_e4m3fn)
    inverses = 600 * (1 + torch.rand(len(pairs), generator=generator)) / size
    ours = QuantizedTensor.from_checkpoint("nvfp4", pairs, scales, global_scales=1 / inverses)
    if kind == "modelopt nvfp4":
        parts = {
            "weight": pairs,
            "weight_scale_2": 1 / inverses,
            "input_scale": inverses * 0 + 0.01,
        }
    else:
        parts = {"weight_packed": pairs, "weight_global_scale": inverses}
        parts["input_global_scale"] = inverses * 0 + 100
    return parts | {"weight_scale": scales}, ours


def _int4(kind, nibbles, size, generator):
    words, (*rows, k) = _words(nibbles), nibbles.shape
    groups = 1 if "row" in kind else k // (64 if "int4" in kind else 128)
    scales = ((torch.rand(*rows, groups, generator=generator) + 1) * size / 6).bfloat16()
    zeros, read = torch.full(scales.shape, 8), {"group_size": k // groups % k}
    if has_zeros := "zeros" in kind or kind == "awq":
        zeros = torch.randint(6, 11, scales.shape, generator=generator)
        read["zero_points"] = zeros.to(torch.uint8)
    ours = QuantizedTensor.from_checkpoint(
        "int4_zp" if has_zeros else "int4", words, scales, **read
    )
    if "int4" in kind:
        extras = {"weight_zero_point": _words(zeros.mT).mT} if has_zeros else {}
        return {"weight_packed": words, "weight_scale": scales} | extras, ours
    if kind == "awq":
        words, zeros = _words(nibbles.mT, _AWQ_ORDER), _words(zeros.mT, _AWQ_ORDER)
        return {"qweight": words, "scales": scales.mT, "qzeros": zeros}, ours
    return {"qweight": words.mT, "scales": scales.mT, "qzeros": _words(zeros.mT - 1)}, ours


def _words(nibbles, order=slice(None)):
    return (nibbles.unflatten(-1, (-1, 8))[..., order] << 4 * torch.arange(8)).sum(-1).int()


def expert_tensors(kind, w13, w2):
    """By name under a layer's `experts`, with gate and up apart; and the two as we hold them."""
    tensors, ours = {}, []
    for name, weights in zip(("gate", "up", "down"), (*w13.chunk(2, 1), w2), strict=True):
        parts, packed = publish(kind, weights.contiguous())
        ours.append(packed)
        for suffix, stacked in parts.items():
            for expert, tensor in enumerate(stacked):
                tensors[f"{expert}.{name}_proj.{suffix}"] = tensor.clone().contiguous()
    gate, up, down = ours
    if kind == "bf16":
        return tensors, w13, w2
    joined = [torch.cat(halves, 1) for halves in zip(gate.parts, up.parts, strict=True)]
    return tensors, gate.with_parts(joined), down
