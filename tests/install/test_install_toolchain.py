"""What the build makes of a machine: its toolkit, driver, cards and memory. Nothing is compiled."""

import os
import runpy
import sys
from pathlib import Path

import pytest
from harness.toolkits import (
    make_toolkit,
    no_build_settings,  # noqa: F401
    write,
)

from build_support import BuildError, NoKernels, architectures, backend, dependencies, toolkit
from build_support.architectures import architectures_for, parse_architectures, target_architectures
from build_support.machine import available_memory, job_count
from build_support.sources import select_sources

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="kernels build only on Linux")

ROOT = Path(__file__).parents[2]
GIB = 1 << 30
SUPPORTED = [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0)]


def names(targets):
    return " ".join(map(str, targets))


@pytest.mark.parametrize("way", ["CUDA_HOME", "CUDA_PATH", "PATH", "wrapper", "symlink"])
def test_toolkit_is_found(way, tmp_path, monkeypatch):
    home = tmp_path / "cuda 13"
    nvcc = make_toolkit(home)
    if way == "wrapper":
        write(tmp_path / "bin/nvcc", f'#!/bin/sh\nexec "{nvcc}" "$@"', 0o755)
    elif way == "symlink":
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin/nvcc").symlink_to(nvcc)
    monkeypatch.setenv("PATH", str(nvcc.parent if way == "PATH" else tmp_path / "bin"))
    if way.startswith("CUDA"):
        monkeypatch.setenv(way, str(home))

    found = toolkit.find_toolkit()
    assert found.version == (13, 0)
    assert found.include_dirs == (home / "targets/include",)
    assert found.library_dirs == (home / "lib",)


def test_old_toolkit_does_not_hide_a_new_one(tmp_path, monkeypatch):
    old, new = make_toolkit(tmp_path / "old", "11.5"), make_toolkit(tmp_path / "new", "12.8")
    monkeypatch.setenv("PATH", f"{old.parent}:{new.parent}")
    assert toolkit.find_toolkit().nvcc == new


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets the driver and the number of cards, and puts toolkits in a stand-in /usr/local."""

    def equip(driver, cards, toolkits):
        for name, release in toolkits.items():
            make_toolkit(tmp_path / name, release)
        monkeypatch.setenv("PATH", str(tmp_path / "on-path/bin"))
        monkeypatch.setenv("CXX", sys.executable)
        monkeypatch.setattr(toolkit, "_LOCAL", tmp_path)
        monkeypatch.setattr(toolkit, "driver_version", lambda: driver)
        monkeypatch.setattr(toolkit, "visible_cards", lambda: [(9, 0)] * cards)

    return equip


@pytest.mark.parametrize(
    ("driver", "cards", "expected"),
    [
        ((12, 4), 1, "cuda-12.10"),
        ((13, 0), 1, "on-path"),
        ((14, 0), 1, "on-path"),
        ((12, 4), 0, "on-path"),
        (None, 0, "on-path"),
    ],
)
def test_the_toolkit_suits_the_driver(driver, cards, expected, machine, tmp_path, capsys):
    beside = {f"cuda-{release}": release for release in ("11.8", "12.9", "12.10", "13.0")}
    machine(driver, cards, {"on-path": "13.1", "cuda": "13.0", **beside})
    assert toolkit.find_toolkit().nvcc == tmp_path / expected / "bin/nvcc"
    said = "is CUDA 13.1, but the driver runs only CUDA 12.4; using" in capsys.readouterr().out
    assert said == (expected != "on-path")


@pytest.mark.parametrize("architecture", ["", "9.0"])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_toolkit_too_new_for_the_driver_stops_the_install_before_it_fetches(
    is_named, architecture, machine, tmp_path, monkeypatch
):
    machine((12, 8), 1, {"on-path": "13.0", "cuda": "12.8" if is_named else "11.8"})
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", architecture)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "on-path") if is_named else "")
    with pytest.raises(BuildError, match=r"is CUDA 13\.0, but the driver runs only CUDA 12\.8"):
        backend.get_requires_for_build_wheel()
    monkeypatch.setenv("GEMM_DISPATCH_SKIP_KERNELS", "1")
    assert backend.get_requires_for_build_wheel() == []


def test_the_nvcc_wheels_replace_a_toolkit_too_new_for_the_driver(machine, capsys):
    machine((13, 0), 1, {"on-path": "14.0"})
    assert any("nvcc" in wheel for wheel in backend.get_requires_for_build_wheel())
    assert "runs only CUDA 13.0; using NVIDIA's nvcc wheels" in capsys.readouterr().out


def test_advice_to_reinstall_skips_the_wheel_caches(machine, monkeypatch):
    flags = "pip install --no-cache-dir .* `uv pip install --no-cache "
    with pytest.raises(NoKernels, match=flags):
        architectures_for([(7, 0)], SUPPORTED)
    machine(None, 0, {})
    for skip, cause in (("0", "no nvcc"), ("1", "SKIP_KERNELS was set")):
        monkeypatch.setenv("GEMM_DISPATCH_SKIP_KERNELS", skip)
        with pytest.raises(NoKernels, match=f"{cause}.*{flags}"):
            toolkit.find_toolkit()


def test_broken_nvcc_stops_the_install(tmp_path, monkeypatch):
    write(tmp_path / "bin/nvcc", "#!/bin/sh\necho out of order", 0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(BuildError, match="out of order"):
        toolkit.find_toolkit()


@pytest.mark.parametrize(
    ("release", "driver", "reason"),
    [
        (None, None, r"no bin/nvcc, and there is no NVIDIA driver"),
        ("11.5", None, r"is CUDA 11\.5, and there is no NVIDIA driver"),
        (None, (12, 8), r"driver runs CUDA 12\.8"),
        (None, (13, 0), r"need g\+\+"),
    ],
)
def test_no_kernels_says_why_and_fetches_nothing(release, driver, reason, tmp_path, monkeypatch):
    if release:
        make_toolkit(tmp_path, release)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    monkeypatch.setattr(toolkit, "driver_version", lambda: driver)
    with pytest.raises(NoKernels, match=reason):
        toolkit.find_toolkit()
    assert backend.get_requires_for_build_editable() == []


def test_driver_without_toolkit_asks_for_the_nvcc_wheels(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", sys.executable)
    monkeypatch.setattr(toolkit, "driver_version", lambda: (13, 0))
    assert any("nvcc" in wheel for wheel in backend.get_requires_for_build_wheel())


@pytest.mark.parametrize(
    ("release", "wheel"), [("12.8", "nvidia-cublas-cu12==12.*"), ("13.0", "nvidia-cublas==13.*")]
)
def test_missing_cublas_headers_come_from_a_matching_wheel(release, wheel, tmp_path, monkeypatch):
    make_toolkit(tmp_path, release)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert wheel in backend.get_requires_for_build_wheel()
    write(tmp_path / "targets/include/cublas_v2.h")
    assert wheel not in backend.get_requires_for_build_wheel()


def test_cutlass_dir_replaces_the_wheel(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_DIR", str(tmp_path))
    assert not any("cutlass" in wheel for wheel in dependencies.build_requirements(None))
    with pytest.raises(BuildError, match="CUTLASS_DIR"):
        dependencies.cutlass_headers(tmp_path / "cache")
    write(tmp_path / "include/cutlass/version.h")
    assert dependencies.cutlass_headers(tmp_path / "cache") == tmp_path / "include"


def test_mirror_touches_only_what_changed(tmp_path):
    def unpack(folder, files):
        return [(name, write(tmp_path / folder / name, text)) for name, text in files.items()]

    copy = tmp_path / "copy"
    dependencies.mirror(unpack("first", {"a/same": "1", "edited": "1", "gone": "1"}), copy)
    for name in ("a/same", "edited"):
        os.utime(copy / name, (0, 0))
    dependencies.mirror(unpack("second", {"a/same": "1", "edited": "2"}), copy)

    assert (copy / "a/same").stat().st_mtime == 0
    assert (copy / "edited").stat().st_mtime > 0
    assert (copy / "edited").read_text() == "2"
    assert not (copy / "gone").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("9.0", "9.0"),
        ("9.0a", "9.0"),
        (" 10.0f;8.6+PTX 8.0, ", "8.0 8.6+PTX 10.0"),
        ("9.0+PTX;9.0;9.0a", "9.0+PTX"),
        ("Ampere;Hopper", "8.0 8.6+PTX 9.0+PTX"),
    ],
)
def test_architecture_list(text, expected):
    assert names(parse_architectures(text)) == expected


@pytest.mark.parametrize("text", ["90", "sm_90", "9.0+ptx", "9.0.1", "5.0"])
def test_bad_architecture_is_named(text, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", f"8.0;{text}")
    with pytest.raises(BuildError) as error:
        target_architectures(SUPPORTED)
    assert text in str(error.value)


def test_architecture_list_overrides_the_cards(monkeypatch):
    monkeypatch.setattr(architectures, "visible_cards", lambda: [(8, 9)])
    assert names(target_architectures(SUPPORTED)) == "8.9"
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    assert names(target_architectures(SUPPORTED)) == "9.0"


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        ([], "9.0+PTX"),
        ([(9, 0), (8, 0), (9, 0)], "8.0 9.0"),
        ([(12, 0)], "10.0+PTX"),
        ([(6, 1), (8, 6)], "8.6"),
    ],
)
def test_default_architectures(cards, expected):
    assert names(architectures_for(cards, SUPPORTED)) == expected


def test_card_older_than_nvcc_gets_no_kernels():
    with pytest.raises(NoKernels, match=r"needs compute capability 7\.5.* has 7\.0"):
        architectures_for([(7, 0)], SUPPORTED)


def test_sources_follow_the_architectures(tmp_path):
    for name in ("bindings.cpp", "cublas/b.cpp", "cutlass/c.cu", "hopper/h.cu"):
        write(tmp_path / name)

    def built(text, with_cublas):
        selection = select_sources(tmp_path, parse_architectures(text), with_cublas)
        groups = selection.sources.items()
        return selection.features, {names(key): [f.stem for f in files] for key, files in groups}

    assert built("7.5", False) == ([], {"7.5": ["bindings"]})
    assert built("8.0", True) == (["cublas", "ampere"], {"8.0": ["bindings", "b", "c"]})
    assert built("7.5;9.0+PTX", False) == (
        ["ampere", "hopper"],
        {"7.5 9.0+PTX": ["bindings"], "9.0+PTX": ["c"], "9.0a": ["h"]},
    )
    write(tmp_path / "new/kernel.cu")
    with pytest.raises(BuildError, match="csrc/new"):
        built("9.0", True)


@pytest.mark.parametrize(("cores", "gib", "jobs"), [(64, 16, 4), (2, 512, 2), (8, 1, 1)])
def test_jobs_are_bounded_by_cores_and_memory(cores, gib, jobs):
    assert job_count(cores, gib * GIB) == jobs


def test_max_jobs_overrides_the_bound(monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "7")
    assert job_count(2, GIB) == 7
    for bad in ("0", "-1", "many"):
        monkeypatch.setenv("MAX_JOBS", bad)
        with pytest.raises(BuildError, match="MAX_JOBS"):
            job_count(2, GIB)


@pytest.mark.parametrize(("limit", "gib"), [("max", 64), (8 * GIB, 8), (128 * GIB, 64)])
def test_memory_respects_a_container_limit(limit, gib, tmp_path):
    write(tmp_path / "proc/meminfo", f"MemFree: 1 kB\nMemAvailable:   {64 << 20} kB\n")
    write(tmp_path / "sys/fs/cgroup/memory.max", f"{limit}\n")
    assert available_memory(tmp_path) == gib * GIB


@pytest.mark.parametrize(
    "message",
    [
        "ptxas warning : Registers are spilled to local memory in function 'k'",
        "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are "
        "serialized due to function boundaries",
        "ptxas info    : (C7508) Potential Performance Loss: 'setmaxnreg' ignored; unable to "
        "determine register count at entry.",
    ],
)
def test_ci_rejects_slow_and_missing_kernels(message, tmp_path):
    faults = runpy.run_path(str(ROOT / ".ci/check_build_log.py"))["faults"]
    source = write(tmp_path / "k.cu")
    step = f"[1/1] nvcc -c -c {source} -o k.o\n"
    assert faults(step, tmp_path) == []
    assert faults(step + message, tmp_path) == [f"{source}: {message}"]
    assert faults("ninja: no work to do.", tmp_path) == [f"{source}: not compiled"]
