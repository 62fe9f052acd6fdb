"""`linear`: `gemm` in torch's spelling, and the dense op that takes quantised operands."""

from __future__ import annotations

import math
from typing import TypeVar

from torch import Tensor

from gemm_dispatch import settings
from gemm_dispatch.dispatch.plans import Plan, cached_plan
from gemm_dispatch.dispatch.steering import forced_backend
from gemm_dispatch.ops import arrays, checks
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.ops.dense import gemm
from gemm_dispatch.ops.new_sizes import Key, first_plan, resized_plan
from gemm_dispatch.ops.operands import operand, result_operand, signature
from gemm_dispatch.ops.registration import ReturningOp, is_plain_call
from gemm_dispatch.problem import Device, Problem
from gemm_dispatch.quant.tensor import QuantizedTensor

_Array = TypeVar("_Array", Tensor, QuantizedTensor, AnyTensor)


def linear(
    x: Tensor | QuantizedTensor,
    weight: Tensor | QuantizedTensor,
    bias: Tensor | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """Computes `x[..., K] @ weight[N, K].T + bias[N]`, as `torch.nn.functional.linear` does.

    `weight` may be quantised, and then `x` may come from `quantize_activations`.
    """
    checks.require_backend_name(backend)
    if is_plain_call(x, weight, bias):
        if type(x) is QuantizedTensor or type(weight) is QuantizedTensor:
            return _run_quantized(x, weight, bias, backend)
        if plan := _plan_in_place(x, weight, bias, backend):
            out = plan.new_result()
            plan.kernel(x, weight, bias, None, out)
            return out
    _require_types(x, weight, bias)
    if isinstance(x, QuantizedTensor) or isinstance(weight, QuantizedTensor):
        return _QUANTIZED_OP(x, weight, bias, backend)
    shape = _result_shape(x, weight, bias)
    b, bias = _as_matrix(weight).t(), _broadcast(bias, weight)
    return gemm(_as_matrix(x), b, bias=bias, backend=backend).view(shape)


def linear_problem(x: AnyTensor, weight: AnyTensor, bias: Tensor | None = None) -> Problem:
    """The problem that `linear` solves for these arguments."""
    _require_types(x, weight, bias)
    _result_shape(x, weight, bias)
    checks.require_well_formed(x=x, weight=weight)
    x, weight, bias = _as_matrix(x), _as_matrix(weight), _broadcast(bias, weight)
    checks.require_small_sizes(x=x, weight=weight)
    rows, (n, k) = x.shape[0], weight.shape
    return Problem(
        Device.of(x.device),
        x.dtype,
        groups=1,
        rows=rows,
        n=n,
        k=k,
        x=arrays.x_operand(x, weight),
        w=operand(weight, "rc"),
        out=result_operand(None, (1, rows, n), x.dtype.itemsize),
        bias=None if bias is None else operand(bias, "c"),
        batch_invariant=settings.is_batch_invariant(),
    )


def _require_types(x: object, weight: object, bias: object) -> None:
    checks.require_tensors({"x": x, "weight": weight}, {"bias": bias}, ("x", "weight"))


def _result_shape(x: AnyTensor, weight: AnyTensor, bias: Tensor | None) -> tuple[int, ...]:
    arrays.require_pair("x", x, "weight", weight)
    checks.require_alike("x", x, weight=weight, bias=bias)
    checks.require_last_dimension("x", x)
    matrix = _as_matrix(weight) if isinstance(weight, Tensor) and weight.dim() == 1 else weight
    checks.require_rank("weight", matrix, "NK")
    n = matrix.shape[0]
    checks.require_shape("weight", matrix, "NK", (n, x.shape[-1]))
    checks.require_shape("bias", _broadcast(bias, weight), "N", (n,))
    return (*x.shape[:-1], *weight.shape[:-1])


def _as_matrix(array: _Array) -> _Array:
    """Its leading dimensions merged, by a copy if need be."""
    if len(array.shape) == 2:
        return array
    shape = math.prod(array.shape[:-1]), array.shape[-1]
    if isinstance(array, Tensor):
        return array.reshape(shape)
    return array.with_parts([_as_matrix(part) for part in array.parts])


def _broadcast(bias: Tensor | None, weight: AnyTensor) -> Tensor | None:
    n = weight.shape[0] if len(weight.shape) > 1 else 1
    if bias is not None and bias.shape != (n,) and bias.shape in ((), (1,), (1, 1), (1, n)):
        return bias.reshape(-1).expand(n)
    return bias


def _key(x: AnyTensor, weight: AnyTensor, bias: Tensor | None, backend: str | None) -> Key:
    rest = "linear", signature(weight), signature(bias), backend, settings.is_batch_invariant()
    return (signature(x),), rest


def _plan_in_place(
    x: Tensor, weight: Tensor, bias: Tensor | None, backend: str | None
) -> Plan | None:
    """A plan that reads the arguments where they lie, sparing a warm call the cost of views."""
    backend = forced_backend(backend)
    key = _key(x, weight, bias, backend)
    if plan := cached_plan(key) or resized_plan(key, None, backend):
        return plan
    _require_types(x, weight, bias)
    shape, rows = _result_shape(x, weight, bias), _as_matrix(x)
    if x.is_meta or rows.data_ptr() != x.data_ptr():  # merging x's leading dimensions took a copy
        return None
    return first_plan(key, linear_problem(rows, weight, bias), shape, backend)


def _run_quantized(
    x: AnyTensor, weight: AnyTensor, bias: Tensor | None, backend: str | None
) -> Tensor:
    backend = forced_backend(backend)
    key = _key(x, weight, bias, backend)
    if (plan := cached_plan(key) or resized_plan(key, None, backend)) is None:
        problem, shape = linear_problem(x, weight, bias), _result_shape(x, weight, bias)
        if x.device.type == "meta":
            return arrays.new_result(x, shape)
        plan = first_plan(key, problem, shape, backend)
    out = plan.new_result()
    plan.kernel(*arrays.kernel_operands(_as_matrix(x), weight), bias, None, out)
    return out


_QUANTIZED_OP = ReturningOp(
    "linear_quantized",
    "Array x, Array weight, Tensor? bias, str? backend",
    _run_quantized,
    lambda x, weight, bias, backend: arrays.new_result(x, _result_shape(x, weight, bias)),
)
