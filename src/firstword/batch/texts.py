"""Reads the texts of a file one at a time, so that its size does not matter."""

import json
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, TextIO

from firstword.batch import tables
from firstword.batch.decoding import decoded
from firstword.errors import RequestError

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
    with decoded(file, name, RequestError) as lines:
        if name.lower().endswith(tables.SUFFIXES):
            yield from _table_rows(lines, name, field)
        elif field or name.lower().endswith(_JSON_LINES):
            yield from (_json_row(row, name, field or "text") for row in _plain_rows(lines))
        else:
            yield from _plain_rows(lines)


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
    columns, rows = tables.read_table(lines, name)
    folded, wanted = [column.casefold() for column in columns], (field or "text").casefold()
    if columns and wanted not in folded:
        raise RequestError(
            f"{name} has no column {field or 'text'!r}. Its first line names these, and --field "
            f"chooses one: {', '.join(columns):.300}."
        )
    for line, cells, problem in rows:
        if problem:
            raise RequestError(f"Line {line} of {name} is not a valid row: {problem}.")
        given = cells[folded.index("id")] if "id" in folded else None
        yield Text(line, given, cells[folded.index(wanted)])
