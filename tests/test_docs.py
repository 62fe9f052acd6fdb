"""The examples on every page. Code runs; commands, which take minutes, only parse."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from harness import make_case, make_layer
from harness.commands import parser_of
from harness.versions import require_full_graphs

import gemm_dispatch
from gemm_dispatch.dispatch.table_file import read_table
from gemm_dispatch.tune.jobs.shape_file import read_shapes

ROOT = Path(__file__).parent.parent
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for pattern in ("README.md", "benchmarks/*.md", "docs/*.md")
    for path in sorted(ROOT.glob(pattern))
}


def fenced(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [text for name, text in fenced(page) if name == language]


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


def readme_names(device, request):
    gemm = make_case("group_gemm", device, [3, 5], 64, 64)
    layer = make_layer(device, [[0, 1]], 2, 64, 32)
    names = "x", "weights", "hidden", "w13", "w2", "topk_weights", "topk_ids"
    return dict(zip(names, (*gemm.args, *layer.args), strict=True)) | gemm.routing


def tiny_checkpoints(device, request):
    """Every model's name loads a tiny one from a local folder."""
    auto = pytest.importorskip("transformers").AutoModelForCausalLM
    from harness.tiny_models import tiny_model

    folder, load = request.getfixturevalue("tmp_path"), auto.from_pretrained
    with torch.no_grad():
        tiny_model("granitemoe").save_pretrained(folder)
    patch = request.getfixturevalue("monkeypatch")
    patch.setattr(auto, "from_pretrained", lambda _, **options: load(folder, **options))
    return {"name": "", "fp8_name": ""}


# What a page's code takes for granted, by name.
GIVEN = {
    "README.md": readme_names,
    "docs/quantization.md": tiny_checkpoints,
    "docs/transformers.md": tiny_checkpoints,
}
RUN_ON_RANKS = {"docs/parallelism.md"}  # by parallel/test_exchange.py


def test_no_example_is_in_a_language_that_goes_unchecked():
    languages = {name for page in PAGES for name, _ in fenced(page)}
    assert languages == {"python", "sh", "csv", "json", "text"}


@pytest.mark.parametrize("page", sorted(set(pages_with("python")) - RUN_ON_RANKS))
def test_the_code_runs(device, page, request):
    code = "\n".join(blocks(page, "python"))
    if "fullgraph" in code:
        require_full_graphs()
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("the pages choose the GPU")
    names = GIVEN[page](device, request) if page in GIVEN else {}
    exec(compile(code, page, "exec"), names)


def test_the_api_page_has_an_example_of_every_name():
    code = "\n".join(blocks("docs/api.md", "python"))
    assert [name for name in gemm_dispatch.__all__ if not re.search(rf"\b{name}[(.]", code)] == []


@pytest.mark.parametrize("page", pages_with("sh"))
def test_the_commands_name_real_files_and_flags(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("peers", "build/peers"):  # as `benchmarks fetch` leaves them
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "WHEEL").touch()
    text = "\n".join(blocks(page, "sh")).replace("\\\n", " ")
    for path in re.findall(r"\b(?:examples|scripts|tests)/[\w./]+", text):
        assert (ROOT / path).exists()
    for command in re.findall(r"-m ((?:gemm_dispatch|benchmarks)\b[^#>|\n]*)", text):
        module, *arguments = shlex.split(command)
        if module == "benchmarks.perplexity":
            pytest.importorskip("transformers")
        parser_of(module, arguments)


@pytest.mark.parametrize(("language", "read"), [("csv", read_shapes), ("json", read_table)])
def test_the_files_are_accepted(language, read, tmp_path):
    for page in pages_with(language):
        for text in blocks(page, language):
            (tmp_path / "example").write_text(text)
            assert read(tmp_path / "example")
