"""What nvcc alone can show of the code for cards that have never run it."""

import pytest
from harness.projects import ROOT, run

from build_support.toolkit import find_toolkit

pytestmark = pytest.mark.install

FLAGS = "-std=c++17", "--expt-relaxed-constexpr", f"-I{ROOT / 'csrc'}"


def test_every_card_has_the_shared_memory_that_the_host_launches(tmp_path):
    compile = find_toolkit().nvcc, *FLAGS, f"-I{tmp_path}", ROOT / "tests/host/shared_memory.cu"
    run(*compile, "-arch=sm_80", "-o", "sizes", cwd=tmp_path)
    sizes = run(tmp_path / "sizes", cwd=tmp_path)
    assert int(sizes.split(",")[0]) > 0
    (tmp_path / "on_host.h").write_text(sizes)
    for card in (80, 86, 89, 90, 100, 120):
        run(*compile, f"-arch=sm_{card}", "-ptx", cwd=tmp_path)


def test_the_fp8_instructions_are_in_the_code_for_ada(tmp_path):
    source = ROOT / "csrc/mma/instances/fp8.cu"
    run(find_toolkit().nvcc, *FLAGS, "-arch=sm_89", "-ptx", source, cwd=tmp_path)
    assert "f32.e4m3.e4m3.f32" in (tmp_path / "fp8.ptx").read_text()
