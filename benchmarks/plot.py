"""A grid as a picture: everyone's mean speed, and each of our rows against the best rival."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.records import OURS
from benchmarks.summary import BEST_PEER, FLOOR, Row, mean_speedup

_OUR_COLOUR = "#d55e00"
# Label, colour, line and marker. The colours stay apart for colour-blind readers.
_STYLES = {
    FLOOR: ("hardware limit", "#999999", ":", ""),
    OURS: (OURS, _OUR_COLOUR, "-", "o"),
    "deepgemm": ("DeepGEMM", "#0072b2", "-", "s"),
    "vllm": ("vLLM Triton", "#009e73", "-", "^"),
    "triton_kernels": ("triton_kernels", "#cc79a7", "-", "D"),
    "torch": ("torch._grouped_mm", "#333333", "-", ""),
}
_MARKERS = "osD^vP*Xph"


def draw(title: str, rows: Sequence[Row], path: Path) -> None:
    rows = [row for row in rows if not row.case.is_yardstick]
    has_formats = any(row.case.suite == "quantized-layer" for row in rows)
    rival, label = (BEST_PEER, "a peer") if has_formats else ("torch", "torch")
    if mean_speedup(rows, rival) is None:
        raise ValueError(f"the plot needs rows with times for both {label} and {OURS}")
    tokens = sorted({row.case.tokens for row in rows})
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    means, each = figure.subplots(1, 2)
    (_draw_formats if has_formats else _draw_means)(means, rows, tokens)
    _draw_rows(each, rows, tokens)
    for axes in (means, each):
        axes.set_xticks(range(len(tokens)), map(str, tokens))
        axes.set_xlabel("tokens")
        axes.yaxis.set_major_formatter("{x:.3g}×")
        axes.grid(axis="y", color="#e8e8e8")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=3, frameon=False)
    figure.savefig(path, dpi=130, facecolor="white")


def _draw_means(axes: Axes, rows: Sequence[Row], tokens: Sequence[int]) -> None:
    columns = [[row for row in rows if row.case.tokens == count] for count in tokens]
    for name, (label, colour, line, marker) in _STYLES.items():
        speeds = [mean_speedup(column, "torch", of=name) for column in columns]
        if any(speeds):
            axes.plot(
                [speed or float("nan") for speed in speeds],
                label=label,
                color=colour,
                linestyle=line,
                marker=marker,
                markersize=6 if name == OURS else 4,
                linewidth=2.6 if name == OURS else 1.3,
                zorder=3 if name == OURS else 2,
            )
    shapes = len({row.case.gemm for row in rows})
    what = "layers" if rows[0].case.is_layer else "GEMMs"
    axes.set_title(f"Speed relative to torch, geometric mean of {shapes} {what}", fontsize=11)


def _draw_formats(axes: Axes, rows: Sequence[Row], tokens: Sequence[int]) -> None:
    formats = dict.fromkeys(row.case.format for row in rows)
    for format, marker in zip(formats, itertools.cycle(_MARKERS)):
        own = [row for row in rows if row.case.format == format]
        columns = ([row for row in own if row.case.tokens == count] for count in tokens)
        speeds = [mean_speedup(column, BEST_PEER) or float("nan") for column in columns]
        axes.plot(speeds, label=format, marker=marker, markersize=5, linewidth=1.3)
    axes.axhline(1, color="#333333", linewidth=1.3)
    models = len({row.case.model for row in rows})
    axes.set_title(f"Relative to the fastest peer, geometric mean of {models} layers", fontsize=11)


def _draw_rows(axes: Axes, rows: Sequence[Row], tokens: Sequence[int]) -> None:
    has_peers = mean_speedup(rows, BEST_PEER) is not None
    rival, label = (BEST_PEER, "the fastest peer") if has_peers else ("torch", "torch")
    models = list(dict.fromkeys(row.case.model for row in rows))
    for i, model in enumerate(models):
        shift = 0.6 * (i + 0.5) / len(models) - 0.3
        points = [
            (tokens.index(row.case.tokens) + shift, speedup)
            for row in rows
            if row.case.model == model and (speedup := row.speedup(rival))
        ]
        xs, ys = [x for x, _ in points], [y for _, y in points]
        marker = _MARKERS[i % len(_MARKERS)]
        axes.plot(xs, ys, marker, label=model, color=_OUR_COLOUR, markersize=5, alpha=0.75)
    axes.axhline(1, color="#333333", linewidth=1.3)
    axes.set_title(f"{OURS}'s speed relative to {label}, by row", fontsize=11)
