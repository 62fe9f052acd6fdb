"""`join_experts` and `shard_experts`: a layer's weights, laid out as `fused_moe` takes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from gemm_dispatch.activations import Activation, as_activation
from gemm_dispatch.formats import FORMATS, blocks
from gemm_dispatch.ops import checks
from gemm_dispatch.ops.checks import AnyTensor
from gemm_dispatch.ops.layer import require_expert_shapes
from gemm_dispatch.problem import VECTOR_BYTES, dtype_name
from gemm_dispatch.quant import pieces
from gemm_dispatch.quant.pieces import Rows
from gemm_dispatch.quant.tensor import QuantizedTensor

_Layer = tuple[AnyTensor, AnyTensor, Tensor | None, Tensor | None]


def join_experts(
    gate: AnyTensor | Sequence[AnyTensor] | None,
    up: AnyTensor | Sequence[AnyTensor],
    down: AnyTensor | Sequence[AnyTensor],
    *,
    activation: str | Activation = "silu",
    gate_bias: Tensor | Sequence[Tensor] | None = None,
    up_bias: Tensor | Sequence[Tensor] | None = None,
    down_bias: Tensor | Sequence[Tensor] | None = None,
) -> _Layer:
    """`(w13, w2, w13_bias, w2_bias)` for `fused_moe`, copied exactly from separate projections.

    Each argument is stacked, or a list with an entry for each expert. Where gate and up would
    share a block of scales, the intermediate size is padded with zeros.

    Args:
        gate: `[E, I, H]`, plain or quantised; None if the activation has no gate.
        up: `[E, I, H]`, in `gate`'s format.
        down: `[E, H, I]`, in any format.
        activation: the one that `fused_moe` will get, which decides the order of the rows.
        gate_bias: `[E, I]`.
        up_bias: `[E, I]`.
        down_bias: `[E, H]`.
    """
    layout = as_activation(activation)
    if (gate is None) != (layout.width == 1):
        raise ValueError(f"gate must {'not ' if gate is None else ''}be None for {activation}")
    if gate is None and gate_bias is not None:
        raise ValueError(f"gate_bias must be None for {activation}")
    given = {"gate": gate, "up": up, "down": down} if gate is not None else {"up": up, "down": down}
    weights = {name: _stacked(name, value) for name, value in given.items()}
    optional = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
    biases = {name: _stacked(name, value) for name, value in optional.items() if value is not None}
    checks.require_tensors({**weights, **biases}, {}, tuple(weights))
    checks.require_rank("down", weights["down"], "EHI")
    checks.require_well_formed(None, **weights)
    checks.require_same_device("up", weights["up"], **weights, **biases)
    w2 = weights.pop("down")
    experts, hidden, size = w2.shape
    for name, half in weights.items():
        checks.require_shape(name, half, "EIH", (experts, size, hidden))
        checks.require_shape(f"{name}_bias", biases.get(f"{name}_bias"), "EI", (experts, size))
    checks.require_shape("down_bias", biases.get("down_bias"), "EH", (experts, hidden))
    w2_bias = biases.pop("down_bias", None)
    _require_alike(weights)
    _require_alike(biases)

    block = pieces.block_rows(weights["up"])
    if layout.gating == "interleaved" and block > 1:
        raise ValueError(
            f"{activation} alternates the rows of gate and up, which cannot share the scales of "
            f"{_kind(weights['up'])}; join them plain, and quantise the result"
        )
    width = size if gate is None else block * blocks(size, block)
    pitch, step = (1, 2) if layout.gating == "interleaved" else (width, 1)
    starts = {name: at * pitch for at, name in enumerate(weights)}
    rows = [Rows(half, 0, size, starts[name], step) for name, half in weights.items()]
    bias_rows = [
        Rows(_as_column(bias), 0, size, starts[name.removesuffix("_bias")], step)
        for name, bias in biases.items()
    ]
    return (
        pieces.place_rows(rows, layout.width * width),
        pieces.take_columns(w2, 0, size, width),
        _place_bias(bias_rows, layout.width * width) if biases else None,
        None if w2_bias is None else cast("Tensor", w2_bias).detach().clone(),
    )


def shard_experts(
    w13: AnyTensor,
    w2: AnyTensor,
    rank: int,
    ranks: int,
    *,
    activation: str | Activation = "silu",
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
) -> _Layer:
    """One rank's `(w13, w2, w13_bias, w2_bias)` under tensor parallelism, copied exactly.

    The ranks' results of `fused_moe` sum to the whole layer's. The intermediate size is dealt out
    in whole blocks and groups, so shards may differ in size, or be empty. Rank 0 gets `w2_bias`.
    """
    layout = as_activation(activation)
    if type(rank) is not int or type(ranks) is not int:
        raise TypeError(f"rank and ranks must be ints, got {rank!r} and {ranks!r}")
    if not 0 <= rank < ranks:
        raise ValueError(f"rank must be at least 0 and below ranks = {ranks}, got {rank}")
    biases = {"w13_bias": w13_bias, "w2_bias": w2_bias}
    checks.require_tensors({"w13": w13, "w2": w2}, {**biases}, ("w13", "w2"))
    require_expert_shapes(w13, w2, w13_bias, w2_bias, layout)
    checks.require_well_formed(w13=w13, w2=w2)

    size, block = w2.shape[2], pieces.block_rows(w13)
    unit = max(block, _column_unit(w2))
    start, stop = (
        min(unit * blocks(blocks(size, unit) * r, ranks), size) for r in (rank, rank + 1)
    )
    width = count = stop - start
    if layout.gating == "halves":
        if size % block and 0 < count < size:
            # Up starts within a block, so the shard's must start at the same place in one.
            width = block * blocks(count, block) + size % block
        spans = [(start, count, 0), (size + start, count, width)]
    else:
        spans = [(layout.width * start, layout.width * count, 0)]

    n = layout.width * width
    if w13_bias is not None:
        w13_bias = _place_bias([Rows(_as_column(w13_bias), *span) for span in spans], n)
    return (
        pieces.place_rows([Rows(w13, *span) for span in spans], n),
        pieces.take_columns(w2, start, stop, width),
        w13_bias,
        w2_bias.detach().clone() if w2_bias is not None and rank == 0 else None,
    )


def _column_unit(w2: AnyTensor) -> int:
    """Columns that stay together: those of a scale, and as many as keep the rows aligned."""
    if isinstance(w2, QuantizedTensor):
        return max(w2.group_size, 8 * VECTOR_BYTES // FORMATS[w2.format].bits)
    return VECTOR_BYTES // w2.element_size()


def _stacked(name: str, given: object) -> AnyTensor:
    if not isinstance(given, (list, tuple)):
        return cast("AnyTensor", given)
    if not given:
        raise ValueError(f"{name} must list at least one expert")
    entries = {f"{name}[{at}]": entry for at, entry in enumerate(given)}
    checks.require_tensors(entries, {}, tuple(entries))
    checks.require_well_formed(**entries)
    _require_alike(entries)
    return pieces.stack(given)


def _require_alike(tensors: dict[str, AnyTensor]) -> None:
    described = {name: f"{_kind(t)} {list(t.shape)} on {t.device}" for name, t in tensors.items()}
    first = next(iter(described), "")
    for name, description in described.items():
        if description != described[first]:
            raise ValueError(f"{name} must be {described[first]} like {first}, got {description}")


def _kind(tensor: AnyTensor) -> str:
    if isinstance(tensor, Tensor):
        return dtype_name(tensor.dtype)
    format = FORMATS[tensor.format].label(tensor.group_size)
    return f"{format} with {dtype_name(tensor.scales.dtype)} scales"


def _as_column(bias: AnyTensor) -> Tensor:
    return cast("Tensor", bias)[..., None]


def _place_bias(rows: Sequence[Rows], n: int) -> Tensor:
    return cast("Tensor", pieces.place_rows(rows, n))[..., 0]
