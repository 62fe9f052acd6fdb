"""The rows of each suite."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gemm_dispatch.dispatch.table_key import AnyKey, Key, LayerKey, schemes
from gemm_dispatch.formats import FORMATS
from gemm_dispatch.prenorm_problem import PRENORM_OP
from gemm_dispatch.tune.jobs.presets import PRESETS, Model

GRID_MODELS = ("wide-128", "qwen3-30b", "qwen3-next", "mixtral", "dsv3-tp8")
LAYER_MODELS = GRID_MODELS[1:]
GRID_TOKENS = (1, 8, 64, 512, 2048, 8192)
FP8_MODELS = ("qwen3-30b", "dsv3-tp8")
FP8_TOKENS = (1, 64, 2048, 8192)
QUANTIZED_LAYER_MODELS = ("qwen3-30b", "dsv3-tp8", "mixtral")
SCALE = 10

# None of these is a preset, so no shipped table has them. Each has a decode and a prefill size.
OFF_GRID_TOKENS = {
    Model("olmoe", 64, 8, 2048, 1024): (3, 777),
    Model("dsv2-lite", 64, 6, 2048, 1408): (19, 5001),
    Model("glm-4.5-air", 128, 8, 4096, 1408): (5, 1531),
    Model("llama-4-scout", 16, 1, 5120, 8192): (45, 3333),
    Model("phi-3.5-moe", 16, 2, 4096, 6400): (7, 213),
}
TINY = Model("tiny", 8, 2, 256, 128)
"""A GPU finishes its GEMMs sooner than the host can queue them."""
MODELS = PRESETS | {model.name: model for model in (*OFF_GRID_TOKENS, TINY)}

DENSE_SHAPES = ((1, 4, 9472, 3584), (1, 256, 11008, 4096), (8, 1, 9472, 3584))
"""B, M, N and K."""
INT8_SHAPES = ((4096, 4096, 4096), (32, 11008, 4096))
"""M, N and K."""
PERMUTE102_SHAPE = (25, 2048, 100, 256)
"""B, M, N and K."""
PRENORM_ROWS, PRENORM_N, PRENORM_DEPTHS = (13, 137, 4096, 8192), 24, (7168, 28672)
MASKED_EXPERTS, MASKED_ROWS, MASKED_CAPACITY = (8, 32), (8, 32, 64, 128, 256), 1024
STORED_KN = "b [K, N]"
ONE_RANK, IDENTICAL = "expert-parallel", "identical"
"""Routings: uniform over all the ranks' experts, and the same choices for every token."""
RANKS = 32
UNEVEN_ROWS = {ONE_RANK: ("deepseek-v3", 4096), IDENTICAL: ("qwen3-30b", 256)}


@dataclass(frozen=True)
class Case:
    """One row. A dense one has no projection or routing, and `tokens` is its M.

    A layer has no projection either, and `n` and `k` are its intermediate and hidden sizes.
    A `masked` row's `tokens` is the mean of an expert's valid rows, and `top_k` its experts.
    A `new-size` row is a layer whose projection names an op, and `tokens` bounds its sizes.
    Under `ONE_RANK`, `groups` counts only that rank's experts.
    An `int8` row has `STORED_KN` in place of a projection if its `b` is.
    """

    suite: str
    model: str
    projection: str
    tokens: int
    routing: str
    dtype: str
    groups: int
    top_k: int
    n: int
    k: int
    format: str = ""
    """The weights', and in a GEMM also that of `x`."""

    @property
    def is_ragged(self) -> bool:
        return bool(self.routing)

    @property
    def is_layer(self) -> bool:
        return self.suite in ("layer", "quantized-layer", "uneven")

    @property
    def is_yardstick(self) -> bool:
        """Whether it is there only for the quantised layer of its heat to be compared with."""
        return self.suite == "quantized-layer" and not self.format

    @property
    def format_name(self) -> str:
        """Without its group size."""
        return schemes()[self.format][0].name if self.format else ""

    @property
    def rows(self) -> int:
        return self.tokens * self.top_k

    @property
    def key(self) -> AnyKey:
        if self.is_layer:
            sizes = self.groups, self.top_k, self.k, self.n
            key = LayerKey(self.dtype, *sizes, w13_scheme=self.format, w2_scheme=self.format)
            is_mapped = self.routing == ONE_RANK
            return replace(key, map_size=MODELS[self.model].experts) if is_mapped else key
        if self.suite == "prenorm":
            return Key(PRENORM_OP, "float32", self.groups, self.n, self.k)
        is_stored_kn = self.suite in ("dense", "permute102") or self.projection == STORED_KN
        return Key(
            "group_gemm" if self.is_ragged else "batched_gemm",
            self.dtype,
            self.groups,
            self.n,
            self.k,
            w_layout="col" if is_stored_kn else "row",
            x_scheme=self.format,
            w_scheme=self.format,
        )

    @property
    def gemm(self) -> str:
        if self.suite in ("masked", "new-size"):
            return f"{self.model} {self.projection} {self.format}".strip()
        return f"{self.model} {self.format if self.is_layer else self.projection}".strip()

    def __str__(self) -> str:
        return f"{self.gemm} at {self.tokens}" if self.is_ragged else self.gemm


Heat = tuple[Case, ...]
"""Cases of one GEMM or layer that are timed together."""


@dataclass(frozen=True)
class Subset:
    """What to run in place of a suite's own choice, where given."""

    models: Sequence[str] = ()
    projections: Sequence[str] = ()
    tokens: Sequence[int] = ()
    routing: str = ""
    dtype: str = ""
    formats: Sequence[str] = ()

    def unread_by(self, cases: Sequence[Case]) -> str | None:
        """A choice that none of `cases` shows. It would be published beside their times."""
        shown = {
            "models": {case.model.partition("/")[0] for case in cases},
            "projections": {case.projection for case in cases},
            "formats": {case.format for case in cases},
            "routing": {case.routing for case in cases},
            "dtype": {case.dtype for case in cases},
        }
        for name, values in shown.items():
            chosen = getattr(self, name)
            if chosen and not values.issuperset([chosen] if isinstance(chosen, str) else chosen):
                return name
        return None

    def gemms(self, default_models: Sequence[str]) -> list[tuple[Model, str]]:
        models = [MODELS[name] for name in self.models or default_models]
        return [(model, name) for model in models for name in self.projections or model.projections]

    def case(
        self, suite: str, model: Model, projection: str, tokens: int, routing: str = "uniform"
    ) -> Case:
        n, k = model.projections[projection] if projection else (model.intermediate, model.hidden)
        sizes = (model.experts, model.top_k, n, k)
        dtype = self.dtype or "bfloat16"
        return Case(suite, model.name, projection, tokens, self.routing or routing, dtype, *sizes)


def _grid(subset: Subset) -> list[Heat]:
    return [
        (subset.case("grid", model, projection, tokens),)
        for model, projection in subset.gemms(GRID_MODELS)
        for tokens in subset.tokens or GRID_TOKENS
    ]


def _off_grid(subset: Subset) -> list[Heat]:
    return [
        (subset.case("off-grid", model, projection, tokens, "skewed"),)
        for model, projection in subset.gemms([model.name for model in OFF_GRID_TOKENS])
        for tokens in subset.tokens or OFF_GRID_TOKENS.get(model, (7, 777))
    ]


def _layer(subset: Subset) -> list[Heat]:
    return [
        (subset.case("layer", MODELS[name], "", tokens),)
        for name in subset.models or LAYER_MODELS
        for tokens in subset.tokens or GRID_TOKENS
    ]


def _fp8(subset: Subset) -> list[Heat]:
    return [
        (replace(subset.case("fp8", model, projection, tokens), format="fp8_block"),)
        for model, projection in subset.gemms(FP8_MODELS)
        for tokens in subset.tokens or FP8_TOKENS
    ]


def _masked(subset: Subset) -> list[Heat]:
    local = [
        (replace(model, name=f"{model.name}/{experts}", experts=experts, top_k=experts), projection)
        for model, projection in subset.gemms(["deepseek-v3"])
        for experts in MASKED_EXPERTS
    ]
    return [
        (replace(subset.case("masked", model, projection, rows), format=format),)
        for format in ("", "fp8_block")
        for model, projection in local
        for rows in subset.tokens or MASKED_ROWS
    ]


def layer_formats() -> list[str]:
    """Those that have kernels of their own, but for `bf12`, which no peer reads."""
    return [name for name in FORMATS if name in schemes() and name != "bf12"]


def _quantized_layer(subset: Subset) -> list[Heat]:
    """A heat for each format, since the card could not hold every peer's copy of them all."""
    return [
        (plain, replace(plain, format=format))
        for format in subset.formats or layer_formats()
        for name in subset.models or QUANTIZED_LAYER_MODELS
        for tokens in subset.tokens or GRID_TOKENS
        for plain in [subset.case("quantized-layer", MODELS[name], "", tokens)]
    ]


def _uneven(subset: Subset) -> list[Heat]:
    heats: list[Heat] = []
    for routing, (usual_model, usual_tokens) in UNEVEN_ROWS.items():
        for name, tokens, format in itertools.product(
            subset.models or [usual_model],
            subset.tokens or [usual_tokens],
            ("", *(subset.formats or ["fp8_block"])),
        ):
            case = subset.case("uneven", MODELS[name], "", tokens)
            own = math.ceil(case.groups / RANKS) if routing == ONE_RANK else case.groups
            heats.append((replace(case, routing=routing, groups=own, format=format),))
    return heats


def _int8(subset: Subset) -> list[Heat]:
    def case(op: str, dtype: str, shape: tuple[int, int, int], stored: str = "") -> Case:
        m, n, k = shape
        return Case("int8", f"{op} {m}x{n}x{k}", stored, m, "", dtype, 1, 1, n, k, "int8")

    cases = [
        *(case("int_matmul", "int32", shape) for shape in INT8_SHAPES),
        case("int_matmul", "int32", INT8_SHAPES[0], STORED_KN),
        *(case("int_scaled_matmul", subset.dtype or "bfloat16", shape) for shape in INT8_SHAPES),
    ]
    return [(case,) for case in cases if not subset.tokens or case.tokens in subset.tokens]


def _dense(subset: Subset) -> list[Heat]:
    heats: list[Heat] = []
    for batch, m, n, k in DENSE_SHAPES:
        name = f"gemm {m}x{n}x{k}" if batch == 1 else f"batched_gemm {batch}x({m}x{n}x{k})"
        if not subset.tokens or m in subset.tokens:
            dtype = subset.dtype or "float16"
            heats.append((Case("dense", name, "", m, "", dtype, batch, 1, n, k),))
    return heats


def _permute102(subset: Subset) -> list[Heat]:
    batch, usual_m, n, k = PERMUTE102_SHAPE
    dtype = subset.dtype or "float16"
    return [
        (Case("permute102", f"permute102 {batch}x({m}x{n}x{k})", "", m, "", dtype, batch, 1, n, k),)
        for m in subset.tokens or (usual_m,)
    ]


def _prenorm(subset: Subset) -> list[Heat]:
    n = PRENORM_N
    return [
        (Case("prenorm", f"prenorm {m}x{n}x{k}", "", m, "", "bfloat16", 1, 1, n, k),)
        for m in subset.tokens or PRENORM_ROWS
        for k in PRENORM_DEPTHS
    ]


def _host(subset: Subset) -> list[Heat]:
    warm: list[Heat] = [
        (subset.case("host", model, projection, tokens),)
        for model, projection in subset.gemms([TINY.name])
        for tokens in subset.tokens or (1, 256)
    ]
    most_tokens = max(subset.tokens or (4096,)) + 1
    return warm + [
        (replace(subset.case("new-size", MODELS[name], "", most_tokens), projection=op, format=f),)
        for name in subset.models or ("qwen3-30b", "olmoe")
        for op in ("fused_moe", "group_gemm", "linear")
        for f in subset.formats or ("", "fp8_block")
    ]


def _scaling(subset: Subset) -> list[Heat]:
    return [
        tuple(subset.case("scaling", model, projection, size) for size in (tokens, SCALE * tokens))
        for model, projection in subset.gemms(GRID_MODELS)
        for tokens in subset.tokens or GRID_TOKENS[-1:]
    ]


SUITES: dict[str, Callable[[Subset], list[Heat]]] = {
    "grid": _grid,
    "off-grid": _off_grid,
    "layer": _layer,
    "fp8": _fp8,
    "masked": _masked,
    "quantized-layer": _quantized_layer,
    "bf12": lambda subset: _quantized_layer(replace(subset, formats=["bf12"])),
    "uneven": _uneven,
    "int8": _int8,
    "dense": _dense,
    "permute102": _permute102,
    "prenorm": _prenorm,
    "host": _host,
    "scaling": _scaling,
}
