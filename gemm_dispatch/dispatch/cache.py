"""What has been worked out for a call's signature, within a bound."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import ClassVar, Generic, TypeVar

V = TypeVar("V")


class Cache(Generic[V]):
    capacity = 4096
    instances: ClassVar[list[Cache[object]]] = []

    def __init__(self) -> None:
        self._values: dict[Hashable, V] = {}
        self._writing = threading.Lock()
        self.instances.append(self)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self._values)

    def get(self, key: Hashable) -> V | None:
        try:
            return self._values.get(key)
        except TypeError:  # an unhashable argument, which the op's checks will name
            return None

    def put(self, key: Hashable, value: V) -> None:
        with self._writing:
            if len(self._values) >= self.capacity:
                del self._values[next(iter(self._values))]  # tracking use would slow every hit
            self._values[key] = value

    def clear(self) -> None:
        with self._writing:
            self._values.clear()
