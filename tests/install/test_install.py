"""Builds and installs copies of the project. The slow tests run with `pytest -m install`."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from textwrap import dedent

import pytest
from harness.builds import Build
from harness.projects import (
    ROOT,
    build_in_place,
    copy_project,
    make_driver,
    make_environment,
    make_repository,
    make_sdist,
    record_of,
    run,
)
from harness.toolkits import make_toolkit

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="kernels build only on Linux")

OLDEST_TORCH = re.search(r'"torch>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]
# Those that meet the most differences between versions for their time.
TESTS_FOR_OLDEST_TORCH = [
    *("checkpoints", "compat", "corex_card", "errors", "ixformer", "quantized_calls"),
    *("quantized_tensor", "route", "torch_versions", "tracing"),
]

# In place of the real kernels, where the build itself is under test.
SMALL_SOURCES = {
    "bindings.cpp": """
        #include <pybind11/pybind11.h>
        int answer();
        PYBIND11_MODULE(_kernels, module) { module.def("answer", &answer); }""",
    "common/answer.h": "constexpr int kAnswer = 1;",
    "cublas/headers.cpp": "#include <cublasLt.h>",
    "hgemm/answer.cu": """
        #include <cuda_fp16.h>
        #include "common/answer.h"
        __global__ void twice(__half* x) { *x = *x + *x; }
        int answer() { return kAnswer; }""",
    "hopper/fence.cu": """
        #include <cutlass/cutlass.h>
        #include <cuda/std/utility>
        __global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }""",
}


def python_for_oldest_torch():
    candidates = [sys.executable] + [
        shutil.which(name, path=folder)
        for folder in os.get_exec_path()
        for name in ("python3.11", "python3.10")
    ]
    script = "import sys, ensurepip; sys.exit(sys.version_info >= (3, 12))"
    for python in filter(None, candidates):
        if subprocess.run([python, "-c", script], capture_output=True).returncode == 0:
            return python
    pytest.skip(f"torch {OLDEST_TORCH} needs Python 3.10 or 3.11")


def compiled_in(log):
    return sorted(re.findall(r"\[\d+/\d+\] .* -c \S+/csrc/(\S+?)'? -o ", log))


def files_under(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {str(path) for path in paths if "__pycache__" not in path.parts}


def check_installed(python, architectures, folder):
    """The package is whole, its kernels load, and it multiplies, away from its source."""
    (packages,) = python.parent.parent.glob("lib/*/site-packages")
    sources = {name for name in files_under(ROOT / "gemm_dispatch") if not name.endswith(".so")}
    assert {"py.typed", "tables/nvidia-h200.json"} < sources
    assert sources - files_under(packages / "gemm_dispatch") == set()
    assert record_of(packages)["architectures"] == architectures

    script = """
        import torch, gemm_dispatch, gemm_dispatch._kernels, gemm_dispatch_plugins
        x, weights = torch.ones(8, 64).bfloat16(), torch.ones(2, 64, 64).bfloat16()
        weights[1] = 2
        out = gemm_dispatch.group_gemm(x, weights, torch.tensor([3, 5]))
        assert out.tolist() == [[64] * 64] * 3 + [[128] * 64] * 5, out"""
    run(python, "-c", dedent(script), cwd=folder)
    report = run(python, "-m", "gemm_dispatch", cwd=folder)
    assert str(packages / "gemm_dispatch/tables") in report and "OK: all" in report


def assert_built_from_every_source(log, architectures):
    sources = [name for name in files_under(ROOT / "csrc") if name.endswith((".cu", ".cpp"))]
    wanted = (name for name in sources if "9.0" in architectures or not name.startswith("hopper/"))
    assert compiled_in(log) == sorted(wanted)
    assert re.findall(r"spilled.*3mma10mma_kernel.*", log) == []


def answer_of(project, python=sys.executable):
    script = "import _kernels; print(_kernels.answer())"
    return int(run(python, "-c", script, cwd=project / "gemm_dispatch"))


@pytest.fixture
def small_project(tmp_path):
    project = copy_project(tmp_path)
    shutil.rmtree(project / "csrc")
    for name, text in SMALL_SOURCES.items():
        (project / "csrc" / name).parent.mkdir(parents=True, exist_ok=True)
        (project / "csrc" / name).write_text(text)
    return project


@pytest.fixture
def new_python(tmp_path):
    yield make_environment(tmp_path)
    shutil.rmtree(tmp_path / "environment")  # gigabytes, once it has torch


@pytest.fixture(scope="module")
def sdist_install(tmp_path_factory):
    """The sdist installed beside the oldest supported torch: its Python, pip's log, its `Build`."""
    folder = tmp_path_factory.mktemp("sdist")
    sdist = make_sdist(copy_project(folder))
    python = make_environment(folder, python_for_oldest_torch())
    pip_install = (python, "-m", "pip", "install")
    run(*pip_install, f"torch=={OLDEST_TORCH}", "numpy<2", "pytest", "hypothesis", cwd=folder)
    # 7.5 takes only the kernels that every card has, and checks that they stand alone.
    build = Build(ROOT, ["7.5"], folder)
    yield python, run(*pip_install, "--verbose", sdist, cwd=folder, **build.variables), build
    shutil.rmtree(folder)  # gigabytes


def test_incomplete_sdist_lacks_no_file(tmp_path):
    project = copy_project(tmp_path)
    folders = ("build_support", "csrc", "gemm_dispatch")
    needed = {f"{folder}/{name}" for folder in folders for name in files_under(project / folder)}
    with tarfile.open(make_sdist(project)) as sdist:
        packed = {name.partition("/")[2] for name in sdist.getnames()}
    assert "csrc/bindings.cpp" in needed
    assert needed - packed == set()


def test_torch_abi_extension_needs_no_torch_or_cuda_library():
    kernels = pytest.importorskip("gemm_dispatch._kernels", reason="no kernels were built")
    if "corex" in record_of(Path(kernels.__file__).parent.parent):
        pytest.skip("a CoreX build links the vendor's runtime")
    script = "import _kernels; print(open('/proc/self/maps').read())"
    loaded = run(sys.executable, "-c", script, cwd=Path(kernels.__file__).parent)
    assert Path(kernels.__file__).name in loaded
    assert not re.findall(r"lib(?:torch|c10|cuda|cublas)\S*", loaded)


def test_without_cuda_the_build_records_why_and_drops_old_kernels(tmp_path, no_cuda):
    project = copy_project(tmp_path)
    old_kernels = project / f"gemm_dispatch/_kernels{EXTENSION_SUFFIXES[0]}"
    old_kernels.touch()
    build_in_place(project, **no_cuda)
    assert "no NVIDIA driver" in record_of(project)["skipped"]
    assert not old_kernels.exists()


def test_a_toolkit_too_new_for_the_driver_is_named_before_anything_compiles(tmp_path, no_cuda):
    make_driver(tmp_path / "cuda", 12080)
    make_toolkit(tmp_path / "cuda", "13.0")
    project = copy_project(tmp_path)
    log = build_in_place(project, succeeds=False, **no_cuda)
    assert "is CUDA 13.0, but the driver runs only CUDA 12.8" in log
    assert not (project / "build/kernels").exists()


@pytest.mark.install
@pytest.mark.xdist_group("sdist")
def test_incomplete_sdist_builds_and_runs(sdist_install, tmp_path):
    python, _, build = sdist_install
    check_installed(python, build.architectures, tmp_path)
    build.passed()


# Each way of installing compiles for other cards, so that CI covers every one of them once.
@pytest.mark.install
def test_a_wheel_built_from_the_sdist_runs(new_python, tmp_path):
    sdist = make_sdist(copy_project(tmp_path))
    build = Build(ROOT, ["8.0", "8.6", "8.9"], tmp_path)
    pip_wheel = (new_python, "-m", "pip", "wheel", "-v", "--no-deps", sdist)
    log = run(*pip_wheel, cwd=tmp_path, **build.variables)
    assert_built_from_every_source(log, build.architectures)
    (wheel,) = tmp_path.glob("*.whl")
    run(new_python, "-m", "pip", "install", wheel, cwd=tmp_path)
    check_installed(new_python, build.architectures, tmp_path)
    build.passed()


@pytest.mark.install
def test_an_install_from_git_runs(new_python, tmp_path):
    repository = make_repository(copy_project(tmp_path))
    build = Build(ROOT, ["10.0", "12.0"], tmp_path)
    install = (new_python, "-m", "pip", "install", "-v", f"git+{repository.as_uri()}")
    log = run(*install, cwd=tmp_path, **build.variables)
    assert_built_from_every_source(log, build.architectures)
    check_installed(new_python, build.architectures, tmp_path)
    build.passed()


@pytest.mark.install
@pytest.mark.xdist_group("sdist")
def test_the_ops_pass_their_tests_on_the_oldest_torch(sdist_install, tmp_path):
    python, *_ = sdist_install
    shutil.copytree(ROOT / "tests", tmp_path / "tests")  # away from the source tree's package
    files = [f"tests/test_{name}.py" for name in TESTS_FOR_OLDEST_TORCH]
    run(python, "-m", "pytest", "-m", "not gpu", *files, cwd=tmp_path, OMP_NUM_THREADS=1)


@pytest.mark.install
@pytest.mark.xdist_group("sdist")
def test_torch_abi_built_beside_one_torch_and_imported_under_another(sdist_install, tmp_path):
    python, log, _ = sdist_install
    (built_beside,) = re.findall(r"Successfully installed .*\btorch-(\d+\.\d+)", log)
    assert built_beside != OLDEST_TORCH
    script = f"""
        import torch
        from gemm_dispatch import _kernels
        assert torch.__version__.startswith("{OLDEST_TORCH}."), torch.__version__
        assert isinstance(_kernels.why_not_runnable(0), str)"""
    run(python, "-c", dedent(script), cwd=tmp_path)


@pytest.mark.install
def test_without_cuda_pip_installs_and_fetches_no_compiler(tmp_path, no_cuda):
    project, python = copy_project(tmp_path), make_environment(tmp_path)
    log = run(python, "-m", "pip", "install", "-v", "--no-deps", ".", cwd=project, **no_cuda)
    (record,) = python.parent.parent.glob("lib/*/site-packages/gemm_dispatch/_build.json")
    assert "no NVIDIA driver" in json.loads(record.read_text())["skipped"]
    assert not re.findall(r"Collecting (?:torch|nvidia)\S*", log)


@pytest.mark.install
def test_driver_alone_builds_from_wheels_and_isolated_rebuilds_are_incremental(
    small_project, no_cuda, tmp_path
):
    make_driver(tmp_path / "cuda")
    python = make_environment(tmp_path)
    install = (python, "-m", "pip", "install", "-v", "--no-deps", "-e", ".")

    log = run(*install, cwd=small_project, **no_cuda)
    assert "build/kernels/cuda/bin/nvcc" in log
    assert len(compiled_in(log)) == 4
    assert record_of(small_project)["architectures"] == ["9.0"]

    (small_project / "csrc/common/answer.h").write_text("constexpr int kAnswer = 2;")
    assert compiled_in(run(*install, cwd=small_project, **no_cuda)) == ["hgemm/answer.cu"]
    assert answer_of(small_project, python) == 2


@pytest.mark.install
@pytest.mark.skipif(not shutil.which("micromamba"), reason="scripts/wheel needs micromamba")
def test_the_release_wheel_needs_nothing_of_this_machine(small_project, tmp_path):
    run("scripts/wheel", cwd=small_project, PYTHON=sys.executable)
    (wheel,) = small_project.glob("dist/*-manylinux_2_28_x86_64.whl")
    shutil.rmtree(small_project / "build")  # with the compiler and its libraries
    shutil.unpack_archive(wheel, unpacked := tmp_path / "unpacked", "zip")
    assert record_of(unpacked)["architectures"] == ["8.0", "8.6", "8.9", "9.0", "10.0", "12.0+PTX"]
    assert answer_of(unpacked) == 1
    (library,) = unpacked.glob("gemm_dispatch/*.so")
    links = run("readelf", "--dynamic", library, cwd=tmp_path)
    assert "libc.so" in links and not re.findall(r"RPATH|RUNPATH|libstdc\+\+", links)


@pytest.mark.install
def test_failed_compile_or_missing_definition_fails_the_build(small_project):
    build_in_place(small_project)
    source = small_project / "csrc/hgemm/answer.cu"
    source.write_text("#error broken on purpose")
    assert "broken on purpose" in build_in_place(small_project, succeeds=False)
    source.unlink()
    assert "undefined symbol" in build_in_place(small_project, succeeds=False)
    assert answer_of(small_project) == 1
