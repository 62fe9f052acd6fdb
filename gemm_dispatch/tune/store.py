"""Writes the user's table, safely beside other tuners and under readers."""

from __future__ import annotations

import os
import time
from pathlib import Path

from filelock import FileLock

from gemm_dispatch.dispatch.plans import forget_plans
from gemm_dispatch.dispatch.table import forget_tables, table_paths
from gemm_dispatch.dispatch.table_file import Entry, Table, TableError, read_table, table_text
from gemm_dispatch.dispatch.table_key import AnyKey, bucket
from gemm_dispatch.problem import Device

_WORK_PER_SAVE = 30


class Store:
    """One device's user table. Raises `TableError` at once if it could not be saved later."""

    def __init__(self, device: Device) -> None:
        self.path = table_paths(device)["user table"]
        self._device_name = device.name
        self._unsaved: Table = {}
        self._next_save = 0.0
        self._table = self._merge()

    def get(self, key: AnyKey, rows: int) -> Entry | None:
        stored = self._table.get(str(key), {}).get(str(bucket(rows)))
        return Entry.from_json(stored) if stored else None

    def add(self, key: AnyKey, rows: int, entry: Entry) -> None:
        """Saves it now, unless the table is so large that saving would slow tuning down."""
        for table in (self._unsaved, self._table):
            table.setdefault(str(key), {})[str(bucket(rows))] = entry.to_json()
        if time.monotonic() >= self._next_save:
            self.save()

    def save(self) -> None:
        if not self._unsaved:
            return
        cpu_before = time.thread_time()
        self._table, self._unsaved = self._merge(), {}
        self._next_save = time.monotonic() + _WORK_PER_SAVE * (time.thread_time() - cpu_before)
        forget_tables()
        forget_plans()

    def _merge(self) -> Table:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock")):
                table = read_table(self.path)
                for key, buckets in self._unsaved.items():
                    table.setdefault(key, {}).update(buckets)
                # One name will do under the lock, and what a killed writer leaves does not pile up.
                aside = self.path.with_suffix(".tmp")
                _write_durably(aside, table_text(table, self._device_name))
                if self._unsaved:
                    aside.replace(self.path)
                else:
                    aside.unlink()
                return table
        except OSError as error:
            raise TableError(
                f"cannot write to {self.path.parent}: {error.strerror or error}; "
                "point GEMM_DISPATCH_CACHE_DIR at a folder that you can write to"
            ) from None


def _write_durably(path: Path, text: str) -> None:
    with path.open("wb") as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())
