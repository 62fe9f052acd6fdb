"""The CoreX build, with a stand-in toolchain, and the portability of the files that it takes."""

import json
import re
import sys
from pathlib import Path

import pytest
from harness.projects import build_in_place, copy_project, record_of
from harness.toolkits import make_toolkit, no_build_settings, write  # noqa: F401

from build_support import BuildError, backend, corex, toolkit
from build_support.corex import Corex
from build_support.sources import portable_sources

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="kernels build only on Linux")

CSRC = Path(__file__).parents[2] / "csrc"
CLANG = """#!{python} -S
import json, pathlib, shutil, sys
words = sys.argv[1:]
if "ivcore" in words and not {knows_ivcore}:
    sys.exit("clang: error: language not recognized: 'ivcore'")
if "-dM" in words:
    print("#define __ILUVATAR__ 1")
if "-o" in words:
    with open(pathlib.Path(__file__).with_name("log"), "a") as log:
        print(json.dumps(words), file=log)
    shutil.copy({library!r}, words[-1])
"""
CUDA_10_NAMES = {
    *("cudaDataType", "cudaDevAttrMultiProcessorCount", "cudaError_t"),
    *("cudaDeviceGetAttribute", "cudaFuncAttributes", "cudaFuncGetAttributes", "cudaSuccess"),
    *("cudaGetErrorString", "cudaGetLastError", "cudaOccupancyMaxActiveBlocksPerMultiprocessor"),
    *("cudaSetDevice", "cudaStream_t", "cudaStreamCaptureMode", "cudaStreamCaptureModeRelaxed"),
    *("cudaErrorMemoryAllocation", "cudaErrorNoKernelImageForDevice", "cudaErrorNoDevice"),
    *("cudaErrorInvalidDeviceFunction", "cudaErrorInsufficientDriver"),
    *("cudaGetDevice", "cudaMemGetInfo"),
    *("cudaThreadExchangeStreamCaptureMode", "cuda_runtime", "cuda_fp16"),
}
UNPORTABLE = re.compile(
    r"\b(?:_*asm_*|warpSize|w?w?mma|__(?:shfl|ballot|any|all|match|reduce)(?:_\w+)?|__syncwarp"
    r"|__activemask|__dp4a|_*half2|__nv_\w+|k?[wW]arps?(?:_\w+|[A-Z]\w*)?|k?[lL]anes?|cublasLt\w*"
    r"|cutlass|cute|cooperative_groups|CUBLAS_COMPUTE_\w+|CUDA_R_16BF|cublasSetWorkspace\w*)\b"
    r"|threadIdx\.x *(?:[/%] *32|& *31|>> *5)\b"
)
COREX_MACROS = {"__ILUVATAR__", "__CUDACC__", "GEMM_DISPATCH_WITH_CUBLAS"}


def make_corex(root, knows_ivcore=True):
    """Its compiler logs each command, and makes a library that loads, whatever is asked for."""
    maps = Path("/proc/self/maps").read_text()
    library = re.search(r"/\S+/libm[.-]\S+", maps)[0]
    script = CLANG.format(python=sys.executable, knows_ivcore=knows_ivcore, library=library)
    write(root / "bin/clang++", script, 0o755)
    write(root / "bin/nvcc", '#!/bin/sh\n: > "$0.was-run"', 0o755)
    write(root / "include/cublas_v2.h")
    return Corex(root)


@pytest.mark.parametrize("way", ["CUDA_HOME", "PATH", "symlink"])
@pytest.mark.parametrize(("name", "knows_ivcore"), [("corex-3.2.3", False), ("sdk", True)])
def test_corex_is_recognised(way, name, knows_ivcore, tmp_path, monkeypatch):
    found = make_corex(tmp_path / name, knows_ivcore)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").symlink_to(found.root / "bin/nvcc")
    monkeypatch.setenv("PATH", str((found.root if way == "PATH" else tmp_path) / "bin"))
    if way == "CUDA_HOME":
        monkeypatch.setenv(way, str(found.root))
    assert toolkit.find_toolkit() == found
    assert backend.get_requires_for_build_editable() == ["pybind11>=2.12,<4"]


def test_an_ordinary_clang_beside_nvcc_is_not_corex(tmp_path, monkeypatch):
    make_corex(tmp_path / "usr", knows_ivcore=False)
    nvcc = make_toolkit(tmp_path / "usr")
    monkeypatch.setenv("PATH", str(nvcc.parent))
    assert toolkit.find_toolkit().nvcc == nvcc


@pytest.mark.parametrize(
    ("setting", "cards", "knows_ivcore", "expected"),
    [
        ("", [], True, ["ivcore11"]),
        ("", [], False, ["ivcore10"]),
        ("", [(7, 0), (7, 0)], True, ["ivcore10"]),
        ("7.1+PTX;ivcore20", [(7, 0)], True, ["ivcore11", "ivcore20"]),
    ],
)
def test_architectures(setting, cards, knows_ivcore, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", setting)
    monkeypatch.setattr(corex, "visible_cards", lambda: cards)
    assert make_corex(tmp_path, knows_ivcore).architectures() == expected


def test_an_nvidia_architecture_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    with pytest.raises(BuildError, match=r"TORCH_CUDA_ARCH_LIST has '9\.0', which CoreX"):
        make_corex(tmp_path).architectures()


def test_corex_3_compiles_kernels_as_cuda(tmp_path):
    make_corex(tmp_path, knows_ivcore=False).compile([CSRC / "k.cu"], ["ivcore10"], [], tmp_path)
    assert '"-x", "cuda"' in (tmp_path / "bin/log").read_text()


@pytest.mark.parametrize("status", [0, 1])
def test_a_compiler_that_makes_nothing_fails_the_build(status, tmp_path):
    write(tmp_path / "bin/clang++", f"#!/bin/sh\nexit {status}", 0o755)
    with pytest.raises(BuildError, match=r"did not make csrc_k\.cu\.o"):
        Corex(tmp_path).compile([CSRC / "k.cu"], ["ivcore11"], [], tmp_path)


def test_the_build_gives_only_portable_files_to_clang(tmp_path):
    pytest.importorskip("pybind11")
    root, project = make_corex(tmp_path / "corex").root, copy_project(tmp_path)
    build_in_place(project, CUDA_HOME=root, TORCH_CUDA_ARCH_LIST="7.1")

    *compiles, link = map(json.loads, (root / "bin/log").read_text().splitlines())
    by_source = {words[-3].partition("/csrc/")[2]: words for words in compiles}
    assert sorted(by_source) == [
        *("bindings.cpp", "common/upload.cu", "cublas/finish.cu", "cublas/gemm_ex.cpp"),
        *("cublas/library.cpp", "hgemm/hgemm.cu"),
    ]
    for source, words in by_source.items():
        line = " ".join(words)
        as_kernel = f"-x ivcore --cuda-path={root} --cuda-gpu-arch=ivcore11 -c" in line
        assert as_kernel == source.endswith(".cu")
        assert {"-D__ILUVATAR__", "-fPIC", "-std=c++17"} <= set(words)
        assert re.findall(r"WITH_(\w+)", line) == ["CUBLAS"]
        assert not re.search(r"-gencode|-Xcompiler|-Xptxas|--expt", line)
        assert words[-1] in link
    assert {"-shared", f"-L{root}/lib64", "-lcudart"} <= set(link)
    assert not (root / "bin/nvcc.was-run").exists()
    assert len(list(project.glob("gemm_dispatch/_kernels*.so"))) == 1
    expected = {"architectures": ["ivcore11"], "features": ["cublas"], "corex": str(root)}
    assert record_of(project) == expected


def holds_on_corex(directive, condition):
    if directive != "if":
        return (condition in COREX_MACROS) == (directive == "ifdef")
    condition = re.sub(r"defined\((\w+)\)", lambda m: str(int(m[1] in COREX_MACROS)), condition)
    condition = re.sub(r"\b[A-Z_]\w+", "9999", condition)  # CoreX may claim any version
    return eval(condition.replace("&&", "and").replace("||", "or").replace("!", "not "))


def code_for_corex(path):
    """`path` without its comments, and without the branches that CoreX does not compile."""
    taken, lines = [], []
    for line in re.sub(r"//.*", "", path.read_text()).splitlines():
        if branch := re.match(r"#(ifdef|ifndef|if) (.*\S)", line):
            taken.append(holds_on_corex(*branch.groups()))
        elif line.startswith("#else"):
            taken[-1] = not taken[-1]
        elif line.startswith("#endif"):
            taken.pop()
        elif all(taken):
            assert not line.startswith("#elif"), f"{path}: this scan follows no #elif"
            lines.append(line)
    return "\n".join(lines)


def unportable_words(sources):
    """For each of `sources` and each file that they include."""
    found, waiting = {}, list(sources)
    while waiting:
        if (path := waiting.pop()) not in found:
            code = code_for_corex(path)
            waiting += [CSRC / name for name in re.findall(r'#include "(.+)"', code)]
            newer = set(re.findall(r"\bcuda\w+", code)) - CUDA_10_NAMES
            found[path] = newer | set(UNPORTABLE.findall(code))
    return {str(path.relative_to(CSRC)): words for path, words in found.items()}


def test_portable_files_have_no_ptx_warp_size_or_new_api():
    found = unportable_words(portable_sources(CSRC, with_cublas=True))
    assert {"hgemm/loaders.cuh", "common/soft_bfloat16.h", "cublas/library.h"} <= set(found)
    assert {name: words for name, words in found.items() if words} == {}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("common/launch.cuh", {"asm", "cudaLaunchKernelExC"}),
        ("common/shuffle_scan.cuh", {"__shfl_up_sync", "threadIdx.x % 32", "lane", "kWarps"}),
        ("common/warp.cuh", {"__shfl_sync", "threadIdx.x / 32"}),
        ("cublas/lt.cpp", {"cublasLt"}),
    ],
)
def test_the_scan_notices_what_corex_lacks(name, words):
    assert words <= unportable_words([CSRC / name])[name]
