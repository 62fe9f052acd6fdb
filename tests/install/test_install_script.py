"""`scripts/run`, in a copy of the project whose `.venv` has a stand-in for pip."""

import os
import subprocess
import sys

import pytest
from harness.projects import copy_project, make_driver, run
from harness.toolkits import write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="kernels build only on Linux")

PYTHON = """#!/bin/sh
[ "$1 $2" = "-m pip" ] || exec "{python}" "$@"
echo "${{GEMM_DISPATCH_SKIP_KERNELS:+no }}kernels" >> "{project}/installs"
. "{project}/pip.sh"
"""
COMMAND = "scripts/run", "-c", "print(6 * 7)"
SKIPPED = "No card is visible, so the kernels were skipped"


@pytest.fixture
def project(tmp_path, no_cuda, monkeypatch):
    project = copy_project(tmp_path)
    write(project / ".venv/bin/pip", mode=0o755)
    write(
        project / ".venv/bin/python", PYTHON.format(python=sys.executable, project=project), 0o755
    )
    write(project / "pip.sh")
    monkeypatch.setenv("LD_LIBRARY_PATH", no_cuda["LD_LIBRARY_PATH"])
    return project


def installs(project):
    return (project / "installs").read_text().splitlines()


def test_the_kernels_wait_for_a_card(project, tmp_path):
    assert SKIPPED in run(*COMMAND, cwd=project)
    assert run(*COMMAND, cwd=project) == "42\n"
    assert installs(project) == ["no kernels"]

    make_driver(tmp_path / "cuda")
    assert SKIPPED not in run(*COMMAND, cwd=project)
    (tmp_path / "cuda/libcuda.so.1").write_text("")  # losing the card must not lose the kernels
    assert run(*COMMAND, cwd=project) == "42\n"
    assert installs(project) == ["no kernels", "kernels"]


def test_a_named_architecture_is_built_without_a_card(project):
    run(*COMMAND, cwd=project)
    for _ in range(2):
        assert SKIPPED not in run(*COMMAND, cwd=project, TORCH_CUDA_ARCH_LIST="9.0")
    assert installs(project) == ["no kernels", "kernels"]


def test_another_host_compiler_installs_again(project):
    for compiler in ("g++", "g++", "clang++"):
        run(*COMMAND, cwd=project, TORCH_CUDA_ARCH_LIST="9.0", CXX=compiler)
    assert installs(project) == ["kernels", "kernels"]


def test_each_file_is_shown_while_the_rest_still_compile(project):
    (project / "pip.sh").write_text("""
        echo "  gemm_dispatch: compiling for 9.0a"
        echo "  [1/2] /bin/nvcc -I/a/csrc -c -c '/a b/csrc/hopper/k.cu' -o '/a b/csrc/k.o' -O3"
        timeout 30 head -n 1 > /dev/null""")  # fails unless the test has seen those lines
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"TORCH_CUDA_ARCH_LIST": "9.0"}
    with subprocess.Popen(COMMAND, cwd=project, env=environment, text=True, **pipes) as process:
        shown = [process.stderr.readline().strip() for _ in range(3)]
        assert process.communicate("\n") == ("42\n", "")
    assert shown[1:] == ["gemm_dispatch: compiling for 9.0a", "[1/2] csrc/hopper/k.cu"]


@pytest.mark.parametrize(
    "output", ["seq 99; echo the cause", "echo '  FAILED: k.o'; echo the cause; seq 99"]
)
@pytest.mark.parametrize("architecture", ["", "9.0"])
def test_a_failed_install_shows_why_and_is_tried_again(output, architecture, project):
    (project / "pip.sh").write_text(f"{output}; exit 1")
    for _ in range(2):
        shown = run(*COMMAND, cwd=project, succeeds=False, TORCH_CUDA_ARCH_LIST=architecture)
        assert "the cause" in shown
    assert len(installs(project)) == 2
