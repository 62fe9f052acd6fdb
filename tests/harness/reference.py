"""The float64 result, and how far from it each element may lie."""

import math

import torch


class Reference:
    """Accepts what rounding once can make of a sum that was accumulated in fp32.

    Each of K additions errs by up to an ulp of a partial sum, which `magnitude` (the sum of the
    terms' absolute values) bounds, and such errors add like a random walk. Rounding is monotonic,
    so it maps the ends of that interval to the ends of the accepted one. This is tight enough to
    catch one dropped term, a second rounding or TF32, and it demands exact zeros of empty sums.
    """

    def __init__(self, exact, magnitude, k, dtype, more_slack=0):
        accumulator = torch.promote_types(dtype, torch.float32)
        slack = (2 * math.sqrt(k) + 4) * torch.finfo(accumulator).eps * magnitude + more_slack
        self.exact, self._low, self._high = (
            exact,
            (exact - slack).to(dtype),
            (exact + slack).to(dtype),
        )

    def check(self, result):
        came = result.shape, result.dtype, result.device
        assert came == (self._low.shape, self._low.dtype, self._low.device)
        right = (self._low <= result) & (result <= self._high)
        if not right.all():
            raise AssertionError(describe_errors(~right, result, self.exact))


def _runs(indices, most=4):
    """Sorted indices as `0..7 16..23`: which tiles, warps or lanes are at fault."""
    known = set(indices)
    starts, ends = ([i for i in indices if i + step not in known] for step in (-1, 1))
    runs = [f"{a}..{b}" for a, b in zip(starts, ends, strict=True)]
    if len(runs) > most:
        runs[most - 1 : -1] = [f"({len(runs) - most} more)"]
    return " ".join(runs)


def describe_errors(wrong, result, expected):
    where = wrong.nonzero()
    spans = (_runs(indices.unique().tolist()) for indices in where.T)
    first = (
        f"{at} is {result[tuple(at)].item():.6g}, not {expected[tuple(at)].item():.6g}"
        for at in where[:3].tolist()
    )
    return (
        f"{len(where)} of {wrong.numel()} elements are wrong ({int(result[wrong].isnan().sum())} "
        f"NaN), within [{', '.join(spans)}]: {'; '.join(first)}"
    )


def assert_equal(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    if not torch.equal(result, expected):
        raise AssertionError(describe_errors(result != expected, result, expected))
