"""Checks what a plug-in uses of its engine, before any of it is used."""

from __future__ import annotations

import inspect
import pkgutil
from typing import NamedTuple


class Hooks(NamedTuple):
    """Each hook is a `module:name`, with the names of its parameters."""

    engine: str
    tested: tuple[str, ...]
    exactly: dict[str, str]
    """One more parameter would be an option of a layer that we ignore."""
    at_least: dict[str, str]

    def require(self) -> None:
        if differences := list(filter(None, map(self._difference, self.exactly | self.at_least))):
            version = pkgutil.resolve_name(f"{self.engine.lower()}:__version__")
            raise RuntimeError(
                f"gemm_dispatch cannot plug into {self.engine} {version}: "
                f"{'; '.join(differences)}. Use {self.engine} {' or '.join(self.tested)}, "
                f"or unset GEMM_DISPATCH_{self.engine.upper()}"
            )

    def _difference(self, hook: str) -> str | None:
        name = hook.partition(":")[2]
        try:
            function = pkgutil.resolve_name(hook)
        except (ImportError, AttributeError) as error:
            return f"it has no {name} ({error})"
        found = [each for each in inspect.signature(function).parameters if each != "self"]
        expected = (self.exactly | self.at_least)[hook].split()
        if found == expected or (hook in self.at_least and set(expected) <= set(found)):
            return None
        return f"its {name} takes ({', '.join(found)}), not ({', '.join(expected)})"
