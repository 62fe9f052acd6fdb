"""The `build_ext` command: builds the kernels if the machine can, and records what happened."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from build_support import BuildError, NoKernels, dependencies, say
from build_support.architectures import target_architectures
from build_support.compiler import CXX_FLAGS, Compiler
from build_support.corex import Corex
from build_support.machine import dotted
from build_support.sources import portable_sources, select_sources
from build_support.toolkit import Toolkit, find_toolkit, has_host_compiler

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
            say(f"building no kernels: {reason}")
            self._record = {"skipped": str(reason)}
            self.extensions = []
            library.unlink(missing_ok=True)  # an earlier build's would not match these sources
        library.parent.mkdir(parents=True, exist_ok=True)
        library.with_name("_build.json").write_text(json.dumps(self._record, indent=2) + "\n")

    def build_extension(self, ext: Extension) -> None:
        library = Path(self.get_ext_fullpath(ext.name))
        if isinstance(self._toolkit, Corex):
            self._build_with_corex(self._toolkit, library)
        else:
            self._build_with_nvcc(self._toolkit, library)
        try:
            ctypes.CDLL(str(library.resolve()))  # the linker lets a missing definition through
        except OSError as error:
            raise BuildError(f"the kernels compiled but do not load: {error}") from error

    def _build_with_corex(self, corex: Corex, library: Path) -> None:
        architectures = corex.architectures()
        with_cublas = (corex.root / "include/cublas_v2.h").exists()
        flags = [*CXX_FLAGS, f"-I{_ROOT / 'csrc'}", f"-I{dependencies.pybind11_headers(_CACHE)}"]
        flags += ["-DGEMM_DISPATCH_WITH_CUBLAS"] if with_cublas else []
        sources = portable_sources(_ROOT / "csrc", with_cublas)
        corex.link(corex.compile(sources, architectures, flags, _CACHE / "corex"), library)
        self._record = {
            "architectures": architectures,
            "features": ["cublas"] if with_cublas else [],
            "corex": str(corex.root),
        }

    def _build_with_nvcc(self, installed: Toolkit | None, library: Path) -> None:
        if not has_host_compiler():
            raise BuildError("nvcc needs a C++ compiler: install g++, or set CC and CXX")
        toolkit = installed or dependencies.toolkit_from_wheels(_CACHE)
        targets = target_architectures(toolkit.capabilities())
        cutlass = dependencies.cutlass_headers(_CACHE)
        cublas = dependencies.cublas_headers(toolkit, _CACHE)
        selection = select_sources(_ROOT / "csrc", targets, with_cublas=cublas is not None)
        headers = [_ROOT / "csrc", cutlass, dependencies.pybind11_headers(_CACHE)]

        compiler = Compiler(self.compiler, toolkit)
        objects = compiler.compile(
            selection, headers + ([cublas] if cublas else []), _CACHE / "obj"
        )
        compiler.link(objects, library)
        self._record = {
            "architectures": list(map(str, targets)),
            "features": selection.features,
            "nvcc": dotted(toolkit.version),
            "cutlass": dependencies.cutlass_version(cutlass),
        }
