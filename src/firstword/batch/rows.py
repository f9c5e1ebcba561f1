"""Parses the input of an offline batch: JSON lines, or a table."""

import hashlib
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from firstword.batch import tables
from firstword.errors import RequestError


def digest(value: object) -> str:
    """Hashes a JSON value. Result files record it, so changing it stops them from resuming."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Row:
    """One row of the input. `problem` says what is wrong with it, if it is malformed."""

    line: int
    values: dict[str, Any]
    id: str | int | None = None
    problem: str | None = None

    @property
    def is_openai(self) -> bool:
        return "custom_id" in self.values and "body" in self.values


def read_rows(text: str, name: str = "") -> list[Row]:
    """The end of the file's `name` tells a table from JSON lines."""
    is_table = name.lower().endswith(tables.SUFFIXES) and not text.lstrip().startswith('{"')
    if not is_table and text.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            return _with_ids(_json_row(i, each) for i, each in enumerate(json.loads(text), 1))
    return _with_ids(_table_rows(text, name) if is_table else _json_rows(text))


def _json_rows(text: str) -> Iterator[Row]:
    # splitlines() would also split at characters such as U+2028, which JSON strings may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            yield _json_row(number, json.loads(line.lstrip("\ufeff")))
        except (ValueError, RecursionError) as cause:
            problem = f"The line is not valid JSON: {getattr(cause, 'msg', cause)}."
            yield Row(number, {}, problem=problem)


def _json_row(line: int, values: object) -> Row:
    if isinstance(values, dict):
        return Row(line, values)
    return Row(line, {}, problem="A row must be a JSON object.")


def _table_rows(text: str, name: str) -> Iterator[Row]:
    columns, rows = tables.read_table(io.StringIO(text), name)
    if twice := next((each for each in columns if each and columns.count(each) > 1), None):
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


def _with_ids(unnamed: Iterable[Row]) -> list[Row]:
    """A row without an id has its number among the rows, unless another has that as its id."""
    rows = list(unnamed)
    taken = {str(_given_id(row)) for row in rows}
    first_lines: dict[object, int] = {}
    for index, row in enumerate(rows):
        given, number = _given_id(row), index + 1
        if given is None:
            given = f"row {number}" if str(number) in taken else number
        if row.problem:
            continue
        if not isinstance(given, str | int) or isinstance(given, bool):
            rows[index] = replace(row, problem="An id must be text or a whole number.")
        elif (first := first_lines.setdefault(given, row.line)) != row.line:
            rows[index] = replace(row, id=given, problem=f"Line {first} has the same id.")
        else:
            rows[index] = replace(row, id=given)
    return rows
