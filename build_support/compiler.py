"""Compiles and links with torch's `cpp_extension` and ninja, leaving libtorch out."""

from __future__ import annotations

import os
import shlex
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from setuptools import Distribution

from build_support import BuildError, say
from build_support.machine import available_memory, dotted, job_count
from build_support.sources import Selection
from build_support.toolkit import Toolkit

_COMMON_FLAGS = ["-std=c++17", "-O3", "-DNDEBUG"]
CXX_FLAGS = [*_COMMON_FLAGS, "-g0", "-fvisibility=hidden"]
_NVCC_FLAGS = [
    *_COMMON_FLAGS,
    "--expt-relaxed-constexpr",
    "-Xcompiler=-fvisibility=hidden",
    "-Xptxas=--warn-on-spills",
    # torch turns these operators off for the sake of its own half types.
    "-U__CUDA_NO_HALF_OPERATORS__",
    "-U__CUDA_NO_HALF_CONVERSIONS__",
    "-U__CUDA_NO_HALF2_OPERATORS__",
    "-U__CUDA_NO_BFLOAT16_CONVERSIONS__",
]


class Compiler:
    """Wraps setuptools' C compiler object, whose `compile` torch replaces with a ninja build."""

    def __init__(self, c_compiler: Any, toolkit: Toolkit) -> None:
        import torch
        from torch.utils.cpp_extension import BuildExtension

        jobs = job_count(len(os.sched_getaffinity(0)), available_memory())
        os.environ["MAX_JOBS"] = str(jobs)
        os.environ.setdefault("PYTORCH_NVCC", shlex.quote(str(toolkit.nvcc)))
        # Finds this environment's ninja even when the environment is not activated.
        os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        # A CPU build of torch would not have nvcc list the headers that each file depends on.
        torch.version.cuda = dotted(toolkit.version)

        # Given no extension, torch sets the compiler up and skips its demand that nvcc match
        # its own CUDA version, which matters only to code that links libtorch.
        torch_command = BuildExtension(Distribution())
        if not torch_command.use_ninja:
            raise BuildError("a build without isolation needs `pip install ninja` first")
        torch_command.compiler, torch_command.extensions = c_compiler, []
        torch_command.build_extensions()

        c_compiler.set_include_dirs([])  # they can name a temporary environment
        self._compiler = c_compiler
        self._toolkit = toolkit

    def compile(self, selection: Selection, headers: Sequence[Path], folder: Path) -> list[str]:
        """Brings the object files under `folder` up to date and returns them."""
        python_headers = Path(sysconfig.get_path("include"))
        include_dirs = dict.fromkeys([*headers, *self._toolkit.include_dirs, python_headers])
        macros = [(f"GEMM_DISPATCH_WITH_{name.upper()}", None) for name in selection.features]
        objects: list[str] = []
        # torch takes one set of flags per ninja build.
        for part, (targets, sources) in enumerate(selection.sources.items(), start=1):
            names = ", ".join(map(str, targets))
            say(f"compiling for {names} (part {part} of {len(selection.sources)})")
            gencode = [flag for target in targets for flag in target.nvcc_flags()]
            objects += self._compiler.compile(
                [os.path.relpath(source) for source in sources],
                output_dir=str(folder / "_".join(map(str, targets))),
                macros=macros,
                include_dirs=list(map(str, include_dirs)),
                extra_postargs={"cxx": list(CXX_FLAGS), "nvcc": _NVCC_FLAGS + gencode},
            )
        return objects

    def link(self, objects: list[str], library: Path) -> None:
        library.unlink(missing_ok=True)  # or a change in the list of objects would go unnoticed
        self._compiler.link_shared_object(
            objects,
            str(library),
            libraries=["cudart_static", "dl", "pthread", "rt"],
            library_dirs=list(map(str, self._toolkit.library_dirs)),
            extra_postargs=["-Wl,--exclude-libs,ALL"],  # torch has a CUDA runtime of its own
            target_lang="c++",
        )
