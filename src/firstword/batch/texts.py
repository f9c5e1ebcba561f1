"""Reads the texts of a file one at a time, so that its size does not matter."""

import codecs
import csv
import io
import json
import re
import sys
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO, NamedTuple, TextIO

from firstword.errors import RequestError

_TABLES = (".csv", ".tsv")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_JSON_LINES = (".jsonl", ".ndjson")
_UNREAD = (".json", ".parquet", ".pdf", ".docx", ".xlsx", ".gz", ".zip", ".npy")


class Text(NamedTuple):
    line: int  # where it starts
    id: str | int | None
    text: str


def read_texts(file: BinaryIO, name: str, field: str | None) -> Iterator[Text]:
    """Reads from the file's start. The end of its `name` tells JSON lines, tables and text apart.

    `field` is the key or the column that holds the text.
    """
    if name.lower().endswith(_UNREAD):
        raise RequestError(
            f"{name} cannot be read. Give .jsonl, .csv, .tsv, or a text on each line."
        )
    file.seek(0)
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    lines = io.TextIOWrapper(file, encoding)
    try:
        if name.lower().endswith(_TABLES):
            yield from _table_rows(lines, name, field)
        elif field or name.lower().endswith(_JSON_LINES):
            yield from (_json_row(row, name, field or "text") for row in _plain_rows(lines))
        else:
            yield from _plain_rows(lines)
    except UnicodeDecodeError:
        spelled = codecs.lookup(encoding).name.removesuffix("-sig").upper()
        raise RequestError(f"{name} is not valid {spelled}. Save it as UTF-8.") from None
    finally:
        if not file.closed:
            lines.detach()  # or it would close the file, which is read again


def _plain_rows(lines: TextIO) -> Iterator[Text]:
    for number, line in enumerate(lines, 1):
        # Files that were joined end to end have a byte order mark in the middle.
        if (text := line.removesuffix("\n").lstrip("\ufeff")).strip():
            yield Text(number, None, text)


def _json_row(row: Text, name: str, field: str) -> Text:
    where = f"Line {row.line} of {name}"
    try:
        value = json.loads(row.text)
    except (ValueError, RecursionError) as cause:
        raise RequestError(f"{where} is not valid JSON: {getattr(cause, 'msg', cause)}.") from None
    values = value if isinstance(value, dict) else {field: value}
    if not isinstance(text := values.get(field), str):
        raise RequestError(f"{where} has no text under {field!r}. --field names another key.")
    given = values.get("id", values.get("_id"))
    return Text(row.line, given if type(given) in (str, int) else None, text)


def _table_rows(lines: TextIO, name: str, field: str | None) -> Iterator[Text]:
    rows = _tsv_rows(lines) if name.lower().endswith(".tsv") else _csv_rows(lines, name)
    if not (header := next(rows, None)):
        return
    columns = [column.strip() for column in header[1]]
    folded, wanted = [column.casefold() for column in columns], (field or "text").casefold()
    if wanted not in folded:
        raise RequestError(
            f"{name} has no column {field or 'text'!r}. Its first line names these, and --field "
            f"chooses one: {', '.join(columns):.300}."
        )
    for line, row in rows:
        if not row or (len(row) > 1 and not any(map(str.strip, row))):
            continue
        if len(row) < len(columns) or any(row[len(columns) :]):
            raise RequestError(
                f"Line {line} of {name} is not a valid row: it has {len(row)} cells, and the "
                f"first line {len(columns)}."
            )
        given = row[folded.index("id")] if "id" in folded else None
        yield Text(line, given, row[folded.index(wanted)])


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
    for number, _, line in _plain_rows(lines):
        cells = line.split("\t")
        yield number, [x[1:-1].replace('""', '"') if _QUOTED.fullmatch(x) else x for x in cells]
