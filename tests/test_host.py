"""Compiles the kernels' plain C++ headers for this machine, and runs their tests sanitized."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
FLAGS = [
    *("-std=c++17", "-O1", "-g", "-Wall", "-Wextra", f"-I{TESTS.parent / 'csrc'}"),
    *("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"),
]


def run(*command):
    # Leak detection needs ptrace, which containers often deny, and nothing here owns memory.
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize("source", sorted(TESTS.glob("host/*_test.cpp")), ids=lambda p: p.stem)
def test_host_program(source, tmp_path):
    run("g++", *FLAGS, source, "-o", tmp_path / source.stem)
    run(tmp_path / source.stem)
