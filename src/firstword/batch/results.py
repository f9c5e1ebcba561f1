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
    """The output file. Each answer is appended at once, so a kill loses only unfinished rows.

    `settings` is a digest of the model and of everything else that affects the answers. A file
    whose answers were made with another digest is refused. Errors of earlier runs are dropped, so
    that their rows are tried again. `older_settings` is the digest that earlier releases
    wrote for the same run, and is accepted too. `rounded` has the digests of the releases that
    rounded this model's weights to 8 bits, whose answers cannot be mixed with ours.
    """

    def __init__(
        self, path: Path, settings: str, older_settings: str, rounded: tuple[str, ...] = ()
    ) -> None:
        self._path, self._settings = path.resolve(), settings
        self._rounded = [(FORMAT, each) for each in rounded]
        self._accepted = [(FORMAT, settings), (FORMAT, older_settings)]
        self._answers = {record["id"]: record for record in self._read() if "error" not in record}
        self.errors: dict[int, Record] = {}
        self._write(self._answers.values())

    def has(self, row: Row) -> bool:
        """Tells whether the file has an answer for this id, made from the same row contents."""
        record = self._answers.get(row.id)
        return record is not None and record["resume"].get("row") == digest(row.values)

    def add_answer(self, row: Row, results: list[Result]) -> None:
        record = result_fields(results[0])
        if len(results) > 1:
            record["choices"] = [result_fields(result) for result in results]
        self._answers[row.id] = self._append(row, record)

    def add_error(self, row: Row, message: str) -> None:
        # An earlier answer under this id was for other contents, so it is stale. A malformed row is
        # different: its id may be a duplicate, whose answer belongs to another row.
        if not row.problem:
            self._answers.pop(row.id, None)
        self.errors[row.line] = self._append(row, {"line": row.line, "error": message})

    def sort(self, rows: Iterable[Row]) -> None:
        """Rewrites the file in the input's order. Answers to rows no longer in it go last."""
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
                hash(record["id"])  # This raises TypeError if the id is a list or an object.
                made_with = record["resume"]["format"], record["resume"]["settings"]
            except json.JSONDecodeError:
                # A killed run may have written only the start of its last line.
                cut_off = number == len(lines) and line[:6] == '{"id":'[: len(line)]
                if cut_off or not line.strip():
                    continue
                made_with = None
            except (LookupError, TypeError):
                made_with = None
            if made_with is None:
                self._refuse(f"has a line ({number}) that is no result of ours")
            elif made_with not in self._accepted and "error" not in record:
                if made_with in self._rounded:
                    self._refuse(
                        "was made by a release that rounded this model's weights, which now run "
                        "as they are stored and so give other answers"
                    )
                self._refuse("was made with another model or other settings")
            records.append(record)
        return records

    def _refuse(self, reason: str) -> None:
        raise FirstwordError(f"{self._path} {reason}. Give another --output, or remove the file.")


def _line(record: Record) -> bytes:
    """Encodes a record in ASCII, so that a line which is cut anywhere still decodes."""
    return json.dumps(record).encode() + b"\n"
