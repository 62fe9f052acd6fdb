"""When CI's installs compile for the other architectures, and what they get when they do not."""

import shutil
import subprocess
import sys
import sysconfig

import pytest
from harness.builds import Build
from harness.projects import make_repository, run
from harness.toolkits import make_toolkit, no_build_settings, write  # noqa: F401

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="kernels build only on Linux")

BUILD_FILES = "csrc/a/k.cuh", "build_support/b.py", "setup.py", "pyproject.toml", "MANIFEST.in"
OBJECT = "build/kernels/obj/9.0/csrc/k.o"


@pytest.fixture
def root(tmp_path, monkeypatch):
    root = tmp_path / "clone"
    for name in BUILD_FILES:
        write(root / name, "first")
    write(root / "gemm_dispatch/_build.json", '{"architectures": ["9.0"]}')
    write(root / OBJECT, "reused")
    use_toolkit(tmp_path, "13.0")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    for variable in ("CC", "CXX"):
        monkeypatch.setenv(variable, str(write(tmp_path / "cc", "#!/bin/sh\necho real", 0o755)))
    monkeypatch.setenv("CI_STAMPS", str(tmp_path / "stamps"))
    monkeypatch.delenv("CI_BASE", raising=False)
    return root


def use_toolkit(folder, release):
    nvcc = make_toolkit(folder / "cuda", release)
    nvcc.write_text(nvcc.read_text().removesuffix(" >&2"))


def build_of(root, architecture="8.0"):
    return Build(root, [architecture], root.parent)


def compiles(root, architecture="8.0"):
    return build_of(root, architecture).variables == {"TORCH_CUDA_ARCH_LIST": architecture}


def test_only_a_build_that_passed_spares_the_next(root, tmp_path, monkeypatch):
    assert compiles(root) and compiles(root)
    build_of(root).passed()
    write(root / "gemm_dispatch/ops.py")
    write(root / "build_support/__pycache__/b.pyc")
    assert not compiles(shutil.copytree(root, tmp_path / "another clone"))
    assert compiles(root, "8.9")
    monkeypatch.delenv("CI_STAMPS")
    assert compiles(root)


def test_another_compiler_compiles_again(root, tmp_path):
    build_of(root).passed()
    use_toolkit(tmp_path, "13.1")
    assert compiles(root)
    build_of(root).passed()
    write(tmp_path / "cc", "#!/bin/sh\necho newer", 0o755)
    assert compiles(root)


@pytest.mark.parametrize("evidence", ["stamp", "base"])
@pytest.mark.parametrize("name", [*BUILD_FILES, "csrc/new.cu"])
def test_a_changed_source_or_build_file_compiles_again(name, evidence, root, monkeypatch):
    if evidence == "base":
        make_repository(root)
        monkeypatch.setenv("CI_BASE", "HEAD")
    build_of(root).passed()
    assert not compiles(root)
    write(root / name, "second")
    assert compiles(root)


def test_a_base_leaves_no_stamp_and_must_exist(root, monkeypatch):
    make_repository(root)
    monkeypatch.setenv("CI_BASE", "HEAD")
    build_of(root).passed()
    monkeypatch.setenv("CI_BASE", "no-such-revision")
    with pytest.raises(subprocess.CalledProcessError):
        build_of(root)
    monkeypatch.delenv("CI_BASE")
    assert compiles(root)


def test_objects_are_reused_only_for_the_same_sources_and_python(root, tmp_path):
    build_of(root).passed()
    build, copy = build_of(root), shutil.copytree(root, tmp_path / "copy")
    assert build.architectures == ["9.0"]

    def compile_with(headers, **options):
        (copy / OBJECT).unlink(missing_ok=True)
        arguments = f"-I{headers}", "-c", "csrc/k.cpp", "-o", copy / OBJECT
        return run(build.variables["CXX"], *arguments, cwd=copy, **options)

    assert compile_with("/another/python") == "real\n"
    assert compile_with(sysconfig.get_path("include")) == ""
    assert (copy / OBJECT).read_text() == "reused"
    (copy / "csrc/a/k.cuh").unlink()
    assert "a/k.cuh" in compile_with(sysconfig.get_path("include"), succeeds=False)
