"""Cases with quantised operands, made from plain ones, and cases of the integer ops."""

import dataclasses
import functools

import torch

import gemm_dispatch
from gemm_dispatch import QuantizedTensor, quantize
from gemm_dispatch.ops.explain import PROBLEM_OF
from harness import formats
from harness.cases import Case
from harness.memory import Guarded
from harness.reference import Reference, assert_equal

FORMATS = [
    *("fp8_block", "int8", "int4", "mxfp4", "fp8", "int4_zp", "nvfp4"),
    *formats.W4A8_FORMATS,
    "bf12",
]
"""All that have kernels of their own."""
BYTE_FORMATS = formats.BYTE_FORMATS
NARROW_SCALES = [
    ("fp8_block", torch.bfloat16),
    ("fp8_block", torch.uint8),
    ("int8", torch.bfloat16),
    ("int8", torch.float16),
    ("fp8", torch.bfloat16),
]


class QuantizedCase(Case):
    """Its reference multiplies the dequantised operands, so quantising hides no kernel's error."""

    @functools.cached_property
    def reference(self):
        dtype, k = self.x.dtype, self.x.shape[-1]
        format = formats.input_format(self.w)
        x, w = formats.exact(formats.as_input(self.x, format), dtype), formats.exact(self.w, dtype)
        no_bias = w.new_zeros(w.shape[:-1])
        bias = no_bias if self.bias is None else self.bias.detach().double()
        exact = self._multiply(x, w, bias)
        magnitude = self._multiply(x.abs(), w.abs(), bias.abs())
        if format == "int8":  # the sum is exact: only scaling it rounds, and so does this float64
            product = self._multiply(x, w, no_bias)
            scaled = product.abs() + (exact - product).abs()
            return Reference(exact, scaled, 0, dtype, 2**-45 * magnitude)
        slack = formats.fp8_slack(self._multiply(x**2, w**2, no_bias)) if format else 0
        return Reference(exact, magnitude, k, dtype, slack)


def with_parts(tensor, values=None, scales=None, extras=None):
    parts = tensor.values if values is None else values, tensor.scales if scales is None else scales
    rest = tensor.group_size, tensor.block_rows, extras or tensor.extras
    return QuantizedTensor(tensor.format, *parts, tensor.shape, tensor.dtype, *rest)


def _guard(tensor, layout):
    return Guarded(tensor.shape, tensor.dtype, tensor.device, layout).tensor.copy_(tensor)


def _uneven(tensor, *block_shapes):
    """Each block times its own factor from 1/2 to 2, so that a neighbour's scale will not do."""
    generator = torch.Generator(tensor.device).manual_seed(tensor.numel())
    *lead, rows, cols = tensor.shape
    for block_rows, block_cols in block_shapes:
        shape = (*lead, -(-rows // block_rows), -(-cols // block_cols))
        factors = 4 ** torch.rand(shape, generator=generator, device=tensor.device) / 2
        factors = factors.repeat_interleave(block_rows, -2).repeat_interleave(block_cols, -1)
        tensor = (tensor * factors[..., :rows, :cols]).to(tensor.dtype)
    return tensor


def as_scales(scales, dtype):
    """Floats become e8m0 when `dtype` is uint8."""
    is_e8m0 = dtype == torch.uint8 and scales.is_floating_point()
    return (scales.log2().ceil() + 127 if is_e8m0 else scales).to(dtype)


def _weights(w, format, layout="row", scales=None, group_size=None, scales_dtype=None):
    if format is None:
        return w
    w = _uneven(w, (128, 128), (1, 32))
    if format == "int4_zp":  # groups lean either way, so that a neighbour's zero point will not do
        w = torch.where(w > 0, _uneven(w, (1, 32)), w)
    w = quantize(w, format, group_size=group_size)
    scales = scales or ("row" if format in BYTE_FORMATS else "col_slice")
    stored_scales = _guard(as_scales(w.scales, scales_dtype or w.scales.dtype), scales)
    extras = tuple(_guard(extra, scales) for extra in w.extras)
    return with_parts(w, _guard(w.values, layout), stored_scales, extras)


def quantized(case, format, *, x=None, w="row", **options):
    """`case` with quantised weights, in guarded memory.

    `w` and `scales` name layouts. With a layout `x`, activations that the format quantises are so
    beforehand. The other options are `group_size` and `scales_dtype`.
    """
    rows = case.x.copy_(_uneven(case.x, (1, 128)))
    weights = _weights(case.w, format, w, **options)
    if x and formats.input_format(weights):
        rows = formats.as_input(rows, formats.input_format(weights))
        scales = _guard(rows.scales, options.get("scales") or "row")
        rows = with_parts(rows, _guard(rows.values, x), scales)
    return QuantizedCase(case.op, rows, weights, case.bias, case.sizes, case.routing)


def quantized_layer(case, format, **options):
    """`format` is both weights', or a pair in which None leaves one plain."""
    first, second = (format, format) if isinstance(format, str) else format
    case.hidden.copy_(_uneven(case.hidden, (1, 128)))
    return case.but(
        w13=_weights(case.w13, first, **options), w2=_weights(case.w2, second, **options)
    )


@dataclasses.dataclass
class IntCase:
    a: torch.Tensor
    b: torch.Tensor
    scales: torch.Tensor | None = None
    col_scales: torch.Tensor | None = None

    @property
    def op(self):
        return "int_matmul" if self.scales is None else "int_scaled_matmul"

    @property
    def function(self):
        return getattr(gemm_dispatch, self.op)

    @property
    def args(self):
        return [t for t in (self.a, self.b, self.scales, self.col_scales) if t is not None]

    def __call__(self, **kwargs):
        return self.function(*self.args, **kwargs)

    def problem(self):
        return PROBLEM_OF[self.op](*self.args)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def map(self, function):
        return IntCase(*map(function, self.args))

    def check(self, result):
        if self.scales is None:
            assert_equal(result, self._sums.long().int())
            return
        scales = self.scales.detach().double()
        exact = self._sums * (scales[:, None] if scales.dim() == 1 else scales)
        if self.col_scales is not None:
            exact = exact * self.col_scales.detach().double()
        Reference(exact, exact.abs(), 0, self.scales.dtype).check(result)

    @functools.cached_property
    def _sums(self):
        return self.a.double() @ self.b.double()


def int_case(device, m, n, k, scales=None, *, col_scales=None, a="row", b="col"):
    """Random int8s. `scales` and `col_scales` are dtypes, `a` and `b` layouts."""
    generator = torch.Generator(device).manual_seed(0)

    def matrix(shape, layout):
        values = torch.randint(-128, 128, shape, generator=generator, device=device)
        return _guard(values.to(torch.int8), layout)

    def factors(shape, dtype):
        values = (torch.rand(shape, generator=generator, device=device) + 0.25) / 64
        return dtype and _guard(values.to(dtype), "row")

    operands = matrix((m, k), a), matrix((k, n), b)
    return IntCase(*operands, factors((m, 1), scales), factors((n,), col_scales))
