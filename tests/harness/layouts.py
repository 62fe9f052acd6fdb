"""How each publisher stores a matrix, written without the library.

A packer takes `[N, K]` weights. It returns tensors by suffix, and the fp32 matrix they stand for.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

E4M3 = torch.float8_e4m3fn
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class Layout(NamedTuple):
    pack: Callable
    stated: dict
    """The `quantization_config`."""
    is_beside: bool = False
    """Whether that is in `hf_quant_config.json` instead."""


def _spread(scales, shape, block):
    rows, columns = (torch.arange(size) // step for size, step in zip(shape, block, strict=True))
    return scales.float()[rows][:, columns]


def _peaks(weights, block):
    """Each block's largest magnitude, made to differ widely, so that a misplaced scale shows."""
    peaks = torch.nn.functional.max_pool2d(weights.abs()[None], block, ceil_mode=True)[0]
    return peaks * (1 + torch.rand(peaks.shape))


def _words(numbers, bits=4, order=None):
    """Unsigned numbers along the last dimension as int32, the first lowest."""
    numbers = numbers.long().unflatten(-1, (-1, 32 // bits))
    numbers = numbers if order is None else numbers[..., order]
    return (numbers << bits * torch.arange(32 // bits)).sum(-1).to(torch.int32)


def fp8(weights, block, suffix, shape=None, powers=None, static=None):
    block = [step or size for step, size in zip(block, weights.shape, strict=True)]
    scales = _peaks(weights, block) / 448
    scales = scales if powers is None else scales.log2().ceil().exp2()
    each = _spread(scales, weights.shape, block)
    values, scales = (weights / each).to(E4M3), scales.to(powers or torch.float32)
    tensors = {"weight": values, suffix: scales if shape is None else scales.reshape(shape)}
    return tensors | ({static: torch.tensor(0.1)} if static else {}), values.float() * each


def _integers(weights, bits, group, is_symmetric):
    """Unsigned values and zero points, fp16 scales, and what they stand for."""
    block, middle = (1, group or weights.shape[1]), 2 ** (bits - 1)
    scales = (_peaks(weights, block) / middle).half()
    zeros = torch.full(scales.shape, middle)
    zeros = zeros if is_symmetric else zeros + torch.randint(-3, 4, scales.shape)
    each, offsets = (_spread(part, weights.shape, block) for part in (scales, zeros))
    values = (weights / each + offsets).round().clamp(0, 2 * middle - 1)
    return values, zeros, scales, (values - offsets) * each


def int8(weights):
    values, _, scales, exact = _integers(weights, 8, 0, True)
    return {"weight": (values - 128).to(torch.int8), "weight_scale": scales}, exact


def packed_integers(weights, group, bits=4, is_symmetric=True):
    values, zeros, scales, exact = _integers(weights, bits, group, is_symmetric)
    tensors = {"weight_packed": _words(values, bits), "weight_scale": scales}
    if not is_symmetric:
        tensors["weight_zero_point"] = _words(zeros.T).T
    return tensors | {"weight_shape": torch.tensor(weights.shape)}, exact


def gptq(weights, group, is_symmetric=True, less=1):
    values, zeros, scales, exact = _integers(weights, 4, group, is_symmetric)
    n, k = weights.shape
    tensors = {"qweight": _words(values).T, "scales": scales.T, "qzeros": _words(zeros.T - less)}
    return tensors | {
        "g_idx": (torch.arange(k) // (group or k)).int(),
        "bias": torch.zeros(n),
    }, exact


def awq(weights):
    values, zeros, scales, exact = _integers(weights, 4, 128, False)
    words = functools.partial(_words, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": words(values.T), "scales": scales.T, "qzeros": words(zeros.T)}, exact


def _e2m1(weights, each):
    codes = ((weights / each).abs()[..., None] - _E2M1).abs().argmin(-1)
    nibbles = (codes + 8 * (weights < 0)).to(torch.uint8)
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4, _E2M1[codes] * weights.sign()


def mxfp4(weights, suffixes, dtypes=(torch.uint8, torch.uint8)):
    exponents = (_peaks(weights, (1, 32)) / 6).log2().round()
    each = _spread(exponents.exp2(), weights.shape, (1, 32))
    pairs, numbers = _e2m1(weights, each)
    pairs = pairs.unflatten(1, (-1, 16)) if "blocks" in suffixes else pairs
    parts = pairs.view(dtypes[0]), (exponents + 127).to(torch.uint8).view(dtypes[1])
    return dict(zip(suffixes, parts, strict=True)), numbers * each


def nvfp4(weights, is_modelopt):
    peaks = _peaks(weights, (1, 16)) / 6
    overall = peaks.max() / 448 * (1 + 3 * torch.rand(()))
    scales = (peaks / overall).to(E4M3)
    each = _spread(scales, weights.shape, (1, 16))
    pairs, numbers = _e2m1(weights, each * overall)
    if is_modelopt:
        tensors = {"weight": pairs, "weight_scale_2": overall, "input_scale": torch.tensor(0.1)}
    else:
        tensors = {"weight_packed": pairs, "weight_global_scale": 1 / overall[None]}
    return tensors | {"weight_scale": scales}, numbers * each * overall


def _fp8(**fields):
    usual = {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return {"quant_method": "fp8"} | usual | fields


def _compressed(type, bits, strategy, inputs=None, **fields):
    weights = {"type": type, "num_bits": bits, "strategy": strategy, **fields}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def _gptq(group_size=128, **fields):
    usual = {"bits": 4, "group_size": group_size, "sym": True, "desc_act": False}
    return {"quant_method": "gptq"} | usual | fields


def _deepseek_v4(weights):
    return fp8(weights, (128, 128), "scale", powers=torch.float8_e8m0fnu)


_with, _DYNAMIC = functools.partial, {"num_bits": 8, "dynamic": True}
_blocks = _with(fp8, block=(128, 128), suffix="weight_scale_inv")
_tensor = _with(fp8, block=(0, 0), shape=())
LAYOUTS = {
    "plain": Layout(lambda weights: ({"weight": weights}, weights), {}),
    "FP8 blocks": Layout(_blocks, _fp8()),
    "FP8 blocks, ue8m0": Layout(_with(_blocks, powers=torch.float32), _fp8(scale_fmt="ue8m0")),
    "FP8 tensors": Layout(
        _with(_tensor, suffix="weight_scale_inv", static="activation_scale"),
        _fp8(weight_block_size=None, activation_scheme="static"),
    ),
    "DeepSeek's FP8": Layout(_deepseek_v4, _fp8(scale_fmt="ue8m0")),
    "DeepSeek's FP4": Layout(
        _with(mxfp4, suffixes=("weight", "scale"), dtypes=(torch.int8, torch.float8_e8m0fnu)),
        _fp8(scale_fmt="ue8m0"),
    ),
    "gpt-oss's MXFP4": Layout(
        _with(mxfp4, suffixes=("blocks", "scales")), {"quant_method": "mxfp4"}
    ),
    "GPTQ": Layout(_with(gptq, group=128), _gptq()),
    "GPTQ, asymmetric": Layout(_with(gptq, group=32, is_symmetric=False), _gptq(32, sym=False)),
    "GPTQ v2, whole rows": Layout(
        _with(gptq, group=0, is_symmetric=False, less=0),
        _gptq(-1, sym=False, checkpoint_format="gptq_v2"),
    ),
    "AWQ": Layout(awq, {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}),
    "ModelOpt FP8": Layout(
        _with(_tensor, suffix="weight_scale", static="input_scale"), {"quant_algo": "FP8"}, True
    ),
    "ModelOpt NVFP4": Layout(_with(nvfp4, is_modelopt=True), {"quant_algo": "NVFP4"}, True),
    "compressed FP8 channels": Layout(
        _with(fp8, block=(1, 0), suffix="weight_scale"),
        _compressed("float", 8, "channel", _DYNAMIC),
    ),
    "compressed FP8 blocks": Layout(
        _with(_blocks, suffix="weight_scale"),
        _compressed("float", 8, "block", _DYNAMIC, block_structure=[128, 128]),
    ),
    "compressed W8A8": Layout(int8, _compressed("int", 8, "channel", _DYNAMIC)),
    "compressed W8A16": Layout(
        _with(packed_integers, group=0, bits=8), _compressed("int", 8, "channel")
    ),
    "compressed W4A16": Layout(
        _with(packed_integers, group=32), _compressed("int", 4, "group", group_size=32)
    ),
    "compressed W4A16, asymmetric": Layout(
        _with(packed_integers, group=64, is_symmetric=False),
        _compressed("int", 4, "group", group_size=64, symmetric=False),
    ),
    "compressed MXFP4": Layout(
        _with(mxfp4, suffixes=("weight_packed", "weight_scale")),
        _compressed("float", 4, "group", group_size=32),
    ),
    "compressed NVFP4": Layout(
        _with(nvfp4, is_modelopt=False), _compressed("float", 4, "tensor_group", group_size=16)
    ),
}


def by_compressed_tensors(preset, **changes):
    """That library's own packer and reader, for one of its named schemes."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    format, args = infer_module_format(torch.nn.Linear, scheme).value, scheme.weights
    compressor = BaseCompressor.get_value_from_registry(format)

    def pack(weights):
        (n, k), state = weights.shape, {"weight": weights}
        block = args.block_structure or (
            n if args.strategy == "tensor" else 1,
            args.group_size or k,
        )
        least, most = (
            sign * torch.nn.functional.max_pool2d(sign * weights[None], block, ceil_mode=True)[0]
            for sign in (-1, 1)
        )
        if args.strategy == "tensor":
            least, most = least[0], most[0]
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(least.min(), most.max())
        state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
            least, most, args, state.get("weight_global_scale")
        )
        tensors = compressor.compress(state, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"].float()

    groups = {"group_0": scheme.model_dump(mode="json")}
    return Layout(
        pack, {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}
    )
