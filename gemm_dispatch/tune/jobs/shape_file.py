"""Reads a shape list: torchao's CSV of m, k and n, as people and spreadsheets save it."""

from __future__ import annotations

import csv
import dataclasses
import difflib
import io
import re
import sys
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from gemm_dispatch.tune.jobs.shapes import MAX_TYPED_SIZE, Shape, dtype_named, require_sound
from gemm_dispatch.tune.jobs.text_file import read_text

_COLUMNS = tuple(field.name for field in dataclasses.fields(Shape))
_REQUIRED, _OPTIONAL = _COLUMNS[:3], _COLUMNS[3:]
_DELIMITERS = "\t;,"  # the comma last, since the others' numbers may hold one
_MAX_ERRORS = 10
_QUOTE_HINT = "if a comma separates thousands, remove it or put the number in quotes"

_NUMBER_LIKE = re.compile(r"[-+]?\d.*")
_SPREADSHEET_ERROR = re.compile(r"#+|#N/A|#[\w/]+[!?]|#[A-Z]+")
_PLAIN = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d{1,3})?")
# U+DCA0 and U+DC92 are the undecoded no-break space and apostrophe of Windows' code pages.
_GROUPED = re.compile(
    r"(?P<whole>[-+]?[1-9]\d{0,2}(?P<mark>[,.'\u2019\udca0\udc92_\s])\d{3}((?P=mark)\d{3})*)"
    r"(?P<fraction>(?!(?P=mark))[.,]\d+)?"
)


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_shapes(path: Path, default_op: str = "") -> list[Shape]:
    """Raises `ValueError` with the line and the cause of each fault. Notes go to stderr."""
    try:
        text = read_text(path, "a shape list in CSV")
        delimiter = _delimiter(text)
        columns, rows = _table(list(_rows(text, delimiter)))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None

    cells = (cell for row in rows for cell in row.cells)
    commas_group = delimiter == "," or any(map(_shows_that_commas_group, cells))
    shapes, errors, ignored = [], [], set()
    for row in rows:
        try:
            if _is_header(row.cells) and row.cells[0].startswith("#") and row is not rows[0]:
                _require_same_columns(row.cells, columns)
            elif _is_header(row.cells):  # joined lists may each have their own
                columns = _columns(row.cells)
                ignored |= set(columns) - {*_COLUMNS, ""}
            elif not _is_comment(row.cells, columns):
                shapes.append(_shape(_fields(row.cells, columns), default_op, commas_group))
        except ValueError as error:
            errors.append(f"{path}: line {row.line}: {error}")
            if _is_header(row.cells):
                break
    if len(errors) > _MAX_ERRORS:
        errors[_MAX_ERRORS:] = [f"and {len(errors) - _MAX_ERRORS} more lines"]
    if errors or not shapes:
        raise ValueError("\n".join(errors) or f"{path}: there are no shapes under the header")
    if ignored:
        print(f"{path}: ignoring the columns {', '.join(sorted(ignored))}", file=sys.stderr)
    return shapes


def _delimiter(text: str) -> str:
    """The header's, else the first shape's. `csv.Sniffer` is misled by titles and by `4,096`."""
    for is_wanted in (_is_header, _is_numeric):
        for line in text.splitlines():
            for delimiter in _DELIMITERS:
                if is_wanted(_trimmed(line.replace('"', "").split(delimiter))):
                    return delimiter
    raise ValueError(
        "found neither a header with m, k and n nor a line of three sizes, "
        "separated by commas, semicolons or tabs"
    )


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    """Those that are not blank."""
    line = 1  # the first of the row that is being read

    def lines() -> Iterator[str]:
        for number, each in enumerate(io.StringIO(text, newline=None), 1):
            is_comment = number == line and each.startswith("# ")  # where quotes need not pair up
            yield each.replace('"', "") if is_comment else each

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in map(_trimmed, reader):
            if cells:
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: not valid CSV; check its quotes ({error})") from None


def _trimmed(cells: Sequence[str]) -> list[str]:
    # Joining files leaves byte-order marks inside, and copying from a page zero-width spaces.
    trimmed = [re.sub("[\ufeff\u200b]", "", cell).strip() for cell in cells]
    while trimmed and not trimmed[-1]:
        trimmed.pop()
    return trimmed


def _table(rows: Sequence[_Row]) -> tuple[Sequence[str], Sequence[_Row]]:
    """The columns to assume until a header names them, and the rows after any title."""
    has_header = any(_is_header(row.cells) for row in rows)
    for index, (line, cells) in enumerate(rows):
        if _is_header(cells) or (_is_numeric(cells) and not _is_comment(cells)):
            if has_header and not _is_header(cells):
                raise ValueError(f"line {line}: sizes above the header")
            return _REQUIRED, rows[index:]
        # It may be a damaged shape, or a header that puts the sizes in another order.
        is_doubtful = sum(map(bool, cells)) > 2 or _NUMBER_LIKE.fullmatch(cells[0])
        names_sizes = set(map(_name, cells)) & set(_REQUIRED)
        if not has_header and (names_sizes or (is_doubtful and not _is_comment(cells))):
            raise ValueError(
                f"line {line}: expected a header with m, k and n, or three sizes, "
                f"got {', '.join(cells)!r:.80}"
            )
    raise ValueError("found no shapes")


def _name(cell: str) -> str:
    """Without a unit in brackets, or the `#` that numpy puts before a header."""
    return re.sub(r"[(\[].*", "", cell, flags=re.DOTALL).strip("#' \t\n\xa0").lower()


def _is_header(cells: Sequence[str]) -> bool:
    return set(map(_name, cells)) >= set(_REQUIRED)


def _is_comment(cells: Sequence[str], columns: Sequence[str] = _REQUIRED) -> bool:
    if cells[0].startswith("# "):
        return True
    if len(cells) > 1 and (columns[0] not in _COLUMNS or _SPREADSHEET_ERROR.fullmatch(cells[0])):
        return False  # `#3` in a column of labels, or a size that a formula failed to give
    return cells[0].startswith("#")


def _is_numeric(cells: Sequence[str]) -> bool:
    return sum(bool(_NUMBER_LIKE.fullmatch(cell)) for cell in cells) >= len(_REQUIRED)


def _columns(header: Sequence[str]) -> list[str]:
    names = list(map(_name, header))
    for name in names:
        if name in _COLUMNS and names.count(name) > 1:
            raise ValueError(f"two columns are named {name}")
    # Ignoring `num_experts` would tune the wrong op without a word.
    for column in (column for column in _OPTIONAL if column not in names):
        alike = [name for name in names if column in re.split(r"[\W_]+", name)]
        for name in alike or difflib.get_close_matches(column, names, cutoff=0.75):
            raise ValueError(
                f"the column {name!r} is unknown; name it {column} if it is that, or else remove it"
            )
    return names


def _require_same_columns(comment: Sequence[str], columns: Sequence[str]) -> None:
    """Below a header it may be a remark, or numpy's header of a second list."""
    if list(map(_name, comment)) != list(columns[: len(comment)]):
        raise ValueError(
            f"this comment names other columns than the header's {', '.join(columns)}; "
            "remove it, or remove its # to make it a header"
        )


def _fields(cells: Sequence[str], columns: Sequence[str]) -> dict[str, str]:
    if columns is _REQUIRED:  # no header, and the table may start right of the first column
        cells = cells[next(index for index, cell in enumerate(cells) if cell) :]
    if len(cells) > len(columns):
        raise ValueError(
            f"{len(cells)} values for the {len(columns)} columns {', '.join(columns)}; "
            f"name every column in a header, and {_QUOTE_HINT}"
        )
    fields = {name: cell for name, cell in zip(columns, cells, strict=False) if cell}
    if missing := [name for name in _REQUIRED if name not in fields]:
        raise ValueError(f"no value for {' or '.join(missing)} in {', '.join(cells)!r:.80}")
    return fields


def _shape(fields: dict[str, str], default_op: str, commas_group: bool) -> Shape:
    m, k, n = (_size(name, fields[name], commas_group) for name in _REQUIRED)
    batch, experts = (
        _size(name, fields[name], commas_group) if name in fields else None
        for name in ("batch", "experts")
    )
    op, dtype = fields.get("op", default_op).lower(), dtype_named(fields.get("dtype", ""))
    shape = Shape(m, k, n, op, dtype, batch, experts)
    require_sound(shape)
    return shape


def _shows_that_commas_group(cell: str) -> bool:
    """`4,096` does, since a size has no fraction."""
    return bool(re.fullmatch(r"[1-9]\d{0,2},(?!000)\d{3}", cell))


def _size(name: str, text: str, commas_group: bool) -> int:
    def fault(cause: str) -> ValueError:
        return ValueError(f"{name} is {text!r:.40}, {cause}")

    if re.fullmatch(r"0\d\d", text):
        raise fault(f"which looks like the end of a longer number; {_QUOTE_HINT}")
    if re.fullmatch(r"[1-9]\d{0,2}" + (r"\.\d{3}" if commas_group else r"(\.\d{3}|,000)"), text):
        raise fault(f"where {text[-4]!r} may mark thousands or decimals; write plain digits")
    if grouped := _GROUPED.fullmatch(text):
        digits = grouped["whole"].replace(grouped["mark"], "") + (grouped["fraction"] or "")
    elif _PLAIN.fullmatch(text):
        digits = text
    else:
        raise fault("which is not a number")
    value = Decimal(digits.replace(",", "."))
    if not 1 <= value <= MAX_TYPED_SIZE or value % 1:
        raise fault(f"but must be a whole number from 1 to {MAX_TYPED_SIZE}")
    if int(value.as_tuple().exponent) > 0:  # a narrow column shows 11008 as 1.10E+04
        raise fault("which may have been rounded; write all its digits")
    return int(value)
