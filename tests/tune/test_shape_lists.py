"""From a CSV of shapes to table entries and to the int8 benchmark's rows."""

import csv
import sys

import pytest
import torch
from harness.examples import seeded
from hypothesis import given
from hypothesis import strategies as st

import gemm_dispatch
from benchmarks import intmm
from gemm_dispatch.problem import Device
from gemm_dispatch.tune import cli, timer
from gemm_dispatch.tune.jobs.shape_file import read_shapes
from gemm_dispatch.tune.jobs.shapes import Shape, shape_jobs
from gemm_dispatch.tune.workloads import base

CLEAN = "m,k,n\n1,4096,512\n256,32000,11008\n"
SHAPES = [Shape(1, 4096, 512), Shape(256, 32000, 11008)]
SAME_AS_CLEAN = {
    "clean": CLEAN,
    "order and case": "N, M ,K\n512, 1 ,4096\n11008,256,32000",
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "blank rows": "\n,,\nm,k,n,,\n \n1,4096,512,,\n,,\n256,32000,11008\n\n",
    "title": "Modèle A; sizes, 2024,,\n\n" + CLEAN,
    "excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "no header": CLEAN[6:],
    "title, no header": "Our shapes\n;1;4,096;512\n;256;32,000;11,008\n",
    "floats": "m,k,n\n1.0,4096.00,5.12e2\n256.0,3.2000E+04,11008.\n",
    "decimal commas": "m;k;n\n1,0;4.096,00;512,0\n256,0;32000,0;11008,0\n",
    "thousands": 'm,k,n\n1,"4,096",512\n"256", "32,000.0","11,008"\n',
    "thousands and tabs": "m\tk\tn\n1\t4,096\t512\n256\t32,000\t11,008\n",
    "other thousands": "m;k;n\n1;4'096;512\n256;32 000;11\xa0008\n",
    "an index": ",m,k,n\n0,1,4096,512\n1,256,32000,11008\n",
    "labels": 'id,m,k,n,note\n#1,1,4096,512,"a,\nb"\n#2,256,32000,11008\n',
    "comments": "# n,k,m\n512,4096,1\n# 1,2,3\n# more, later\n11008,32000,256\n",
    "a comment like the header": "m,k,n,op\n# M (tokens), K, N\n1,4096,512\n256,32000,11008,\n",
    "quotes in a comment": '# from the paper, "Table 2" on, 5" wide\n' + CLEAN,
    "comments among labels": "id,m,k,n\n# old,1,2,3\na,1,4096,512\n# so, on\nb,256,32000,11008\n",
    "curly thousands": "m;k;n\n1;4\u2019096;512\n256;32000;11008\n",
    "units": "M (rows),K,N [cols]\n" + CLEAN[6:],
    "two lists joined": "m,k,n\n1,4096,512\nn,m,k\n11008,256,32000\n",
    "empty options": "m,k,n,op,dtype,batch,experts\n1,4096,512,,,,\n256,32000,11008\n",
}


@pytest.fixture
def write(tmp_path):
    def path_of(text, encoding="utf-8"):
        (tmp_path / "shapes.csv").write_bytes(text.encode(encoding))
        return tmp_path / "shapes.csv"

    return path_of


@pytest.fixture
def quickly(device, monkeypatch):
    monkeypatch.setattr(Device, "current", lambda: Device.of(device))
    monkeypatch.setattr(base, "MAX_CALLS", 2)
    monkeypatch.setattr(timer, "MIN_LAP_US", 1)


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_every_spelling_gives_the_clean_result(write, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"):
        assert read_shapes(write(SAME_AS_CLEAN[name], encoding)) == SHAPES, encoding


@seeded
@given(
    st.lists(st.fixed_dictionaries(dict.fromkeys("mkn", st.integers(1, 200_000))), min_size=1),
    st.permutations("mkn"),
    st.sampled_from(",;\t"),
    st.sampled_from(["{}", "{}.0", "{:,}", "{:,.2f}"]),
)
def test_a_size_is_never_misread(tmp_path_factory, rows, order, delimiter, form):
    path = tmp_path_factory.getbasetemp() / "property.csv"
    with path.open("w", newline="") as file:
        cells = ([form.format(row[name]) for name in order] for row in rows)
        csv.writer(file, delimiter=delimiter).writerows([order, *cells])
    try:
        assert read_shapes(path) == [Shape(**row) for row in rows]
    except ValueError as error:
        assert delimiter != "," and ",000', where ',' may mark" in str(error)


@seeded
@given(
    st.integers(0, len(CLEAN)), st.integers(0, 3), st.text(',;\t\r\n"#.-e 09k\0\xa0', max_size=4)
)
def test_stray_text_is_refused_or_spoils_only_its_own_line(tmp_path_factory, start, length, stray):
    path = tmp_path_factory.getbasetemp() / "stray.csv"
    path.write_bytes(f"{CLEAN[:start]}{stray}{CLEAN[start + length :]}\n7,8,9\n".encode())
    try:
        assert read_shapes(path)[-1] == Shape(7, 8, 9)
    except ValueError as error:
        assert str(error).startswith(f"{path}: ")


@pytest.mark.parametrize("size", ["8×512", "64–128"])
def test_no_other_byte_of_a_code_page_passes_for_a_mark_of_thousands(write, size):
    with pytest.raises(ValueError, match=r"line 2: m is .* not a number"):
        read_shapes(write(f"m,k,n\n{size},2,3", "cp1252"))


def test_optional_columns(write, capsys):
    text = (
        "Experts,OP,m,k,n,DType,batch,count\n"
        "8.0,Group_Gemm,1,2,3,FP16,1\n,,1,2,3,torch.float32,4,9\n"
    )
    assert read_shapes(write(text), default_op="batched_gemm") == [
        Shape(1, 2, 3, "group_gemm", "float16", 1, 8),
        Shape(1, 2, 3, "batched_gemm", "float32", 4),
    ]
    assert "ignoring the columns count" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        ("PK\3\4\24\0\0\0", "binary file"),
        ("m,k,n\n", "no shapes"),
        ("m k n\n1 2 3", "separated by commas, semicolons or tabs"),
        ("m,n\n1,2,3", "line 1: expected a header with m, k and n"),
        ("rows,cols,inner\n1,2,3", "line 1: expected a header"),
        ("1,x,3\n1,2,3", "line 1: expected a header"),
        ("#REF!,2,3\n1,2,3", "line 1: expected a header"),
        ("1,2,3\nm,n,k\n1,2,3", "line 1: sizes above the header"),
        ("m,k,n,M\n1,2,3,4", "line 1: two columns are named m"),
        ("m,k,n,num_experts\n1,2,3,4", "line 1: .*'num_experts' is unknown; name it experts"),
        ("m,k,n,bacth\n1,2,3,4", "line 1: .*name it batch"),
        ("m,k,n\n# m (tokens), n, k\n1,2,3", "line 2: this comment names other columns"),
        ("# m,k,n\n1,2,3\n# n,k,m\n3,2,1", "line 3: this comment names other columns"),
        ("1,2,3,4", "line 1: 4 values for the 3 columns"),
        ("m,k,n,\n1,4,608,512", "line 2: 4 values .* in quotes"),
        ("m,k,n,batch\n1,4,096,512", "line 2: n is '096', .* end of a longer number"),
        ("t\n\nm,k,n\n\n1,,3", "line 5: no value for k"),
        ('m,k,n,note\n1,2,3,"a\nb"\n1,2', "line 4: no value for n"),
        ('m,k,n,note\n1,2,3,"open\n4,5,6,x', "line 2: not valid CSV"),
        ("m;k;n\n1;4.096;3", "line 2: k is '4.096', .* thousands or decimals"),
        ("m;k;n\n1;4,000;3", "line 2: k is '4,000', .* thousands or decimals"),
        ("m,k,n\n1,1.10E+04,3", "line 2: .* may have been rounded"),
        *((f"m,k,n\n{x},2,3", "line 2: m is .* not a number") for x in ("nan", "4k", "#DIV/0!")),
        *(
            (f"m,k,n\n{x},2,3", "line 2: m is .* whole number from 1 to")
            for x in ("-4", "0", "1.5", '"40,96"', "1e999", "9" * 5000)
        ),
        ("m,k,n\n1,1000000,1000000", "line 2: too large: .* 1.0e.12 elements"),
        ("m,k,n,experts\n1,2,3,100000", "line 2: experts must be at most"),
        ("m,k,n,op\n1,2,3,conv", "line 2: op must be one of group_gemm.*'conv'"),
        ("m,k,n,op\n1,2,3,group_gemm", "line 2: group_gemm needs a value for experts"),
        ("m,k,n,op,batch\n1,2,3,gemm,4", "line 2: gemm takes no batch"),
        ("m,k,n,batch,experts\n1,2,3,4,4", "line 2: no op takes both"),
        ("m,k,n,op,dtype\n1,2,3,gemm,int8", "line 2: gemm's dtype must be one of"),
        ("m,k,n\n" + "0,1,1\n" * 12, "line 2: .*\n(.*\n){8}.*line 11: .*\nand 2 more lines"),
    ],
    ids=lambda text: text[:30],
)
def test_a_fault_gets_its_line_and_cause(write, text, message):
    with pytest.raises(ValueError, match=rf"shapes\.csv: .*{message}"):
        read_shapes(write(text))


@pytest.mark.parametrize(
    ("shape", "keys"),
    [
        (Shape(4, 8, 16), ["E=1 N=16 K=8", "E=1 N=16 K=8 w=col"]),
        (Shape(4, 8, 16, batch=3, experts=1), ["E=3 N=16 K=8 w=col"]),
        (Shape(4, 8, 16, batch=1, experts=3), ["group_gemm float16 E=3 N=16 K=8"]),
        (
            Shape(4, 16, 16, dtype="int8"),
            [f"{dtype} E=1 N=16 K=16 x:int8 w:int8" for dtype in ("int32", "float16")],
        ),
        (
            Shape(2048, 256, 100, "permute102_baddbmm_permute102", batch=25),
            ["float16 E=25 N=100 K=256 w=col align=8 aligned=x bias"],
        ),
        (Shape(13, 7168, 24, "tf32_hc_prenorm_gemm"), ["prenorm_gemm float32 E=1 N=24 K=7168"]),
    ],
)
def test_what_a_row_stands_for(shape, keys):
    for job, key in zip(shape_jobs(shape, "float16"), keys, strict=True):
        assert str(job.key).endswith(key) and job.rows == shape.m


@pytest.mark.parametrize(("m", "k", "n"), [(5, 32, 16), (1, 7, 10), (3, 16, 1)])
def test_real_calls_find_what_was_tuned(quickly, device, write, m, k, n):
    rows = "gemm,,", "linear,,", "group_gemm,,4", "batched_gemm,2,", "int_matmul,,"
    rows += "int_scaled_matmul,,", "permute102_baddbmm_permute102,3,"
    text = "op,batch,experts,m,k,n\n" + "".join(f"{row},{m},{k},{n}\n" for row in rows)
    assert cli.main(["--shapes", str(write(text)), "--dtype", "fp16"]) == 0

    def new(*shape, dtype=torch.float16):
        return torch.zeros(shape, dtype=dtype, device=device)

    def source(op, *args, **kwargs):
        return gemm_dispatch.explain(op, *args, **kwargs).source

    integers = new(m, k, dtype=torch.int8), new(n, k, dtype=torch.int8).T
    a, out = new(m, 3, k).transpose(0, 1), new(m, 3, n).transpose(0, 1)
    assert [
        source("gemm", new(m, k), new(k, n)),
        source("linear", new(m, k), new(n, k)),
        source("group_gemm", new(m, k), new(4, n, k), new(4, dtype=torch.int32)),
        source("batched_gemm", new(2, m, k), new(2, k, n)),
        source("int_matmul", *integers),
        source("int_scaled_matmul", *integers, new(m, 1)),
        source("batched_gemm", a, new(3, k, n), bias=new(3, n), out=out),
    ] == ["user table"] * 7


@pytest.mark.parametrize("main", [cli.main, intmm.main])
def test_a_bad_last_line_stops_all_work(write, capsys, main):
    path = write("m,k,n\n8,8,8\n8,-8,8\n")
    assert main(["--shapes", str(path)]) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.startswith(f"error: {path}: line 3: k is '-8'")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--shapes none.csv", "none.csv: No such file"),
        ("--shapes x --tokens 1", "do not apply to --shapes"),
        ("--op gemm", "only to --shapes"),
    ],
)
def test_bad_arguments(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(cli.main(words.split()))
    assert message in capsys.readouterr().err


def test_the_benchmark_prints_torchaos_columns(quickly, write, capsys):
    text = "n,k,m,op,dtype,experts\n10,33,1\n32,64,24,int_scaled_matmul,fp32\n8,8,8,,,4\n"
    assert intmm.main(["--file_path", str(write(text))]) == 0
    out, err = capsys.readouterr()
    header, *rows = csv.reader(out.splitlines())
    assert header == ["fn", "m", "k", "n", "fp_time", "int_mm_time", "ratio"]
    assert [row[:4] for row in rows] == [
        ["int_matmul", "1", "33", "10"],
        ["int_scaled_matmul", "1", "33", "10"],
        ["int_scaled_matmul", "24", "64", "32"],
    ]
    assert all(float(figure) > 0 for row in rows for figure in row[4:])
    assert "left out m=8, k=8, n=8, experts=4" in err


def test_the_benchmarks_times_are_milliseconds(quickly, write, capsys, monkeypatch):
    monkeypatch.setattr(intmm, "measure", lambda *_, **__: {"fp": 30.0, "int": 20.0})
    assert intmm.main(["--shapes", str(write("8,16,32"))]) == 0
    assert "\nint_matmul,8,16,32,0.03,0.02,1.5\n" in capsys.readouterr().out


@pytest.mark.parametrize("op", ["int_matmul", "int_scaled_matmul"])
def test_the_benchmark_gives_a_wrong_result_no_time(quickly, write, capsys, monkeypatch, op):
    right = getattr(gemm_dispatch, op)
    monkeypatch.setattr(gemm_dispatch, op, lambda *args: right(*args) + 1)
    assert intmm.main(["--shapes", str(write("8,16,32"))]) == 1
    out, err = capsys.readouterr()
    assert op not in out and f"no time for {op} at m=8, k=16, n=32: wrong result" in err
