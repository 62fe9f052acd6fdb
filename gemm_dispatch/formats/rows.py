"""Parts that have one value for each row, of which a checkpoint may hold fewer."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor


def one_for_each_row(name: str, given: Tensor, rows: Sequence[int]) -> Tensor:
    """`given` as `[..., N, 1]`. It is copied only if several rows share a value."""
    *leading, n = rows
    if given.shape in (tuple(rows), (*rows, 1)):
        return given.view(*rows, 1)
    if given.numel() == 1:
        return given.reshape(1).expand(*rows, 1).contiguous()
    runs, *rest = given.shape[len(leading) :] or (1,)
    if (
        list(given.shape[: len(leading)]) != leading
        or rest not in ([], [1])
        or runs not in (1, 2 - n % 2)
    ):
        raise ValueError(
            f"{name} must have shape [..., N] = {list(rows)}, or hold one value for all, for each "
            f"matrix, or for each half of one; got {list(given.shape)}"
        )
    return given.reshape(*leading, runs, 1).repeat_interleave(n // runs, dim=-2)
