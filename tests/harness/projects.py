"""Copies of the project, and ways to build them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


HOPPER_DRIVER = """
    int cuInit(int flags) { return 0; }
    int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
    int cuDeviceGetCount(int* count) { *count = 1; return 0; }
    int cuDeviceGet(int* card, int index) { *card = index; return 0; }
    int cuDeviceGetAttribute(int* value, int name, int card) {
      *value = name == 75 ? 9 : 0;
      return 0;
    }"""


def run(*command, cwd, succeeds=True, **variables):
    unset = ("TORCH_CUDA_ARCH_LIST", "PYTHONPATH")
    env = {name: value for name, value in os.environ.items() if name not in unset}
    result = subprocess.run(
        command,
        cwd=cwd,
        env=env | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (result.returncode == 0) == succeeds, result.stdout[-6000:]
    return result.stdout


def make_environment(folder, python=sys.executable):
    run(python, "-m", "venv", "environment", cwd=folder)
    return folder / "environment/bin/python"


def copy_project(folder):
    ignored = (".*", "build", "dist", "*.egg-info", "__pycache__", "*.so", "_build.json")
    return shutil.copytree(ROOT, folder / "project", ignore=shutil.ignore_patterns(*ignored))


def make_sdist(project):
    script = "from build_support import backend; backend.build_sdist('dist')"
    run(sys.executable, "-c", script, cwd=project)
    (sdist,) = (project / "dist").iterdir()
    return sdist


def make_repository(project):
    shutil.copy(ROOT / ".gitignore", project)  # which could hide a file that the build needs
    author = ("-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "--all"), (*author, "commit", "--message", "Everything")):
        run("git", *command, cwd=project)
    return project


def make_driver(folder, version=13000):
    (folder / "driver.c").write_text(HOPPER_DRIVER)
    flags = "-shared", "-fPIC", f"-DVERSION={version}"
    run("cc", *flags, "driver.c", "-o", "libcuda.so.1", cwd=folder)


def build_in_place(project, **options):
    return run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=project, **options)


def record_of(project):
    return json.loads((project / "gemm_dispatch/_build.json").read_text())
