"""Reads CSV and TSV files as spreadsheets and scripts save them."""

import csv
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, TextIO

from firstword.errors import RequestError

SUFFIXES = (".csv", ".tsv")
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
_SAMPLE_ROWS = 20  # the delimiter is chosen on these
_NO_DELIMITER = "\0"  # for a table of one column

_Rows = Iterator[tuple[int, list[str]]]  # each with the line where it starts


class TableRow(NamedTuple):
    line: int  # where it starts
    cells: list[str]
    problem: str | None  # it completes the sentence "This is not a valid row: ..."


def read_table(lines: TextIO, name: str) -> tuple[list[str], Iterator[TableRow]]:
    """Gives the names of the columns, and the rows that are not blank. It rewinds `lines`."""
    csv.field_size_limit(sys.maxsize)
    rows = _tsv_rows(lines, name) if name.lower().endswith(".tsv") else _csv_rows(lines, name)
    columns = [column.strip() for column in next(rows, (0, []))[1]]
    while columns and not columns[-1]:  # spreadsheets pad with columns that were once in use
        columns.pop()

    def checked(line: int, cells: list[str]) -> TableRow:
        problem = f"it has {len(cells)} cells, and the first line {len(columns)}"
        padded = cells + [""] * (len(columns) - len(cells))  # Excel may leave out empty last cells
        return TableRow(line, padded, problem if any(cells[len(columns) :]) else None)

    return columns, (checked(*row) for row in rows)


def _parsed(lines: TextIO, name: str, delimiter: str) -> _Rows:
    lines.seek(0)
    first_line = 2 if lines.readline().startswith("sep=") else 1  # Excel may write such a line
    if first_line == 1:
        lines.seek(0)
    rows, line = csv.reader(lines, delimiter=delimiter, strict=True), first_line
    try:
        for row in rows:
            if len(row) == 1 or any(map(str.strip, row)):  # a lone "" is an empty text
                yield line, row
            line = first_line + rows.line_num
    except csv.Error as cause:
        raise RequestError(f"Line {line} of {name} is not a valid row: {cause}.") from None


def _csv_rows(lines: TextIO, name: str) -> _Rows:
    """Finds the delimiter, since spreadsheets in much of the world save with semicolons."""

    def fit(delimiter: str) -> tuple[int, int]:
        counts = []
        with suppress(RequestError):
            for _, row in islice(_parsed(lines, name, delimiter), _SAMPLE_ROWS):
                counts.append(len(row))
        return (counts.count(counts[0]), counts[0]) if counts and counts[0] > 1 else (0, 0)

    lines.seek(0)
    if named := re.fullmatch(r"sep=([,;\t|])\s*", lines.readline()):
        return _parsed(lines, name, named[1])
    # If no delimiter splits the first line, all tie, and the first is taken.
    return _parsed(lines, name, max((_NO_DELIMITER, *",;\t"), key=fit))


def _tsv_rows(lines: TextIO, name: str) -> _Rows:
    """Reads the file once, unless it meets a line whose meaning depends on the whole file."""
    for number, cells in _split_lines(lines):
        has_open_quote = any(cell[:1] == '"' and not _QUOTED.fullmatch(cell) for cell in cells)
        if has_open_quote or (number == 1 and cells[0].startswith("sep=")):
            yield from (row for row in _likelier_tsv_rows(lines, name) if row[0] >= number)
            return
        yield number, list(map(_unquoted, cells))


def _likelier_tsv_rows(lines: TextIO, name: str) -> _Rows:
    """Reads the file with quoting only if that alone gives every row the same number of cells.

    Spreadsheets quote cells, but corpora do not, and a stray quote must not swallow rows.
    """
    plain = Counter(len(cells) for _, cells in _split_lines(lines))
    try:
        quoted = Counter(len(cells) for _, cells in _parsed(lines, name, "\t"))
    except RequestError:
        quoted = Counter()
    if plain.keys() == quoted.keys() == {1} and plain[1] > quoted[1]:
        raise RequestError(
            f"{name} has one column, and a quote that spans lines. If those lines are one cell, "
            "save the table as CSV. If each is a row, give the file a second column."
        )
    if len(quoted) == 1 < len(plain):
        return _parsed(lines, name, "\t")
    return ((number, list(map(_unquoted, cells))) for number, cells in _split_lines(lines))


def _split_lines(lines: TextIO) -> _Rows:
    lines.seek(0)
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield number, line.removesuffix("\n").lstrip("\ufeff").split("\t")


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell
