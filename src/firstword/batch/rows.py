"""Parses the input of an offline batch: JSON lines, or a table."""

import hashlib
import io
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, TextIO

from firstword.batch import tables
from firstword.batch.decoding import decoded
from firstword.errors import FirstwordError, RequestError


def digest(value: object) -> str:
    """Hashes a JSON value. Result files record it, so changing it stops them from resuming."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True, slots=True)
class Row:
    """One row of the input. `problem` says what is wrong with it, if it is malformed."""

    line: int
    values: dict[str, Any]
    id: str | int | None = None
    problem: str | None = None

    @property
    def is_openai(self) -> bool:
        return "custom_id" in self.values and "body" in self.values


class RowFile:
    """The rows of an input. They are parsed anew for each iteration, and never all held at once.

    The end of the file's `name` tells a table from JSON lines.
    """

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self.name = file, name
        self.count, self.has_openai_rows = 0, False
        self._numbers_taken: set[str] = set()  # by rows that have them as their own ids
        columns: dict[str, None] = {}
        for row in self._rows_without_ids():
            self.count += 1
            self.has_openai_rows |= row.is_openai
            columns |= dict.fromkeys(row.values)
            if (given := str(_given_id(row))).isdigit():
                self._numbers_taken.add(given)
        self.columns = list(columns)

    def __iter__(self) -> Iterator[Row]:
        """Yields the rows. One without an id gets its number, or "row N" if that id is taken."""
        first_lines: dict[object, int] = {}
        number = 0
        for number, row in enumerate(self._rows_without_ids(), 1):
            if number > self.count:
                break
            if (given := _given_id(row)) is None:
                given = f"row {number}" if str(number) in self._numbers_taken else number
            if row.problem:
                yield row
            elif not isinstance(given, str | int) or isinstance(given, bool):
                yield replace(row, problem="An id must be text or a whole number.")
            elif (first := first_lines.setdefault(given, row.line)) != row.line:
                yield replace(row, id=given, problem=f"Line {first} has the same id.")
            else:
                yield replace(row, id=given)
        if number != self.count:
            raise FirstwordError(f"{self.name} changed while it was read. Run the command again.")

    def _rows_without_ids(self) -> Iterator[Row]:
        with decoded(self._file, self.name, FirstwordError) as lines:
            start = next(filter(None, map(str.lstrip, lines)), "")[:2]
            lines.seek(0)
            if self.name.lower().endswith(tables.SUFFIXES) and start != '{"':
                yield from _table_rows(lines, self.name)
            elif start.startswith("["):
                yield from _listed_rows(lines)
            else:
                yield from _json_rows(lines)


def read_rows(text: str, name: str = "") -> RowFile:
    """Gives the rows of an input that is already in memory, such as one from a pipe."""
    return RowFile(io.BytesIO(text.encode()), name)


def _listed_rows(lines: TextIO) -> Iterator[Row]:
    """Parses the whole text as one JSON list. If it is not one, it is read as JSON lines."""
    text = lines.read()
    with suppress(ValueError, RecursionError):
        return (_json_row(number, each) for number, each in enumerate(json.loads(text), 1))
    lines.seek(0)
    return _json_rows(lines)


def _json_rows(lines: TextIO) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            yield _json_row(number, json.loads(line.removesuffix("\n").lstrip("\ufeff")))
        except (ValueError, RecursionError) as cause:
            problem = f"The line is not valid JSON: {getattr(cause, 'msg', cause)}."
            yield Row(number, {}, problem=problem)


def _json_row(line: int, values: object) -> Row:
    if isinstance(values, dict):
        return Row(line, values)
    return Row(line, {}, problem="A row must be a JSON object.")


def _table_rows(lines: TextIO, name: str) -> Iterator[Row]:
    columns, rows = tables.read_table(lines, name)
    if twice := next((each for each, uses in Counter(columns).items() if each and uses > 1), None):
        raise RequestError(f"{name} has two columns called {twice!r}. Rename one.")
    for line, cells, problem in rows:
        # pandas saves its index in a column without a name.
        values = {column: cell for column, cell in zip(columns, cells, strict=False) if column}
        if values.get("id") == "":
            del values["id"]
        if problem or any(map(str.strip, cells)):
            yield Row(line, values, problem=problem and f"This is not a valid row: {problem}.")


def _given_id(row: Row) -> object:
    given = row.values.get("custom_id" if row.is_openai else "id")
    return int(given) if isinstance(given, float) and given.is_integer() else given
