"""Stands in for a compiler, and hands out the objects that ROOT's own build made.

Usage: reusing_compiler.py ROOT ROOTS_PYTHON_HEADERS COMPILER ARGUMENT...
"""

import os
import shutil
import sys
from pathlib import Path

OBJECTS = "/build/kernels/obj/"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {(str(path.relative_to(folder)), path.read_bytes()) for path in files}


def main(root, python_headers, *command):
    output = command[command.index("-o") + 1] if "-o" in command else ""
    project, is_object, name = output.rpartition(OBJECTS)
    # Only C++ files include Python's headers.
    is_for_another_python = f"-I{python_headers}" not in command and any(
        word.endswith(".cpp") for word in command
    )
    if not is_object or is_for_another_python:
        os.execvp(command[0], command)
    # A real compiler would miss a header that the sdist or git left out.
    if differing := contents(Path(project, "csrc")) ^ contents(Path(root, "csrc")):
        sys.exit(f"csrc differs from {root}'s in {sorted({path for path, _ in differing})}")
    shutil.copyfile(root + OBJECTS + name, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
