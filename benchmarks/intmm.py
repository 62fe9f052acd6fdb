"""Times both int8 ops against torch.mm on a list of shapes, and prints torchao's columns."""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

import gemm_dispatch
from gemm_dispatch.backends import BACKENDS
from gemm_dispatch.dispatch.table_key import Key
from gemm_dispatch.problem import Device
from gemm_dispatch.tune.commands import FAILED, complain
from gemm_dispatch.tune.jobs.shape_file import read_shapes
from gemm_dispatch.tune.jobs.shapes import FLOATS, INT8_OPS, Shape, dtype_named
from gemm_dispatch.tune.timer import measure
from gemm_dispatch.tune.workloads.arrays import plain
from gemm_dispatch.tune.workloads.contiguous import contiguous_calls
from gemm_dispatch.tune.workloads.gemm import GemmOperands
from gemm_dispatch.tune.workloads.reference import Reference

HEADER = "fn,m,k,n,fp_time,int_mm_time,ratio"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.intmm", description=__doc__)
    add = parser.add_argument
    add("--shapes", "--file_path", type=Path, required=True, metavar="FILE", help="a CSV of m,k,n")
    add("--dtype", type=dtype_named, choices=FLOATS, default="bfloat16", help="for rows with none")
    args = parser.parse_args(argv)
    try:
        shapes = _single_products(args.shapes)
    except ValueError as error:
        return complain(error)

    device, status = Device.current(), 0
    print(f"{device.name}; times are in ms, and ratio is fp_time / int_mm_time", file=sys.stderr)
    print(HEADER, flush=True)
    for op in INT8_OPS:
        for shape in (s for s in shapes if s.op == op or s.op not in INT8_OPS):
            dtype = shape.dtype if shape.dtype in FLOATS else args.dtype
            try:
                fp_ms, int_ms = _times_ms(op, shape, dtype, device.handle)
            except (MemoryError, RuntimeError, ValueError) as error:
                cause = str(error) or "it does not fit in memory"
                print(f"no time for {op} at {shape}: {cause}", file=sys.stderr)
                status = FAILED
                continue
            figures = (f"{figure:.6g}" for figure in (fp_ms, int_ms, fp_ms / int_ms))
            print(op, shape.m, shape.k, shape.n, *figures, sep=",", flush=True)
    return status


def _single_products(path: Path) -> list[Shape]:
    shapes = read_shapes(path)
    if all(shape.groups > 1 for shape in shapes):
        raise ValueError(f"{path}: every shape has a batch or experts, and the int8 ops take none")
    for shape in shapes:
        if shape.groups > 1:
            print(f"left out {shape}: the int8 ops take no batch or experts", file=sys.stderr)
    return [shape for shape in shapes if shape.groups == 1]


def _times_ms(op: str, shape: Shape, dtype: str, device: torch.device) -> tuple[float, float]:
    """Those of torch in `dtype` and of `op`, whose result is checked first."""
    torch.cuda.empty_cache()  # a capture cannot reclaim the pools of earlier graphs
    sizes = 1, shape.n, shape.k
    int_key = Key("batched_gemm", "int32", *sizes, x_scheme="int8", w_scheme="int8")
    integers = contiguous_calls(int_key, shape.m, device)
    floats = contiguous_calls(Key("batched_gemm", dtype, *sizes), shape.m, device)
    scales = []
    if op == "int_scaled_matmul":  # small enough for a result in fp16
        column = torch.linspace(1, 2, shape.m, device=device)[:, None] / 2**10
        scales.append(column.to(getattr(torch, dtype)))
    _check(integers[0], *scales)

    ours, theirs = getattr(gemm_dispatch, op), _scaled_mm if scales else torch.mm
    contestants = {
        "fp": [functools.partial(theirs, *_matrices(call), *scales) for call in floats],
        "int": [functools.partial(ours, *_matrices(call), *scales) for call in integers],
    }
    # Both sides must count the host's time, or neither.
    backend = BACKENDS[gemm_dispatch.explain(op, *_matrices(integers[0]), *scales).backend]
    us = measure(contestants, device, eager=() if backend.is_capturable else contestants)
    return us["fp"] / 1000, us["int"] / 1000


def _matrices(call: GemmOperands) -> tuple[Tensor, Tensor]:
    return plain(call.x)[0], plain(call.w)[0].T


def _scaled_mm(a: Tensor, b: Tensor, scales: Tensor) -> Tensor:
    return torch.mm(a, b) * scales


def _check(call: GemmOperands, scales: Tensor | None = None) -> None:
    product = gemm_dispatch.int_matmul(*_matrices(call))
    if wrong := Reference(call).mismatch(product[None]):
        raise RuntimeError(f"wrong result: {wrong}")
    if scales is not None:
        result = gemm_dispatch.int_scaled_matmul(*_matrices(call), scales)
        expected = (product * scales.float()).to(scales.dtype)
        if not torch.allclose(result, expected, rtol=2 * torch.finfo(scales.dtype).eps, atol=0):
            raise RuntimeError("wrong result: it is not the exact product times the scales")


if __name__ == "__main__":
    sys.exit(main())
