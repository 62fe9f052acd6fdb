"""Recognises Iluvatar's CoreX, and compiles with its clang++: its nvcc only pretends to."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sysconfig
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from build_support import BuildError
from build_support.machine import answer_of, available_memory, dotted, job_count, visible_cards

_ARCHITECTURES = {"7.0": "ivcore10", "7.1": "ivcore11"}  # by the capability that a card reports


@dataclass(frozen=True)
class Corex:
    root: Path

    @property
    def clang(self) -> Path:
        return self.root / "bin/clang++"

    @staticmethod
    def owning(folder: Path) -> Corex | None:
        """The CoreX whose `bin` is `folder`, or whose nvcc `folder` has a link to."""
        for place in dict.fromkeys([folder.resolve(), (folder / "nvcc").resolve().parent]):
            corex = Corex(place.parent)
            if place.name == "bin" and os.access(corex.clang, os.X_OK) and corex._is_genuine():
                return corex
        return None

    def _is_genuine(self) -> bool:
        if self.root.name.lower().startswith("corex") or (self.root / "bin/ixsmi").exists():
            return True
        macros = answer_of(self.clang, "-x", "ivcore", "-dM", "-E", os.devnull)
        return "__ILUVATAR__" in macros

    def language(self) -> str:
        """CoreX 3 compiles kernels as `cuda`."""
        answer = answer_of(self.clang, "-x", "ivcore", "-###", "-c", os.devnull)
        return "cuda" if "language not recognized" in answer else "ivcore"

    def architectures(self) -> list[str]:
        """`TORCH_CUDA_ARCH_LIST`, else the visible cards, else the card this release is for."""
        words = re.findall(r"[^;,\s]+", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
        origin = "TORCH_CUDA_ARCH_LIST has" if words else "a card reports compute capability"
        names = set()
        for word in words or map(dotted, visible_cards()):
            name = _ARCHITECTURES.get(word.removesuffix("+PTX"), word)
            if not re.fullmatch(r"ivcore\d+", name):
                raise BuildError(
                    f"{origin} {word!r}, which CoreX in {self.root} does not compile for; set "
                    "TORCH_CUDA_ARCH_LIST to 7.0, 7.1 or a name like ivcore11, or point CUDA_HOME "
                    "at another toolkit"
                )
            names.add(name)
        return sorted(names) or ["ivcore11" if self.language() == "ivcore" else "ivcore10"]

    def compile(
        self,
        sources: Sequence[Path],
        architectures: Sequence[str],
        flags: Sequence[str],
        folder: Path,
    ) -> list[Path]:
        """Compiles every one of `sources` into `folder`, and returns the object files."""
        # Host files need the macro too, and clang++ defines it only for kernels.
        shared = ["-fPIC", "-D__ILUVATAR__", *flags]
        shared += [f"-I{self.root / 'include'}", f"-I{sysconfig.get_path('include')}"]
        for_kernels = ["-x", self.language(), f"--cuda-path={self.root}"]
        for_kernels += [f"--cuda-gpu-arch={name}" for name in architectures]

        def compile_one(source: Path) -> Path:
            output = folder / f"{source.parent.name}_{source.name}.o"
            own = for_kernels if source.suffix == ".cu" else []
            self._run([*shared, *own, "-c", str(source)], output)
            return output

        jobs = job_count(len(os.sched_getaffinity(0)), available_memory())
        with ThreadPoolExecutor(jobs) as pool:
            return list(pool.map(compile_one, sources))

    def link(self, objects: Sequence[Path], library: Path) -> None:
        runtime = self.root / "lib64"
        libraries = [f"-L{runtime}", f"-Wl,-rpath,{runtime}", "-lcudart", "-ldl", "-pthread"]
        self._run(["-shared", *map(str, objects), *libraries], library)

    def _run(self, arguments: Sequence[str], output: Path) -> None:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.unlink(missing_ok=True)
        command = [str(self.clang), *arguments, "-o", str(output)]
        print(shlex.join(command), flush=True)
        if subprocess.run(command, check=False).returncode or not output.exists():
            raise BuildError(f"CoreX's clang++ did not make {output.name}: {shlex.join(command)}")
