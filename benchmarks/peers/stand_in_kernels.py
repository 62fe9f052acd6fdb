"""The Triton kernels behind `stand_ins`.

With `CHAINED`, each is launched while the one before it still runs, and waits for it here.
"""

# mypy: ignore-errors

import triton
import triton.language as tl

SPREAD = tl.constexpr(32)
"""Each expert's counter has a cache line to itself, so that atomics on them run side by side."""
_SIZES = ("pairs", "capacity", "tile_rows", "experts")


@triton.jit
def _take_over(CHAINED: tl.constexpr):
    if CHAINED:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def _rank(chosen, live, counters, row_pairs, pairs, capacity, BLOCK: tl.constexpr):
    """Each pair's place among its expert's. Also marks every row as padding."""
    ranks = tl.atomic_add(counters + chosen * SPREAD, 1, mask=live, sem="relaxed")
    for first in range(tl.program_id(0) * BLOCK, capacity, tl.num_programs(0) * BLOCK):
        rows = first + tl.arange(0, BLOCK)
        tl.store(row_pairs + rows, pairs, mask=rows < capacity)
    return ranks


@triton.jit
def _place(
    pair,
    chosen,
    ranks,
    live,
    counters,
    row_pairs,
    tile_experts,
    padded_rows,
    tile_rows,
    experts,
    BINS: tl.constexpr,
):
    bins = tl.arange(0, BINS)
    counts = tl.load(counters + bins * SPREAD, mask=bins < experts, other=0, cache_modifier=".cg")
    padded = tl.cdiv(counts, tile_rows) * tile_rows
    rows = tl.gather(tl.cumsum(padded, 0) - padded, chosen, 0) + ranks
    tl.store(row_pairs + rows, pair, mask=live)
    tl.store(tile_experts + rows // tile_rows, chosen, mask=live & (ranks % tile_rows == 0))
    tl.store(padded_rows, tl.sum(padded), mask=tl.program_id(0) == 0)


@triton.jit(do_not_specialize=_SIZES)
def align_few(
    ids,
    counters,
    row_pairs,
    tile_experts,
    padded_rows,
    pairs,
    capacity,
    tile_rows,
    experts,
    BLOCK: tl.constexpr,
    BINS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """All of the align step in one block."""
    _take_over(CHAINED)
    pair, bins = tl.arange(0, BLOCK), tl.arange(0, BINS)
    live = pair < pairs
    chosen = tl.load(ids + pair, mask=live, other=0)
    tl.store(counters + bins * SPREAD, 0, mask=bins < experts)
    tl.debug_barrier()
    ranks = _rank(chosen, live, counters, row_pairs, pairs, capacity, BLOCK)
    tl.debug_barrier()
    _place(
        pair, chosen, ranks, live, counters, row_pairs, tile_experts, padded_rows, tile_rows,
        experts, BINS,
    )  # fmt: skip


@triton.jit(do_not_specialize=_SIZES)
def rank_many(
    ids, counters, ranks, row_pairs, pairs, capacity, BLOCK: tl.constexpr, CHAINED: tl.constexpr
):
    _take_over(CHAINED)
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = pair < pairs
    chosen = tl.load(ids + pair, mask=live, other=0)
    found = _rank(chosen, live, counters, row_pairs, pairs, capacity, BLOCK)
    tl.store(ranks + pair, found, mask=live)


@triton.jit(do_not_specialize=_SIZES)
def place_many(
    ids,
    counters,
    ranks,
    row_pairs,
    tile_experts,
    padded_rows,
    pairs,
    tile_rows,
    experts,
    BLOCK: tl.constexpr,
    BINS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    _take_over(CHAINED)
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = pair < pairs
    chosen = tl.load(ids + pair, mask=live, other=0)
    found = tl.load(ranks + pair, mask=live, other=0)
    _place(
        pair, chosen, found, live, counters, row_pairs, tile_experts, padded_rows, tile_rows,
        experts, BINS,
    )  # fmt: skip


@triton.jit(do_not_specialize=("rows", "pairs"))
def silu_and_mul(
    product,
    out,
    row_pairs,
    rows,
    pairs,
    width,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    _take_over(CHAINED)
    across = tl.cdiv(width, COLS)
    row = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    col = tl.program_id(0) % across * COLS + tl.arange(0, COLS)
    is_real = row < rows
    if row_pairs is not None:
        is_real = tl.load(row_pairs + row, mask=is_real, other=pairs) < pairs
    live = is_real[:, None] & (col < width)[None, :]
    gates = product + row[:, None] * 2 * width + col[None, :]
    gate = tl.load(gates, mask=live).to(tl.float32)
    up = tl.load(gates + width, mask=live).to(tl.float32)
    tl.store(out + row[:, None] * width + col[None, :], gate * tl.sigmoid(gate) * up, mask=live)


@triton.jit
def sum_choices(terms, out, width, TOP_K: tl.constexpr, COLS: tl.constexpr, CHAINED: tl.constexpr):
    _take_over(CHAINED)
    across = tl.cdiv(width, COLS)
    token = (tl.program_id(0) // across).to(tl.int64)
    col = tl.program_id(0) % across * COLS + tl.arange(0, COLS)
    total = tl.zeros((COLS,), tl.float32)
    for slot in tl.static_range(TOP_K):
        total += tl.load(terms + (token * TOP_K + slot) * width + col, mask=col < width)
    tl.store(out + token * width + col, total, mask=col < width)


@triton.jit
def interleaved_silu(product):
    """For triton_kernels' epilogue, whose own activation is gpt-oss's."""
    gate, up = tl.split(tl.reshape(product, (product.shape[0], product.shape[1] // 2, 2)))
    return gate / (1 + tl.exp(-gate)) * up
