"""What users rely on, pinned in data/public_interface.txt. A failure prints the lines to add.

A line may gain an option with a default. One that goes, or changes otherwise, breaks its users.
"""

import importlib
import inspect
import re
from pathlib import Path

import pytest
from harness.commands import parser_of

import gemm_dispatch
from gemm_dispatch import compat
from gemm_dispatch.backends import BACKENDS

PINNED = Path(__file__).parent / "data" / "public_interface.txt"
MODULES = [
    "gemm_dispatch",
    "gemm_dispatch.integrations.transformers",
    "gemm_dispatch.parallel",
    *(f"gemm_dispatch.compat.{name}" for name in compat.__all__),
]
COMMANDS = {
    "gemm_dispatch": [],
    "gemm_dispatch.compat": ["script.py"],
    "gemm_dispatch.probe": [],
    "gemm_dispatch.tune": [],
}


def assert_pinned(section, lines):
    rows = (row.partition(": ") for row in PINNED.read_text().splitlines())
    pinned, found = {line for name, _, line in rows if name == section}, set(lines)
    changes = [f"gone:\n{section}: {line}" for line in sorted(pinned - found)]
    changes += [f"new:\n{section}: {line}" for line in sorted(found - pinned)]
    assert found and not changes, "\n".join(changes)


def spelled(name, value):
    if inspect.isclass(value):
        members = [member for member in dir(value) if not member.startswith("_")]
        return [line for m in members for line in spelled(f"{name}.{m}", getattr(value, m))]
    if not callable(value):
        return [name]
    parameters = inspect.signature(value).parameters.values()
    return [f"{name}{inspect.Signature([p.replace(annotation=p.empty) for p in parameters])}"]


@pytest.mark.parametrize("name", MODULES)
def test_names_and_signatures(name):
    if "transformers" in name:
        pytest.importorskip("transformers")
    members = vars(importlib.import_module(name))
    own = [n for n, value in members.items() if getattr(value, "__module__", "") == name]
    public = members.get("__all__", [n for n in own if not n.startswith("_")])
    assert_pinned(name, (line for n in public for line in spelled(n, members[n])))


@pytest.mark.parametrize("command", COMMANDS)
def test_flags(command):
    actions = parser_of(command, COMMANDS[command])._actions
    flags = (flag for action in actions for flag in action.option_strings or [action.dest])
    assert_pinned(f"python -m {command}", flags)


def test_environment_variables():
    sources = (
        path.read_text("utf-8") for path in Path(gemm_dispatch.__file__).parent.rglob("*.py")
    )
    assert_pinned("variable", re.findall(r'"(GEMM_DISPATCH_\w+)"', "".join(sources)))


def test_backend_names():
    assert_pinned("backend", set(BACKENDS) - {"ixformer"})  # listed only where it is installed
