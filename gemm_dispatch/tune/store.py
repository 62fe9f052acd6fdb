"""Keeps the user's table up to date, beside other tuners."""

from __future__ import annotations

import os
import time
from pathlib import Path

from gemm_dispatch.dispatch.plans import forget_plans
from gemm_dispatch.dispatch.table import forget_tables, table_paths
from gemm_dispatch.dispatch.table_file import (
    MAX_BYTES,
    Entry,
    Table,
    TableError,
    read_table,
    table_text,
)
from gemm_dispatch.dispatch.table_key import AnyKey, bucket
from gemm_dispatch.problem import Device
from gemm_dispatch.tune.rewrite import rewrite
from gemm_dispatch.tune.table_lock import locked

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
        """After a `TableError` the file is as it was, and another call tries again."""
        if not self._unsaved:
            return
        cpu_before = time.thread_time()
        self._table, self._unsaved = self._merge(), {}
        self._next_save = time.monotonic() + _WORK_PER_SAVE * (time.thread_time() - cpu_before)
        forget_tables()
        forget_plans()

    def _merge(self) -> Table:
        # A link stays a link, and all the links to one table share its lock.
        path = Path(os.path.realpath(self.path))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with locked(path):
                table = read_table(path)
                for key, buckets in self._unsaved.items():
                    table.setdefault(key, {}).update(buckets)
                content = table_text(table, self._device_name).encode()
                if len(content) > MAX_BYTES:
                    raise TableError(
                        f"{path} would pass the limit of {MAX_BYTES >> 20} MB, and is left as it "
                        "was; point GEMM_DISPATCH_CACHE_DIR at another folder to tune more"
                    )
                rewrite(path, content, dry_run=not self._unsaved)
                return table
        except OSError as error:
            raise TableError(
                f"cannot write to {path} or its folder: {error.strerror or error}; "
                "point GEMM_DISPATCH_CACHE_DIR at a folder that you can write to"
            ) from None
