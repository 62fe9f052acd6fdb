"""Lists what torch and this library launch for one shape, and what each call costs."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Sequence

from gemm_dispatch import __version__
from gemm_dispatch.dispatch.steering import backend_named, forced_backend
from gemm_dispatch.probe import report, trial
from gemm_dispatch.probe.entrants import decode_lineup, matmul_lineup
from gemm_dispatch.problem import Device
from gemm_dispatch.tune.commands import FAILED, INTERRUPTED, complain, parse_count
from gemm_dispatch.tune.host_memory import is_out_of_memory
from gemm_dispatch.tune.jobs.shapes import DTYPES, FLOATS, Shape, dtype_named, require_sound


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    device = Device.current()
    # On most CPUs, torch takes minutes over the default shape in fp16.
    dtype = args.dtype or ("float16" if device.is_cuda else "float32")
    shape = Shape(args.m, args.k, args.n, dtype=dtype, experts=args.experts)
    try:
        require_sound(shape)
        if forced := forced_backend():
            backend_named(forced)  # refuses an unknown name
    except ValueError as error:
        return complain(error)

    if not device.is_cuda:
        os.environ.setdefault("KINETO_LOG_LEVEL", "5")  # or it logs the lack of a GPU as an error
        if dtype != "float32":
            print(f"On a CPU, a large product in {dtype} can take minutes.", file=sys.stderr)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a vendor's package may greet as it loads
            lineups = matmul_lineup(shape, device), decode_lineup(shape, device)
            matmul, decode = trial.run(lineups, device.handle)
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            return complain(f"{shape} does not fit in the memory of {device.name}")
        print(f"error: {error}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        return INTERRUPTED

    found = report.document(device, shape, matmul, decode)
    print(json.dumps(found, indent=2) if args.json else report.text(found))
    results = *matmul.results, *decode.results
    return FAILED if any(result.kernel and result.error for result in results) else 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m gemm_dispatch.probe", description=__doc__)
    for flags, default, meaning in (
        (("-m", "--m"), 256, "rows of the input"),
        (("-n", "--n"), 11008, "columns of the result"),
        (("-k", "--k"), 4096, "columns of the input"),
        (("--experts",), 8, "those that the decoded token goes to"),
    ):
        parser.add_argument(
            *flags, type=parse_count, default=default, help=f"{meaning} (default: {default})"
        )
    parser.add_argument(
        "--dtype",
        type=dtype_named,
        choices=FLOATS,
        help=f"or {', '.join(DTYPES)} (default: float16 on a GPU, float32 on a CPU)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    parser.add_argument("--version", action="version", version=f"gemm_dispatch {__version__}")
    return parser.parse_args(argv)
