"""Cuts a layer into chunks, each two ragged GEMMs, and estimates the steps around those."""

from __future__ import annotations

from gemm_dispatch.backends import cost
from gemm_dispatch.formats import activation_format, contiguous_rows
from gemm_dispatch.layer_problem import LayerProblem
from gemm_dispatch.problem import Counts, Operand, Problem

CHUNK_PAIRS = 2**17
"""Bounds the scratch. Enough rows that reading the weights again for each chunk costs little."""
ONE_LAUNCH_PAIRS = 2048
"""The most that one launch sorts: `kMaxPairs` in `csrc/moe/sort.cu`."""

_CPU_BYTES_PER_US = 2e4


def chunk_tokens(top_k: int) -> int:
    """The most that one has."""
    return max(CHUNK_PAIRS // max(top_k, 1), 1)


def chunk_count(problem: LayerProblem) -> int:
    return max(-(-problem.tokens // chunk_tokens(problem.top_k)), 1)


def chunk_of(problem: LayerProblem) -> LayerProblem:
    """What each chunk asks for. They have one size, so the last may redo a few tokens."""
    count = chunk_count(problem)
    return problem if count == 1 else problem.resized(-(-problem.tokens // count))


def rounded_up(chunk: LayerProblem) -> LayerProblem:
    """With less than a sixteenth more tokens."""
    step = 1 << max(chunk.tokens.bit_length() - 5, 0)
    return chunk.resized(min(-(-chunk.tokens // step) * step, chunk_tokens(chunk.top_k)))


def layer_gemms(problem: LayerProblem) -> tuple[Problem, Problem]:
    """One chunk's two ragged GEMMs, from and to contiguous scratch."""
    # Each family asks several times, and the layer's other sizes differ only in their rows.
    tokens, known = problem.derived.get("gemms", (0, None))
    if known and tokens == problem.tokens:
        return known  # type: ignore[no-any-return]
    rows = chunk_of(problem).rows
    if known and min(rows, known[0].rows) > 1:
        gemms = known[0].resized(rows), known[1].resized(rows)
    else:
        gemms = _gemms(problem, rows)
    problem.derived["gemms"] = problem.tokens, gemms
    return gemms


def _gemms(problem: LayerProblem, rows: int) -> tuple[Problem, Problem]:
    def gemm(n: int, k: int, w: Operand, bias: Operand | None, is_second: bool) -> Problem:
        x = contiguous_rows(rows, k, problem.dtype, activation_format(w.format))
        out = contiguous_rows(rows, n, problem.dtype)
        weighs_rows = is_second and problem.weighs_products
        is_settled = is_second and problem.multiplies
        counts = Counts(are_settled=is_settled, zeroes_tail=not is_second, share=problem.own_share)
        options = counts, problem.batch_invariant, weighs_rows
        sizes = problem.experts, rows, n, k
        return Problem(problem.device, problem.dtype, *sizes, x, w, out, bias, *options)

    hidden, inner = problem.hidden, problem.intermediate
    return (
        gemm(problem.projected, hidden, problem.w13, problem.w13_bias, False),
        gemm(hidden, inner, problem.w2, problem.w2_bias, True),
    )


def streaming_us(problem: LayerProblem, launches: int, elements: float) -> float:
    """The time for steps that only move `elements`, with `launches` kernels for each chunk."""
    bytes_per_us = cost.dram_bytes_per_us(problem.device) or _CPU_BYTES_PER_US
    moving_us = elements * problem.dtype.itemsize / bytes_per_us
    return chunk_count(problem) * launches * cost.LAUNCH_US + moving_us


def quantizing_us(problem: LayerProblem, gemm: Problem) -> float:
    """The time for all the chunks to quantise the input of one of `layer_gemms`, if they must."""
    if not gemm.x.format:
        return 0
    elements = problem.rows * gemm.k
    return streaming_us(problem, 1, elements + elements // problem.dtype.itemsize)


def gathering_us(problem: LayerProblem) -> float:
    """The time for all the chunks to copy their tokens into order, in the first GEMM's format."""
    copying_us = streaming_us(problem, 1, 2 * problem.rows * problem.hidden)
    return quantizing_us(problem, layer_gemms(problem)[0]) or copying_us


def combine_us(problem: LayerProblem) -> float:
    """For all the chunks."""
    rows = problem.own_share * problem.rows + problem.tokens
    return streaming_us(problem, 1, rows * problem.hidden)


def sort_and_combine_us(problem: LayerProblem) -> float:
    launches = 1 if problem.rows <= ONE_LAUNCH_PAIRS else 2
    return streaming_us(problem, launches, 0) + combine_us(problem)
