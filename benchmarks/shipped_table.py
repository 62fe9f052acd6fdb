"""Tunes all that the shipped tables cover, and writes this card's into gemm_dispatch/tables/.

The entries first go to the user's table, so the same command resumes, or renews what is stale.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gemm_dispatch.dispatch.table import table_paths
from gemm_dispatch.dispatch.table_file import Entry, Table, TableError, read_table, table_text
from gemm_dispatch.dispatch.table_key import LayerKey, bucket
from gemm_dispatch.problem import Device
from gemm_dispatch.tune.cli import tune_and_report
from gemm_dispatch.tune.commands import complain
from gemm_dispatch.tune.jobs import Job, in_order
from gemm_dispatch.tune.jobs.models import default_tokens, model_jobs
from gemm_dispatch.tune.jobs.presets import PRESETS, Model
from gemm_dispatch.tune.jobs.shape_file import read_shapes
from gemm_dispatch.tune.jobs.shapes import shape_jobs
from gemm_dispatch.tune.team import Team

_DTYPE, _PLAIN = "bfloat16", ""
_FORMAT_GRID = "qwen3-30b", "dsv3-tp8", "mixtral"
_KEPT_KERNELS = 3

_WITH_GEMMS = (
    (tuple(PRESETS), (_PLAIN,), 1),
    ((*_FORMAT_GRID, "qwen3-next"), ("fp8_block", "int8"), 1),
    (_FORMAT_GRID, ("fp8",), 1),
    (("qwen3-30b",), ("int4", "mxfp4"), 1),
    (("deepseek-v3",), (_PLAIN, "fp8_block"), 8),
    (("deepseek-v3",), (_PLAIN, "fp8_block"), 32),
)
"""Presets, their formats, and the ranks that share the experts out."""

_GRID_FORMATS = "bf12", "int4", "int4-g32", "int4_zp", "mxfp4", "nvfp4", "int4_fp8", "mxfp4_fp8"
_LAYERS: tuple[tuple[Model, tuple[str, ...], int], ...] = (
    *((PRESETS[name], _GRID_FORMATS, 1) for name in _FORMAT_GRID),
    (Model("DeepSeek V4 Flash", 256, 6, 4096, 2048), ("mxfp4_fp8",), 4),
    (Model("DeepSeek V4 Pro", 384, 6, 7168, 3072), ("mxfp4_fp8",), 8),
    (Model("Gemma 4 26B", 128, 8, 2816, 704), (_PLAIN,), 1),
    (Model("GLM-4.5", 160, 8, 5120, 1536), ("fp8",), 8),
    (Model("GLM-5", 256, 8, 6144, 2048), ("fp8_block", "nvfp4"), 8),
    (replace(PRESETS["gpt-oss-120b"], name="gpt-oss-20b", experts=32), ("mxfp4",), 1),
    (PRESETS["gpt-oss-120b"], ("mxfp4",), 1),
    (Model("Kimi K2", 384, 8, 7168, 2048), ("fp8_block", "int4-g32"), 8),
    (Model("Kimi K3", 896, 16, 3584, 3072), ("mxfp4",), 16),
    (Model("Llama 4 Maverick", 128, 1, 5120, 8192), ("fp8",), 8),
    (Model("Llama 4 Scout", 16, 1, 5120, 8192), (_PLAIN,), 8),
    (Model("MiniMax M2.5", 256, 8, 3072, 1536), ("fp8_block",), 4),
    (Model("MiniMax M3", 128, 4, 6144, 3072), (_PLAIN,), 8),
    (Model("Mistral Large 3", 128, 4, 7168, 4096), ("fp8_block",), 8),
    (Model("Mistral Small 4", 128, 4, 4096, 2048), ("fp8",), 2),
    (Model("Nemotron 3 Nano", 128, 6, 2688, 1856, gated=False), (_PLAIN,), 1),
    (Model("Nemotron 3 Super", 512, 22, 1024, 2688, gated=False), ("fp8",), 2),
    (Model("Nemotron 3 Ultra", 512, 22, 2048, 5120, gated=False), (_PLAIN, "fp8"), 8),
    (PRESETS["qwen3-235b"], (_PLAIN,), 8),
    (PRESETS["qwen3-235b"], ("fp8_block", "int4"), 4),
    (PRESETS["qwen3-next"], (_PLAIN,), 4),
    (PRESETS["qwen3-next"], ("int4", "mxfp4"), 1),
    (PRESETS["qwen3.5-35b"], ("fp8_block", "int4"), 1),
    (Model("Qwen3.5-397B", 512, 10, 4096, 1024), ("fp8_block",), 8),
)
"""Models, their formats, and the ranks that split each expert."""


def jobs(device: Device) -> list[Job]:
    def of(model: Model, formats: Sequence[str], tp: int = 1, ep: int = 1) -> Iterator[Job]:
        for scheme in formats:
            quantized = replace(model, scheme=scheme)
            yield from model_jobs(quantized, default_tokens(device), _DTYPE, tp, ep)

    found = [job for each in _LAYERS for job in of(*each) if isinstance(job.key, LayerKey)]
    for names, formats, ep in _WITH_GEMMS:
        found += [job for name in names for job in of(PRESETS[name], formats, ep=ep)]
    for shape in read_shapes(Path(__file__).with_name("shapes.csv"), ""):
        found += shape_jobs(shape, _DTYPE)
    return in_order(found)


def trimmed(entry: Entry) -> Entry:
    """Only its first kernels, the heuristic's, and the best of each backend for a forced call."""
    leaders = {t.kernel.partition("/")[0]: t.kernel for t in reversed(entry.timings)}
    kept = {entry.heuristic, *leaders.values(), *(t.kernel for t in entry.timings[:_KEPT_KERNELS])}
    return replace(entry, timings=tuple(t for t in entry.timings if t.kernel in kept))


def ship(device: Device, wanted: Sequence[Job]) -> Path:
    """Copies those entries from the user's table, which must have them all."""
    paths = table_paths(device)
    tuned = read_table(paths["user table"])
    table: Table = {}
    for job in wanted:
        key, rows = str(job.key), str(bucket(job.rows))
        if rows not in tuned.get(key, {}):
            raise TableError(f"{paths['user table']} has no entry for {key} at {rows} rows")
        table.setdefault(key, {})[rows] = trimmed(Entry.from_json(tuned[key][rows])).to_json()
    paths["shipped table"].write_text(table_text(table, device.name), encoding="utf-8")
    return paths["shipped table"]


def main(argv: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser("python -m benchmarks.shipped_table", description=__doc__).parse_args(
        argv
    )
    team = Team()
    wanted = jobs(team.device)
    try:
        status = tune_and_report(wanted, team, force=False, seconds=math.inf)
        if status == 0 and team.leads:
            print(f"Wrote {ship(team.device, wanted)}")
    except TableError as error:
        return complain(error)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
