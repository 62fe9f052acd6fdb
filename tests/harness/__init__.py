"""What the op tests share: cases, their references, guarded memory and forced kernels."""

from harness.cases import DTYPES, HALVES, OPS, Case, make_case, ones_case, skewed
from harness.kernels import check_every_kernel, every_kernel
from harness.layers import choose, make_layer
from harness.masked import make_masked
from harness.memory import Guarded, poison, poisoned_allocations
from harness.prenorm import make_prenorm
from harness.quantized import FORMATS, int_case, quantized, quantized_layer
from harness.streams import capture, hold_stream

__all__ = [
    "DTYPES",
    "FORMATS",
    "HALVES",
    "OPS",
    "Case",
    "Guarded",
    "capture",
    "check_every_kernel",
    "choose",
    "every_kernel",
    "hold_stream",
    "int_case",
    "make_case",
    "make_layer",
    "make_masked",
    "make_prenorm",
    "ones_case",
    "poison",
    "poisoned_allocations",
    "quantized",
    "quantized_layer",
    "skewed",
]
