"""Reads the fields of a quantisation config, and matches the modules that they name."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

Fields = dict[str, Any]
Names = Collection[str]
"""The spellings of one module's name."""

_NAME = re.compile(r"[\w.]*")
_QUOTED = re.compile(r"true|false|-?(0|[1-9][0-9]{0,18})(\.[0-9]+)?(e[-+]?[0-9]+)?")
_MAX_DEPTH = 64


def unquoted(value: Any, depth: int = 0) -> Any:
    """JSON with each quoted number or boolean, at any depth, as what it spells."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"the config is nested over {_MAX_DEPTH} deep")
    if isinstance(value, dict):
        return {name: unquoted(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [unquoted(item, depth + 1) for item in value]
    spelled = isinstance(value, str) and _QUOTED.fullmatch(value.strip().lower())
    return json.loads(spelled[0]) if spelled else value


def section(fields: Fields, name: str) -> Fields:
    if not isinstance(value := fields.get(name) or {}, dict):
        raise ValueError(f"quantization_config's {name} must be an object, got {value!r:.60}")
    return value


def strings(fields: Fields, name: str) -> list[str]:
    value = fields.get(name) or []
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError(f"quantization_config's {name} must be a list of names, got {value!r:.60}")
    return value


def flag(fields: Fields, name: str, default: bool) -> bool:
    if (value := fields.get(name)) not in (None, True, False):
        raise ValueError(f"{name} must be true or false, got {value!r:.60}")
    return default if value is None else bool(value)


def is_routed(names: Names) -> bool:
    return any("experts" in name.split(".") for name in names)


def is_target(target: str, names: Names, to_ignore: bool = False) -> bool:
    """compressed-tensors names modules in full, by `re:` and a pattern, or by class."""
    if target.startswith("re:"):
        return matches(target.removeprefix("re:"), names, to_ignore)
    is_experts_class = re.fullmatch(r"(?!\w*Shared)\w*(Experts|FusedMoE)", target)
    return target in names or target == "Linear" or bool(is_experts_class and is_routed(names))


def first_listed(entries: Collection[str], names: Names, wildcards: bool = False) -> str | None:
    """An entry is whole parts of a name, so `gate` is not `gate_proj`; or else a pattern."""
    if exact := next((name for name in names if name in entries), None):
        return exact
    dotted = "".join(f".{name}.\n" for name in names)
    parts = set(dotted.split("."))  # rules most entries out, and there may be thousands

    def fits(entry: str) -> bool:
        if _NAME.fullmatch(entry):
            return parts.issuperset(entry.split(".")) and f".{entry.strip('.')}." in dotted
        if wildcards:
            return any(fnmatchcase(name, entry) for name in names)
        return matches(entry, names, to_ignore=True)

    return next(filter(fits, entries), None)


def matches(pattern: str, names: Names, to_ignore: bool = False) -> bool:
    try:
        compiled = re.compile(pattern)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"quantization_config has a bad pattern, {pattern!r:.200}: {error}"
        ) from None
    # "All but this" fits every spelling that the model does not use.
    return (all if to_ignore and "(?!" in pattern else any)(map(compiled.match, names))
