"""The rules of the tree that import-linter cannot see."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
CSRC_LEVELS = [
    {"common"},
    {"quant"},
    {"moe", "prenorm"},
    {"hopper", "gemv", "mma", "cutlass", "cublas", "hgemm"},
]


def test_includes_run_one_way():
    level = {folder: at for at, folders in enumerate(CSRC_LEVELS) for folder in folders}
    assert level.keys() == {path.name for path in (ROOT / "csrc").iterdir() if path.is_dir()}
    for folder in level:
        texts = (path.read_text() for path in (ROOT / "csrc" / folder).rglob("*.*"))
        included = {name for text in texts for name in re.findall(r'#include "(\w+)/', text)}
        assert all(level[name] < level[folder] for name in included - {folder}), folder


def test_no_test_imports_a_test():
    texts = {path.name: path.read_text("utf-8") for path in (ROOT / "tests").rglob("*.py")}
    assert [
        name for name, text in texts.items() if re.search(r"(?m)^\s*(from|import) test_", text)
    ] == []
