"""The activations between a layer's two GEMMs."""

from __future__ import annotations

import functools
import math
import zlib
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

FUNCTIONS = "silu", "silu_then_clamp", "situ", "gelu", "gelu_tanh", "relu2"
GATINGS = "halves", "interleaved", "none"
_LARGEST = 3e38
"""Kernels hold the constants in fp32."""


@dataclass(frozen=True, repr=False)
class Activation:
    """`f(gate) * (clamp(up, -up_limit, up_limit) + offset)`, for a layer's `activation`.

    | `function` | `f(g)` |
    | `silu`, `gelu`, `gelu_tanh` | that function of `min(g, limit)` |
    | `silu_then_clamp` | `min(silu(g), limit)` |
    | `situ` | `limit * tanh(g / limit) * sigmoid(alpha * g)`; and a like tanh clamps `up` |

    `relu2` has no gate and no constants: it is `max(up, 0) ** 2`.

    Args:
        gating: where `w13` keeps gate and up: `halves` or `interleaved`; `none` for `relu2`.
        alpha: `silu(g)` is `g * sigmoid(alpha * g)`.
        up_limit: by default `limit`.
    """

    function: str
    gating: str = "halves"
    alpha: float = 1
    limit: float = math.inf
    offset: float = 0
    up_limit: float | None = None
    name: str = field(init=False, compare=False)
    """It travels as this through torch's dispatcher, which takes no records."""
    checksum: int = field(init=False, compare=False)
    """And as this between ranks."""

    def __post_init__(self) -> None:
        own = vars(self)
        if self.up_limit is None:
            own["up_limit"] = self.limit
        for name in _CONSTANTS:
            if not isinstance(own[name], Real) or isinstance(own[name], bool):
                raise TypeError(f"{name} must be a number, got {type(own[name]).__name__}")
            own[name] = float(own[name]) + 0.0
        self._require_a_kernel()
        defaults = _DEFAULTS | {"up_limit": self.limit}
        unusual = [f"{name}={own[name]}" for name in defaults if own[name] != defaults[name]]
        spelling = f"{self.function}({', '.join(unusual)})" if unusual else self.function
        own["name"] = _SHORT_NAMES.get(spelling, spelling)
        own["checksum"] = zlib.crc32(self.name.encode())

    def __repr__(self) -> str:
        return self.name

    @property
    def width(self) -> int:
        """Rows of `w13` for each intermediate value."""
        return 1 if self.gating == "none" else 2

    def _require_a_kernel(self) -> None:
        for name, choices in (("function", FUNCTIONS), ("gating", GATINGS)):
            if (given := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, got {given!r}")
        if (self.function == "relu2") != (self.gating == "none"):
            raise ValueError(
                f"no kernel computes {self.function} with gating {self.gating}: "
                'gating="none" is for relu2, which needs it'
            )
        for name in _CONSTANTS:
            value, least = getattr(self, name), -_LARGEST if name == "offset" else 1 / _LARGEST
            if value == _DEFAULTS[name]:
                continue
            if self.function == "relu2" or (name == "alpha" and "gelu" in self.function):
                raise ValueError(f"{self.function} has no {name}, got {value}")
            if not least < value < _LARGEST:
                kind = "finite" if name == "offset" else "positive"
                raise ValueError(f"{name} must be {kind} in float32, got {value}")


_DEFAULTS: dict[str, Any] = {each.name: each.default for each in fields(Activation)[1:5]}
_DEFAULTS["up_limit"] = math.inf
_CONSTANTS = "alpha", "limit", "offset", "up_limit"
_SHORT_NAMES = {
    "relu2(gating=none)": "relu2",
    "silu(gating=interleaved, alpha=1.702, limit=7.0, offset=1.0)": "swiglu_oai",
}
_VLLM_SPELLINGS = {
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2_no_mul": "relu2",
    "swigluoai": "swiglu_oai",
}


@functools.lru_cache(256)
def _spelled(name: str) -> Activation:
    function, _, options = name.removesuffix(")").partition("(")
    given = dict(option.split("=") for option in options.split(", ") if option)
    gating = given.pop("gating", "halves")
    return Activation(function, gating, **{key: float(value) for key, value in given.items()})


ACTIVATIONS = {
    each.name: each for each in map(_spelled, ("silu", "gelu", "gelu_tanh", *_SHORT_NAMES))
}


def as_activation(given: object) -> Activation:
    if isinstance(given, Activation):
        return given
    if not isinstance(given, str):
        raise TypeError(f"activation must be a name or an Activation, got {type(given).__name__}")
    if known := ACTIVATIONS.get(_VLLM_SPELLINGS.get(given, given)):
        return known
    try:
        if (spelled := _spelled(given)).name == given:  # as one has travelled
            return spelled
    except (TypeError, ValueError):
        pass
    names = ", ".join(ACTIVATIONS)
    raise ValueError(f"activation must be one of {names}, or an Activation, got {given!r}")
