"""The probe's findings as one JSON-ready document, and that document as text."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

import gemm_dispatch
from gemm_dispatch.probe.entrants import GROUPED, LOOP, ONE_MM
from gemm_dispatch.probe.trial import Section
from gemm_dispatch.problem import Device
from gemm_dispatch.tune.jobs.shapes import Shape

Document = dict[str, Any]

_TIMES = {"eager_us": "eager", "graph_us": "graph"}
_MAX_NAME = 140
_GPU_LEGEND = (
    "eager: called from Python back to back, so the host's time is included\n"
    "graph: replayed from a CUDA graph, so it is the GPU's time alone; - if it is not captured"
)
_CPU_LEGEND = (
    "eager: the wall clock, so the host's time is included\n"
    "A CPU launches no device kernels; torch's matrix operators are listed in their place."
)


def document(device: Device, shape: Shape, matmul: Section, decode: Section) -> Document:
    times = {result.name: vars(result) for result in decode.results if not result.error}

    def overhead(name: str, time: str) -> float | None:
        own, least = (times.get(each, {}).get(time) for each in (name, ONE_MM))
        return None if own is None or least is None else (own - least) / shape.groups

    overheads = {name: {time: overhead(name, time) for time in _TIMES} for name in (LOOP, GROUPED)}
    sizes = {"n": shape.n, "k": shape.k}
    return {
        "device": device.name,
        "device_type": device.handle.type,
        "torch": str(torch.__version__),
        "gemm_dispatch": gemm_dispatch.__version__,
        "dtype": shape.dtype,
        "matmul": {"m": shape.m, **sizes, **_section(matmul)},
        "moe_decode": {
            "tokens": 1,
            "experts": shape.groups,
            **sizes,
            **_section(decode),
            "overhead_per_expert": overheads,
        },
    }


def _section(section: Section) -> Document:
    def fastest(time: str) -> str | None:
        timed = [r for r in section.results if getattr(r, time) is not None and not r.error]
        return min(timed, key=lambda result: getattr(result, time)).name if timed else None

    return dataclasses.asdict(section) | {"fastest": {time: fastest(time) for time in _TIMES}}


def text(found: Document) -> str:
    is_cuda, matmul, decode = found["device_type"] == "cuda", found["matmul"], found["moe_decode"]
    times = list(_TIMES) if is_cuda else ["eager_us"]
    sizes = f"{found['dtype']}, N={matmul['n']} K={matmul['k']}"
    overheads = [
        [name, *(_us(figures[time]) for time in times)]
        for name, figures in decode["overhead_per_expert"].items()
    ]
    lines = [
        f"{found['device']}; torch {found['torch']}, gemm_dispatch {found['gemm_dispatch']}",
        _GPU_LEGEND if is_cuda else _CPU_LEGEND,
        f"\n== Matmul: M={matmul['m']}, {sizes}\n",
        *_section_lines(matmul, times, is_cuda),
        f"\n== MoE decode: 1 token, {decode['experts']} experts, {sizes}\n",
        *_section_lines(decode, times, is_cuda),
        f"\nOverhead per expert: (its time - {ONE_MM}'s) / {decode['experts']}",
        *_table(["call", *(f"{_TIMES[time]} us" for time in times)], overheads),
    ]
    if is_cuda:
        lines.append("What eager has over graph is host time. Large experts hide some of it.")
    return "\n".join(lines)


def _section_lines(section: Document, times: Sequence[str], is_cuda: bool) -> Iterator[str]:
    results = section["results"]
    rows = [
        [
            result["name"],
            result["weights"],
            *(_us(result[time]) for time in times),
            "FAILED" if result["error"] else result["kernel"] or "",
        ]
        for result in results
    ]
    yield from _table(["call", "weights", *(f"{_TIMES[t]} us" for t in times), "our kernel"], rows)
    if section["timed_once"]:
        yield "These calls are slow, so each time is that of a single, first call."
    yield from (f"{r['name']} FAILED: {r['error']}" for r in results if r["error"])
    yield from section["notes"]
    for time in times:
        if name := section["fastest"][time]:
            yield f"Fastest {_TIMES[time]}: {name}"

    yield "\nKernels launched" if is_cuda else "\nOperators run"
    for result in results:
        if result["launches"] or result["launches_note"]:
            yield f"  {result['name']}"
            yield from map(_launch_line, result["launches"] or ())
        if result["launches_note"]:
            yield f"    {result['launches_note']}"

    by_reason = collections.defaultdict(list)
    for name, reason in section["absent"].items():
        by_reason[reason].append(name)
    if by_reason:
        yield "\nNot run"
        yield from (f"  {', '.join(names)}: {reason}" for reason, names in by_reason.items())


def _launch_line(launch: Document) -> str:
    name = launch["name"]
    return f"    {launch['count']} x {name[:_MAX_NAME]}{'...' * (len(name) > _MAX_NAME)}"


def _us(time: float | None) -> str:
    return "-" if time is None else f"{time:.1f}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        cells = (
            cell.rjust(width) if title.endswith(" us") else cell.ljust(width)
            for cell, title, width in zip(row, header, widths, strict=True)
        )
        yield "  ".join(cells).rstrip()
