"""`fused_moe`: each token through its chosen experts, and the weighted sum of what they give."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gemm_dispatch import settings
from gemm_dispatch.activations import Activation, as_activation
from gemm_dispatch.dispatch.plans import cached_plan
from gemm_dispatch.dispatch.steering import forced_backend
from gemm_dispatch.layer_problem import Choices, LayerProblem, LayerTensors
from gemm_dispatch.ops import arrays, checks
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.ops.new_sizes import first_plan, resized_plan
from gemm_dispatch.ops.operands import operand, result_operand, signature
from gemm_dispatch.ops.registration import is_plain_call, plain_and_quantized_ops
from gemm_dispatch.problem import Device, dtype_name
from gemm_dispatch.quant.tensor import QuantizedTensor

_OPTIONAL = tuple(LayerTensors._field_defaults)


def fused_moe(
    hidden: Tensor | QuantizedTensor,
    w13: Tensor | QuantizedTensor,
    w2: Tensor | QuantizedTensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str | Activation = "silu",
    weights_on_input: bool = False,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Sums `weight * (activation(x @ w13[e].T + w13_bias[e]) @ w2[e].T + w2_bias[e])` per token.

    Args:
        hidden: `[T, H]`. It may come from `quantize_activations`, in `w13`'s format.
        w13: `[E, 2I, H]`, with any strides: gate rows, then up rows, unless the activation
            interleaves them, as `swiglu_oai` does. `relu2` has no gate, so it takes `[E, I, H]`.
        w2: `[E, H, I]`, with any strides. It and `w13` may each be quantised, in any format.
        topk_weights: `[T, k]`, fp32 or `hidden`'s dtype.
        topk_ids: `[T, k]`, int32 or int64. An id outside `[0, E)` contributes nothing.
        activation: `silu`, `gelu`, `gelu_tanh`, `relu2`, `swiglu_oai`, or an `Activation`.
        weights_on_input: whether `weight` multiplies `x` instead, as in Llama 4.
        w13_bias: one value for each row of `w13`.
        w2_bias: `[E, H]`.
        expert_map: int32 or int64: for each id, its index in `w13` and `w2`, or -1.
        out: `[T, H]`, to write and return. It may be `hidden`.
        backend: the backend to force.

    Returns:
        `[T, H]`.
    """
    call = LayerTensors(hidden, w13, w2, topk_weights, topk_ids, w13_bias, w2_bias, expert_map, out)
    if is_plain_call(*call):
        return _run(call, activation, weights_on_input, backend)
    _require_types(call)
    checks.require_flag("weights_on_input", weights_on_input)
    checks.require_backend_name(backend)
    op = _QUANTIZED_OP if arrays.any_quantized(hidden, w13, w2) else _PLAIN_OP
    return op(*call[:-1], as_activation(activation).name, weights_on_input, backend, out=out)


def fused_moe_problem(
    *tensors: AnyTensor,
    activation: str | Activation = "silu",
    weights_on_input: bool = False,
    **named: AnyTensor | None,
) -> LayerProblem:
    """The problem that `fused_moe` solves for these arguments."""
    return layer_problem(LayerTensors(*tensors, **named), activation, weights_on_input)  # type: ignore[arg-type]


def layer_problem(
    call: LayerTensors, activation: str | Activation, weights_on_input: bool = False
) -> LayerProblem:
    checks.require_flag("weights_on_input", weights_on_input)
    tokens, size = checked_layer_shape(call, activation)
    hidden, ids, weights, mapping = call.hidden, call.topk_ids, call.topk_weights, call.expert_map
    checks.require_small_sizes(hidden=hidden, w13=call.w13, w2=call.w2, topk_ids=ids)
    (experts, _, intermediate), biases = call.w2.shape, (call.w13_bias, call.w2_bias)
    w13_bias, w2_bias = (None if bias is None else operand(bias, "gc") for bias in biases)
    mapped = () if mapping is None else (mapping.dtype, len(mapping), mapping.stride(0))
    return LayerProblem(
        Device.of(hidden.device),
        hidden.dtype,
        tokens=tokens,
        top_k=ids.shape[1],
        experts=experts,
        hidden=size,
        intermediate=intermediate,
        activation=as_activation(activation),
        choices=Choices(ids.dtype, _strides(ids), weights.dtype, _strides(weights), *mapped),
        x=operand(hidden, "rc"),
        w13=operand(call.w13, "grc"),
        w2=operand(call.w2, "grc"),
        out=result_operand(call.out, (1, tokens, size), hidden.dtype.itemsize),
        w13_bias=w13_bias,
        w2_bias=w2_bias,
        batch_invariant=settings.is_batch_invariant(),
        weighs_inputs=weights_on_input,
    )


def checked_layer_shape(call: LayerTensors, activation: str | Activation) -> tuple[int, int]:
    """The result's, once the arguments are found to fit. Sizes may be symbolic."""
    _require_types(call)
    shape = _result_shape(call, activation)
    checks.require_well_formed(hidden=call.hidden, w13=call.w13, w2=call.w2)
    return shape


def require_separate_out(call: LayerTensors) -> None:
    checks.require_no_overlap(
        call.out, "out", "hidden", **dict(zip(call._fields[:-1], call, strict=False))
    )


def _strides(matrix: Tensor) -> tuple[int, int]:
    return matrix.stride(0), matrix.stride(1)


def _require_types(call: LayerTensors) -> None:
    # Not `_asdict`, which torch.compile cannot trace.
    named = {name: call[at] for at, name in enumerate(LayerTensors._fields)}
    optional = {name: named.pop(name) for name in _OPTIONAL}
    checks.require_tensors(named, optional, ("hidden", "w13", "w2"))


def _require_routing(
    name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    if tensor.dtype not in dtypes:
        expected = " or ".join(dict.fromkeys(map(dtype_name, dtypes)))
        raise TypeError(f"{name} must have dtype {expected}, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on hidden's device {device}, got {tensor.device}")


def require_experts(
    hidden: AnyTensor,
    w13: AnyTensor,
    w2: AnyTensor,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    activation: str | Activation,
    out: Tensor | None,
) -> None:
    """The weights fit each other and `hidden[..., H]`, and all are alike."""
    arrays.require_pair("hidden", hidden, "w13", w13)
    arrays.require_weights("hidden", hidden, "w2", w2)
    require_expert_shapes(w13, w2, w13_bias, w2_bias, activation, hidden.shape[-1])
    checks.require_alike(
        "hidden", hidden, w13=w13, w2=w2, w13_bias=w13_bias, w2_bias=w2_bias, out=out
    )


def require_expert_shapes(
    w13: AnyTensor,
    w2: AnyTensor,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    activation: str | Activation,
    hidden: int | None = None,
) -> None:
    """They fit each other, and any given hidden size."""
    width = as_activation(activation).width
    checks.require_rank("w2", w2, "EHI")
    experts, size, intermediate = w2.shape
    checks.require_shape(
        "w2", w2, "EHI", (experts, size if hidden is None else hidden, intermediate)
    )
    rows_name = "I" if width == 1 else f"{width}I"
    checks.require_shape("w13", w13, ("E", rows_name, "H"), (experts, width * intermediate, size))
    checks.require_shape("w13_bias", w13_bias, ("E", rows_name), (experts, width * intermediate))
    checks.require_shape("w2_bias", w2_bias, "EH", (experts, size))


def _result_shape(call: LayerTensors, activation: str | Activation) -> tuple[int, int]:
    hidden, w13, w2, topk_weights, topk_ids, w13_bias, w2_bias, expert_map, out = call
    checks.require_rank("hidden", hidden, "TH")
    require_experts(hidden, w13, w2, w13_bias, w2_bias, activation, out)
    checks.require_rank("topk_ids", topk_ids, "Tk")
    (tokens, size), top_k = hidden.shape, topk_ids.shape[1]
    checks.require_shape("topk_ids", topk_ids, "Tk", (tokens, top_k))
    checks.require_shape("topk_weights", topk_weights, "Tk", (tokens, top_k))
    checks.require_shape("out", out, "TH", (tokens, size))
    _require_routing("topk_weights", topk_weights, (torch.float32, hidden.dtype), hidden.device)
    _require_routing("topk_ids", topk_ids, (torch.int32, torch.int64), hidden.device)
    if expert_map is not None:
        checks.require_rank("expert_map", expert_map, ("global experts",))
        _require_routing("expert_map", expert_map, (torch.int32, torch.int64), hidden.device)
    return tokens, size


def _run(
    call: LayerTensors, activation: str | Activation, weights_on_input: bool, backend: str | None
) -> Tensor:
    backend = forced_backend(backend)
    hidden, w13, w2, weights, ids, w13_bias, w2_bias, expert_map, out = call
    key = (
        (signature(hidden), signature(weights), signature(ids), signature(out)),
        (
            "fused_moe",
            signature(w13),
            signature(w2),
            signature(w13_bias),
            signature(w2_bias),
            signature(expert_map),
            activation,
            weights_on_input,
            type(weights_on_input) is bool,  # 1 equals True
            backend,
            settings.is_batch_invariant(),
        ),
    )
    if (plan := cached_plan(key) or resized_plan(key, out, backend)) is None:
        checks.require_backend_name(backend)
        problem = layer_problem(call, activation, weights_on_input)
        if hidden.device.type == "meta":
            return arrays.new_result(hidden, hidden.shape) if out is None else out
        plan = first_plan(key, problem, (problem.tokens, problem.hidden), backend)

    result: Tensor = plan.new_result() if out is None else out
    if out is not None:
        require_separate_out(call)
        torch.autograd.graph.increment_version(out)
    hidden, w13, w2 = arrays.as_array(hidden), arrays.as_array(w13), arrays.as_array(w2)
    plan.kernel(LayerTensors(hidden, w13, w2, weights, ids, w13_bias, w2_bias, expert_map, result))
    return result


def _in_schema_order(*arguments: Any) -> tuple[LayerTensors, str, bool, str | None]:
    *inputs, activation, weights_on_input, backend, out = arguments
    return LayerTensors._make([*inputs, out]), activation, weights_on_input, backend


_PLAIN_OP, _QUANTIZED_OP = plain_and_quantized_ops(
    "fused_moe",
    "Array hidden, Array w13, Array w2, Tensor topk_weights, Tensor topk_ids, Tensor? w13_bias, "
    "Tensor? w2_bias, Tensor? expert_map, str activation, bool weights_on_input, str? backend",
    lambda *arguments: _run(*_in_schema_order(*arguments)),
    lambda *arguments: _result_shape(*_in_schema_order(*arguments)[:2]),
    in_place="hidden",
)
