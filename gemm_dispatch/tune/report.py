"""Prints table entries."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from gemm_dispatch.dispatch.table import table_paths
from gemm_dispatch.dispatch.table_file import Entry, TableError, read_table
from gemm_dispatch.problem import Device

Row = tuple[str, int, Entry]
"""A key, a bucket and their entry."""


def print_entries(rows: Sequence[Row]) -> None:
    if not rows:
        return
    width = max(len(entry.timings[0].kernel) for _, _, entry in rows) + 2
    columns = f"{{:>9}}  {{:<{width}}}{{:>10}}{{:>12}}{{:>16}}"
    print(columns.format("rows", "kernel", "us", "over torch", "heuristic/best"))
    over_torch, regrets, last_key = [], [], None
    for key, bucket, entry in rows:
        if key != last_key:
            print(last_key := key)
        best, regret = entry.timings[0], entry.heuristic_over_best
        over_torch.append(entry.torch_us / best.microseconds)
        regrets += [regret] if regret else []
        ratios = f"{over_torch[-1]:.2f}x", f"{regret:.2f}" if regret else "failed"
        print(columns.format(bucket, best.kernel, f"{best.microseconds:.1f}", *ratios))
    mean_regret = f"{statistics.geometric_mean(regrets):.3f}" if regrets else "failed"
    mean_gain = f"{statistics.geometric_mean(over_torch):.2f}x"
    print(f"{'geometric mean':<{width + 21}}{mean_gain:>12}{mean_regret:>16}")


def print_tables(device: Device) -> list[TableError]:
    """Prints `device`'s tables, names those of other cards, and returns what could not be read."""
    errors = []
    for source, path in table_paths(device).items():
        try:
            table = read_table(path)
        except TableError as error:
            errors.append(error)
            continue
        rows = [
            (key, int(bucket), Entry.from_json(stored))
            for key, buckets in table.items()
            for bucket, stored in buckets.items()
        ]
        print(f"{source} for {device.name}: {len(rows)} entries in {path}")
        print_entries(rows)
        if others := sorted(other.name for other in path.parent.glob("*.json") if other != path):
            print(f"beside it, for other devices: {', '.join(others)}")
        print()
    return errors
