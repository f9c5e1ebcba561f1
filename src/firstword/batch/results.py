"""The output of an offline batch, which is also its record of what is done."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from firstword.batch.rows import Row, digest
from firstword.errors import FirstwordError
from firstword.files import decode_text, replacing
from firstword.request import Result, result_fields

FORMAT = 1
Record = dict[str, Any]


class ResultsFile:
    """Grows a line at a time, so that a killed run loses only its open rows."""

    def __init__(self, path: Path, settings: str) -> None:
        self._path, self._settings = path.resolve(), settings
        self._answers = {record["id"]: record for record in self._read() if "error" not in record}
        self.errors: dict[int, Record] = {}
        self._write(self._answers.values())

    def has(self, row: Row) -> bool:
        record = self._answers.get(row.id)
        return record is not None and record["resume"].get("row") == digest(row.values)

    def add_answer(self, row: Row, results: list[Result]) -> None:
        record = result_fields(results[0])
        if len(results) > 1:
            record["choices"] = [result_fields(result) for result in results]
        self._answers[row.id] = self._append(row, record)

    def add_error(self, row: Row, message: str) -> None:
        if not row.problem:  # its id is its own, so an earlier answer is to an earlier prompt
            self._answers.pop(row.id, None)
        self.errors[row.line] = self._append(row, {"line": row.line, "error": message})

    def sort(self, rows: Iterable[Row]) -> None:
        """Into the input's order. Answers to rows that have left the input stay, at the end."""
        rest = dict(self._answers)
        ordered = [self.errors.get(row.line) or rest.pop(row.id) for row in rows]
        self._write([*ordered, *rest.values()])

    def _append(self, row: Row, fields: Record) -> Record:
        resume = {"format": FORMAT, "settings": self._settings, "row": digest(row.values)}
        record = {"id": row.id, **fields, "resume": resume}
        with self._path.open("ab") as file:
            file.write(_line(record))
        return record

    def _write(self, records: Iterable[Record]) -> None:
        with replacing(self._path) as file:
            file.writelines(map(_line, records))

    def _read(self) -> list[Record]:
        data = self._path.read_bytes() if self._path.exists() else b""
        lines = decode_text(data, str(self._path), FirstwordError).split("\n")
        records = []
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line)
                hash(record["id"])
                made_with = record["resume"]["format"], record["resume"]["settings"]
            except json.JSONDecodeError:
                cut_off = number == len(lines) and line[:6] == '{"id":'[: len(line)]
                if cut_off or not line.strip():
                    continue
                made_with = None
            except (LookupError, TypeError):
                made_with = None
            if made_with is None:
                self._refuse(f"has a line ({number}) that is no result of ours")
            elif made_with != (FORMAT, self._settings) and "error" not in record:
                self._refuse("was made with another model or other settings")
            records.append(record)
        return records

    def _refuse(self, reason: str) -> None:
        raise FirstwordError(f"{self._path} {reason}. Give another --output, or remove the file.")


def _line(record: Record) -> bytes:
    """In ASCII, so that a line cut anywhere is still valid text."""
    return json.dumps(record).encode() + b"\n"
