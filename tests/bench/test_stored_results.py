"""The figures in the README and docs/performance.md, against the rows in benchmarks/results/."""

import re
from pathlib import Path
from statistics import geometric_mean

import pytest

from benchmarks import records
from benchmarks.__main__ import main
from benchmarks.cases import IDENTICAL, ONE_RANK, STORED_KN, SUITES, Subset
from benchmarks.records import OURS, UNQUANTIZED
from benchmarks.summary import BEST_PEER, rows_of

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results"
FILES = sorted(RESULTS.glob("*/*.csv"))
PERFORMANCE = "docs/performance.md"


def stored(suite, card="H100"):
    return rows_of(records.read(RESULTS / card.lower() / f"{suite}.csv"))


def section(page, heading):
    text = (ROOT / page).read_text(encoding="utf-8")
    return text.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def table(page, heading):
    lines = re.findall(r"^\|(.*)\|$", section(page, heading), re.MULTILINE)
    names, _, *body = ([cell.strip() for cell in line.split("|")] for line in lines)
    return [dict(zip(names, cells, strict=True)) for cells in body]


def quoted(page, heading, phrase):
    """The figures that stand at each # of `phrase`."""
    pattern = r"(\d+(?:\.\d+)?)".join(map(re.escape, phrase.split("#")))
    found = re.search(pattern, " ".join(section(page, heading).split()))
    assert found, f"{page} no longer says: {phrase}"
    return found.groups()


def speedup(rows, over, combine=geometric_mean, of=OURS):
    return combine(row.speedup(over, of) for row in rows)


def assert_agrees(figure, value, what=""):
    assert figure == f"{value:.{len(figure.partition('.')[2])}f}", what


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_file_has_our_time_on_every_row_of_its_suite_and_card(path):
    found = records.read(path)
    timed = {record.case for record in found if record.contestant == OURS and record.us}
    assert timed == {case for heat in SUITES[path.stem](Subset()) for case in heat}
    assert all(path.parent.name.upper() in record.card for record in found)


def test_the_report_prints_every_row(capsys):
    assert main(["report", *map(str, FILES)]) == 0
    text = capsys.readouterr().out
    for path in FILES:
        for row in rows_of(records.read(path)):
            assert row.case.is_yardstick or f"{row.us(OURS):.1f}" in text, row.case
    assert "chose the kernel:  " not in text  # an empty source is not counted


@pytest.mark.parametrize(
    ("heading", "suite"),
    [
        ("The GEMM grid", "grid"),
        ("Off the grid", "off-grid"),
        ("The expert layer", "layer"),
        ("Masked GEMMs", "masked"),
        ("FP8 GEMMs", "fp8"),
        ("Quantised layers", "quantized-layer"),
        ("bf16 in 12 bits", "bf12"),
        ("Dense, INT8 and pre-norm GEMMs", "prenorm"),
    ],
)
def test_the_summary_tables(heading, suite):
    lines = table(PERFORMANCE, heading)
    assert lines
    for line in lines:
        rows, over = stored(suite, line.pop("Card")), line.pop("Against")
        if format := line.pop("Format", None):
            rows = [row for row in rows if row.case.format == format]
        worst, name = line.pop("Worst"), line.pop("Worst row")
        assert_agrees(worst, speedup(rows, over, min), f"worst against {over}")
        assert_agrees(worst, speedup([row for row in rows if str(row.case) == name], over), name)
        for column, figure in line.items():
            part = [row for row in rows if column in ("All", str(row.case.tokens))]
            assert_agrees(figure, speedup(part, over), f"against {over}, column {column}")


def test_the_readme_s_table():
    suites = {
        "`group_gemm`": "grid",
        "`fused_moe`": "layer",
        "`group_gemm` in FP8": "fp8",
        "`masked_group_gemm` in bf16 and FP8": "masked",
    }
    formats = {f"`fused_moe` in {name}": name.lower() for name in ("INT4", "MXFP4")}
    formats["`fused_moe` in FP8"] = "fp8_block"
    formats["`fused_moe` in MXFP4 with FP8 activations"] = "mxfp4_fp8"
    lines = table("README.md", "Speed")
    assert lines
    for line in lines:
        if line[""] != "the same":
            op, shapes = re.match(r"(.*), (\d+) shapes", line[""]).groups()
        rows = stored("quantized-layer" if op in formats else suites[op], line["Card"])
        rows = [row for row in rows if op not in formats or row.case.format == formats[op]]
        assert len(rows) == int(shapes)
        rivals = {"Against the fastest peer of each row": BEST_PEER, "Against torch": "torch"}
        for column, over in rivals.items():
            if line[column]:
                assert_agrees(line[column].rstrip("×"), speedup(rows, over), line)


def test_the_readme_s_gains_from_quantising():
    phrase = "8-bit experts make the layer #× as fast as bf16, and 4-bit ones about #×"
    eight, four = quoted("README.md", "Speed", phrase)
    rows = [row for row in stored("quantized-layer") if row.case.tokens == 64]
    for format, figure in {"fp8_block": eight, "int8": eight, "int4": four, "mxfp4": four}.items():
        own = [row for row in rows if row.case.format == format]
        assert_agrees(figure, speedup(own, UNQUANTIZED), format)


@pytest.mark.parametrize(
    ("page", "heading", "phrase", "suite", "card"),
    [
        ("README.md", "Limits", "a peer's GEMM is up to #% faster", "grid", "H200"),
        ("README.md", "Limits", "DeepGEMM is up to #% faster", "fp8", "H100"),
        ("README.md", "Limits", "quantised layers is up to #% faster", "quantized-layer", "H100"),
        (PERFORMANCE, "The GEMM grid", "a row of one token, by #%", "grid", "H200"),
        ("README.md", "Limits", "masked FP8 GEMM wins by up to #%", "masked", "H200"),
        ("README.md", "Limits", "and #% in FP8 when all tokens choose", "uneven", "H100"),
    ],
)
def test_the_losses(page, heading, phrase, suite, card):
    (percent,) = quoted(page, heading, phrase)
    rows = [row for row in stored(suite, card) if row.us(BEST_PEER)]
    assert_agrees(percent, 100 * (speedup(rows, OURS, max, of=BEST_PEER) - 1))


@pytest.mark.parametrize(
    ("phrase", "suite", "projection"),
    [
        ("are #× to #× as fast as torch", "dense", ""),
        ("The permuted op is #×", "permute102", ""),
        ("#× to #× with `b` stored `[N, K]`", "int8", ""),
        ("#× on the row with `b` stored `[K, N]`", "int8", STORED_KN),
    ],
)
def test_the_dense_ranges(phrase, suite, projection):
    figures = quoted(PERFORMANCE, "Dense, INT8 and pre-norm GEMMs", phrase)
    rows = [row for row in stored(suite) if row.case.projection == projection]
    assert_agrees(figures[0], speedup(rows, "torch", min))
    assert_agrees(figures[-1], speedup(rows, "torch", max))


def test_uneven_routing():
    for line in table(PERFORMANCE, "Uneven routing"):
        if line["Layer"] != "the same":
            routing = ONE_RANK if "expert_map" in line["Layer"] else IDENTICAL
        rows = [row for row in stored("uneven", line["Card"]) if row.case.routing == routing]
        for row in rows:
            column = f"`{row.case.format}`" if row.case.format else "bf16"
            assert_agrees(line[column], row.us(OURS), line)
        assert len(rows) == 2


def test_scaling():
    phrase = "take #× the time in geometric mean and #× at worst, and each takes # bytes"
    mean, worst, scratch = quoted(PERFORMANCE, "Scaling", phrase)
    rows = stored("scaling")
    ratios = [b.us(OURS) / a.us(OURS) for a, b in zip(rows[::2], rows[1::2], strict=True)]
    assert_agrees(mean, geometric_mean(ratios))
    assert_agrees(worst, max(ratios))
    assert {row.best(OURS).scratch_bytes for row in rows} == {int(scratch)}


def test_host_time():
    phrase = "takes # to # µs of host time, which is #× to #× that of `torch.mm`"
    shortest, longest, least, most = quoted(PERFORMANCE, "Host time", phrase)
    rows = [row for row in stored("host", "H100") if row.case.suite == "host"]
    for us, figure, end in ((shortest, least, min), (longest, most, max)):
        assert_agrees(us, end(row.us(OURS) for row in rows))
        assert_agrees(figure, speedup(rows, OURS, end, of="torch"))


def test_host_time_at_a_new_size():
    phrase = "takes # to # µs more than a warm one in `fused_moe`, and # to # in `group_gemm`"
    figures = quoted(PERFORMANCE, "Host time", phrase)
    rows = [row for row in stored("host", "H100") if row.case.suite == "new-size"]
    for is_layer, ends in ((True, figures[:2]), (False, figures[2:])):
        some = [row for row in rows if (row.case.projection == "fused_moe") == is_layer]
        for figure, end in zip(ends, (min, max), strict=True):
            assert_agrees(figure, end(row.us(OURS) - row.us(records.WARM) for row in some))
    (mean,) = quoted(PERFORMANCE, "Host time", "the mean first call takes up to # µs")
    assert_agrees(mean, max(row.us(records.MEAN) for row in rows))
