"""The `build_ext` command: builds the kernels if the machine can, and records what happened."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from build_support import BuildError, NoKernels, dependencies
from build_support.architectures import target_architectures
from build_support.compiler import Compiler
from build_support.machine import dotted
from build_support.sources import select_sources
from build_support.toolkit import find_toolkit, has_host_compiler

_ROOT = Path(__file__).resolve().parent.parent
# Not `build_temp`, which is a new folder in every editable install.
_CACHE = _ROOT / "build/kernels"


@contextmanager
def _sole_use_of(folder: Path) -> Iterator[None]:
    import fcntl  # not on every platform that can install without kernels

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class BuildKernels(build_ext):
    _record: dict[str, Any]

    def run(self) -> None:
        (extension,) = self.extensions
        library = Path(self.get_ext_fullpath(extension.name))
        try:
            self._toolkit = find_toolkit()
            with _sole_use_of(_CACHE):
                super().run()
        except NoKernels as reason:
            self.warn(f"building no kernels: {reason}")
            self._record = {"skipped": str(reason)}
            self.extensions = []
            library.unlink(missing_ok=True)  # an earlier build's would not match these sources
        library.parent.mkdir(parents=True, exist_ok=True)
        library.with_name("_build.json").write_text(json.dumps(self._record, indent=2) + "\n")

    def build_extension(self, ext: Extension) -> None:
        if not has_host_compiler():
            raise BuildError("nvcc needs a C++ compiler: install g++, or set CC and CXX")
        toolkit = self._toolkit or dependencies.toolkit_from_wheels(_CACHE)
        targets = target_architectures(toolkit.capabilities())
        cutlass = dependencies.cutlass_headers(_CACHE)
        cublas = dependencies.cublas_headers(toolkit, _CACHE)
        selection = select_sources(_ROOT / "csrc", targets, with_cublas=cublas is not None)
        headers = [_ROOT / "csrc", cutlass, dependencies.pybind11_headers(_CACHE)]

        compiler = Compiler(self.compiler, toolkit)
        objects = compiler.compile(
            selection, headers + ([cublas] if cublas else []), _CACHE / "obj"
        )
        compiler.link(objects, Path(self.get_ext_fullpath(ext.name)))
        self._record = {
            "architectures": list(map(str, targets)),
            "features": selection.features,
            "nvcc": dotted(toolkit.version),
            "cutlass": dependencies.cutlass_version(cutlass),
        }
