"""Reads CSV and TSV files as spreadsheets and scripts save them."""

import csv
import re
import sys
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple, TextIO

from firstword.errors import RequestError

SUFFIXES = (".csv", ".tsv")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


class TableRow(NamedTuple):
    line: int  # where it starts
    cells: list[str]
    problem: str | None  # it completes the sentence "This is not a valid row: ..."


def read_table(lines: TextIO, name: str) -> tuple[list[str], Iterator[TableRow]]:
    """Gives the names of the columns, and the rows that are not blank."""
    rows = _tsv_rows(lines) if name.lower().endswith(".tsv") else _csv_rows(lines, name)
    rows = (row for row in rows if row[1] and (len(row[1]) == 1 or any(map(str.strip, row[1]))))
    columns = [column.strip() for column in next(rows, (0, []))[1]]
    while columns and not columns[-1]:  # spreadsheets pad with columns that were once in use
        columns.pop()

    def checked(line: int, cells: list[str]) -> TableRow:
        fits = len(cells) >= len(columns) and not any(cells[len(columns) :])
        problem = f"it has {len(cells)} cells, and the first line {len(columns)}"
        return TableRow(line, cells, None if fits else problem)

    return columns, (checked(*row) for row in rows)


def _csv_rows(lines: TextIO, name: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(sys.maxsize)
    first = lines.readline()
    # Spreadsheets save with semicolons in much of the world, and Excel may say so on a line.
    delimiter, skipped = max(",;\t", key=first.count), int(first.startswith("sep="))
    source = lines if skipped or not first else chain([first], lines)
    rows, line = csv.reader(source, delimiter=delimiter, strict=True), 1 + skipped
    try:
        for row in rows:
            yield line, row
            line = rows.line_num + 1 + skipped
    except csv.Error as cause:
        raise RequestError(f"Line {line} of {name} is not a valid row: {cause}.") from None


def _tsv_rows(lines: TextIO) -> Iterator[tuple[int, list[str]]]:
    """Spreadsheets quote cells, but corpora do not, and a stray quote must not swallow rows."""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        cells = line.removesuffix("\n").lstrip("\ufeff").split("\t")
        yield number, [x[1:-1].replace('""', '"') if _QUOTED.fullmatch(x) else x for x in cells]
