"""Makes an op's body visible to autograd, `torch.compile` and other tracers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gemm_dispatch import torch_versions
from gemm_dispatch.ops.arrays import new_result
from gemm_dispatch.ops.checks import AnyTensor, require_distinct_elements, require_no_overlap
from gemm_dispatch.ops.schema import Schema
from gemm_dispatch.quant.tensor import QuantizedTensor

LIBRARY = torch.library.Library("gemm_dispatch", "DEF")
_PLAIN = (Tensor, torch.nn.Parameter)
_NO_GRADIENTS = (
    "gemm_dispatch is for inference only and has no gradients: "
    "train with torch's own ops, or detach the result"
)
_is_compiling = torch_versions.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transforming = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing


def is_plain_call(*tensors: object) -> bool:
    """Whether nothing is watching, so that a call may skip torch's dispatcher and its cost."""
    if _is_compiling() or _dispatch_modes() or _is_transforming() or _is_jit_tracing():
        return False
    if forward_ad._current_level >= 0:
        return False
    records_gradients = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) in _PLAIN:
            # A negative view holds the opposite of its values, and the dispatcher resolves it.
            if tensor.is_neg() or (records_gradients and tensor.requires_grad):  # type: ignore[attr-defined]
                return False
        elif type(tensor) is not QuantizedTensor or not is_plain_call(
            tensor.values, tensor.scales, *tensor.extras
        ):
            return False
    return True


def define_op(
    schema: str, body: Callable[..., Any], fake: Callable[..., Any], *, reads_host: bool = False
) -> Any:
    """An op that `reads_host` memory is kept out of the CUDA graphs that compiled code makes."""
    is_tagged = reads_host and torch_versions.COMPILES_OPS
    options: dict[str, Any] = {"tags": (torch.Tag.cudagraph_unsafe,)} if is_tagged else {}
    name = LIBRARY.define(schema, **options)
    LIBRARY.impl(name, body, "CompositeExplicitAutograd")
    torch_versions.register_fake(LIBRARY, name, fake)
    op = getattr(torch.ops.gemm_dispatch, name).default
    if op._schema.is_mutable:
        LIBRARY.impl(name, functools.partial(_write_negative_views, op), "Negative")
    return op


def _write_negative_views(op: Any, *args: Any) -> None:
    """Torch's own fallback takes only an op that writes one tensor and returns it."""
    resolved, to_negate = list(args), []
    for at, (arg, declared) in enumerate(zip(args, op._schema.arguments, strict=False)):
        if isinstance(arg, Tensor) and arg.is_neg():
            is_written = declared.alias_info is not None
            resolved[at] = torch._neg_view(arg) if is_written else arg.resolve_neg()
            to_negate += [resolved[at]] * is_written
    op(*resolved)
    for stored in to_negate:
        stored.neg_()


def _raise_no_backward(grad: Tensor, size: list[int]) -> Tensor:
    raise RuntimeError(_NO_GRADIENTS)


# An op, not a plain `raise`: torch.compile traces the backward pass along with the forward one.
_no_backward = define_op(
    "no_backward(Tensor grad, SymInt[] size) -> Tensor",
    _raise_no_backward,
    lambda grad, size: grad.new_empty(size),
)


class InferenceOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Callable[..., Tensor], *args: Any) -> Tensor:
        ctx.inputs = [(a.shape, a.dtype) if isinstance(a, Tensor) else None for a in args]
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(ctx.inputs, ctx.needs_input_grad[1:], strict=True)
        return None, *(_no_backward(grad, i[0]).to(i[1]) if needs else None for i, needs in wanted)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        raise RuntimeError(_NO_GRADIENTS)


class ReturningOp:
    """Registers `name`, which returns one tensor. `fake` checks the arguments and allocates it."""

    def __init__(
        self,
        name: str,
        arguments: str,
        body: Callable[..., Tensor],
        fake: Callable[..., Tensor],
        *,
        reads_host: bool = False,
    ) -> None:
        def with_autograd(*args: Any) -> Any:
            return InferenceOnly.apply(self._op, *args)  # type: ignore[no-untyped-call, unused-ignore]

        self.schema = schema = Schema(arguments)
        self._op: Callable[..., Tensor] = define_op(
            f"{name}({schema.text}) -> Tensor",
            schema.taking_flat(body),
            schema.taking_flat(fake),
            reads_host=reads_host,
        )
        LIBRARY.impl(name, with_autograd, "Autograd")

    def __call__(self, *args: Any) -> Tensor:
        return self._op(*self.schema.flatten(args))


class RegisteredOp:
    """Registers `name`, which returns its result, and `name_out`, which writes it.

    `body` and `result_shape` take the schema's arguments and then `out`; `result_shape` also
    checks them. The result has the dtype and device of the first argument. `out` may be the
    argument that `in_place` names.
    """

    def __init__(
        self,
        name: str,
        arguments: str,
        body: Callable[..., Tensor],
        result_shape: Callable[..., tuple[int, ...]],
        *,
        reads_host: bool = False,
        in_place: str = "",
    ) -> None:
        def write(*args: Any) -> None:
            body(*args)

        def check(*args: Any) -> None:
            result_shape(*args)

        self._result_shape, self._in_place = result_shape, in_place
        self._returning = ReturningOp(
            name,
            arguments,
            lambda *args: body(*args, None),
            lambda *args: new_result(args[0], result_shape(*args, None)),
            reads_host=reads_host,
        )
        self._schema = schema = self._returning.schema
        self._writing = define_op(
            f"{name}_out({schema.text}, Tensor(a!) out) -> ()",
            schema.taking_flat(write),
            schema.taking_flat(check),
            reads_host=reads_host,
        )

    def __call__(self, *args: Any, out: Tensor | None) -> Tensor:
        if out is None:
            return self._returning(*args)
        flat = self._schema.flatten(args)
        needs_grad = any(isinstance(a, Tensor) and a.requires_grad for a in (*flat, out))
        if (needs_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0:
            # The copy ties `out` to the node that refuses to differentiate.
            self._result_shape(*args, out)
            if not _is_compiling() and not _dispatch_modes():
                require_distinct_elements(out)
                inputs = zip(self._schema.names, args, strict=True)
                tensors = {name: a for name, a in inputs if isinstance(a, AnyTensor)}
                require_no_overlap(out, "out", self._in_place, **tensors)
            out.copy_(self._returning(*args))
        else:
            self._writing(*flat, out)
        return out


def plain_and_quantized_ops(
    name: str, arguments: str, *functions: Callable[..., Any], **options: Any
) -> tuple[RegisteredOp, RegisteredOp]:
    """`name`, whose `Array`s are just tensors, and `name_quantized`."""
    return (
        RegisteredOp(name, arguments.replace("Array ", "Tensor "), *functions, **options),
        RegisteredOp(f"{name}_quantized", arguments, *functions, **options),
    )
