"""Describes this install, then runs and checks one MoE-shaped group_gemm."""

from __future__ import annotations

import argparse
import shlex
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

import gemm_dispatch
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.backends.native.extension import build_record
from gemm_dispatch.dispatch.table import table_paths
from gemm_dispatch.dispatch.table_file import TableError, read_table
from gemm_dispatch.exits import exit_after
from gemm_dispatch.problem import Device

_COUNTS = [3, 0, 41, 1, 0, 150, 8, 17]
_OTHER_COMMANDS = "tune", "probe", "compat"


def main(argv: Sequence[str] | None = None) -> int:
    _parse(sys.argv[1:] if argv is None else argv)
    device = Device.current()
    print(f"gemm_dispatch {gemm_dispatch.__version__}, torch {torch.__version__}")
    _section("build", [_build()])
    _section("device", [_card(device) if device.is_cuda else f"{device.name}; no CUDA device"])
    _section("backends", (f"{n:<8} {b.missing(device) or 'ready'}" for n, b in BACKENDS.items()))
    _section("tables", (f"{name}: {_table(path)}" for name, path in table_paths(device).items()))
    try:
        _check_group_gemm(device)
    except (RuntimeError, ValueError) as error:
        print(f"\nFAILED: {error}", file=sys.stderr)
        return 1
    return 0


def _parse(argv: Sequence[str]) -> None:
    others = ", ".join(f"%(prog)s.{command}" for command in _OTHER_COMMANDS)
    parser = argparse.ArgumentParser(
        "python -m gemm_dispatch", description=__doc__, epilog=f"Other commands: {others}"
    )
    parser.add_argument(
        "--version", action="version", version=f"gemm_dispatch {gemm_dispatch.__version__}"
    )
    if argv and argv[0] in _OTHER_COMMANDS:
        parser.error(f"run `{parser.prog}.{shlex.join(argv)}`, with a dot")
    parser.parse_args(argv)


def _section(title: str, lines: Iterable[str]) -> None:
    print(f"\n{title}\n" + textwrap.indent("\n".join(lines), "  "))


def _build() -> str:
    record = build_record()
    if "skipped" in record:
        return f"no kernels: {record['skipped']}"
    architectures = ", ".join(record["architectures"])
    if "corex" in record:
        return (
            f"portable GEMM kernels for {architectures}, by CoreX in {record['corex']}\n"
            "routing, quantising and the steps around a layer's GEMMs use torch's ops"
        )
    return f"kernels for {architectures}, by nvcc {record['nvcc']} with CUTLASS {record['cutlass']}"


def _card(device: Device) -> str:
    major, minor = device.capability
    return f"{device.name}, compute capability {major}.{minor}, {device.multiprocessors} SMs"


def _table(path: Path) -> str:
    try:
        entries = sum(map(len, read_table(path).values()))
    except TableError as error:
        return f"ignored: {error}"
    return f"{entries or 'no'} {'entry' if entries == 1 else 'entries'} in {path}"


def _check_group_gemm(device: Device) -> None:
    n, k = (1536, 2048) if device.is_cuda else (192, 256)
    dtype = torch.float16 if device.is_cuda and device.capability < (8, 0) else torch.bfloat16
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(sum(_COUNTS), k, generator=generator).to(dtype)
    weights = (torch.randn(len(_COUNTS), n, k, generator=generator) * k**-0.5).to(dtype)
    counts = torch.tensor(_COUNTS, dtype=torch.int32)
    arguments = [tensor.to(device.handle) for tensor in (x, weights, counts)]
    _section("check", [str(gemm_dispatch.explain("group_gemm", *arguments))])

    result = gemm_dispatch.group_gemm(arguments[0], arguments[1], arguments[2]).cpu().double()
    experts = zip(x.double().split(_COUNTS), weights, strict=True)
    exact = torch.cat([rows @ w.double().T for rows, w in experts])
    # One rounding of a sum that is about 1 in size and was accumulated in fp32.
    rounding, summing = torch.finfo(dtype).eps / 2, k * torch.finfo(torch.float32).eps
    wrong = (~torch.isclose(result, exact, rtol=rounding, atol=summing)).nonzero()
    if len(wrong):
        row, col = wrong[0].tolist()
        raise RuntimeError(
            f"{len(wrong)} of {exact.numel()} elements are wrong; "
            f"[{row}, {col}] is {result[row, col]:.6g}, not {exact[row, col]:.6g}"
        )
    print(f"\nOK: all {exact.numel()} elements agree with float64")


if __name__ == "__main__":
    exit_after(main)
