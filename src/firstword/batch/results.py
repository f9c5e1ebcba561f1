"""The output of an offline batch, which is also its record of what is done."""

import fcntl
import json
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NoReturn

from firstword.batch.requests import Record
from firstword.batch.rows import Row, digest
from firstword.errors import FirstwordError, RequestError
from firstword.files import decode_text, replacing

log = logging.getLogger("firstword")

FORMAT = 1


class ResultsFile:
    """The output file. Each answer is appended at once, so a kill loses only unfinished rows.

    `settings` is a digest of the model and of everything else that affects the answers. A file
    whose answers were made with another digest is refused. Errors of earlier runs do not
    count, so their rows are tried again. `older_settings` is the digest that earlier releases
    wrote for the same run, and is accepted too. `rounded` has the digests of the releases that
    rounded this model's weights to 8 bits, whose answers cannot be mixed with ours.
    """

    def __init__(
        self, path: Path, settings: str, older_settings: str, rounded: tuple[str, ...] = ()
    ) -> None:
        self._path, self._settings = path.resolve(), settings
        self._rounded = [(FORMAT, each) for each in rounded]
        self._accepted = [(FORMAT, settings), (FORMAT, older_settings)]
        self.errors: dict[int, Record] = {}
        self._file = self._open_alone()
        try:
            self._answers = {_key(each): each for each in self._resume() if not _has_failed(each)}
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def has(self, row: Row) -> bool:
        """Tells whether the file has an answer for this id, made from the same row contents."""
        record = self._answers.get(row.id)
        return record is not None and record["resume"].get("row") == digest(row.values)

    def add_answer(self, row: Row, fields: Record) -> None:
        self._answers[row.id] = self._append(
            row, fields | ({"error": None} if row.is_openai else {})
        )

    def add_error(self, row: Row, error: Exception, carried: Record) -> None:
        # An earlier answer under this id was for other contents, so it is stale. A malformed row is
        # different: its id may be a duplicate, whose answer belongs to another row.
        if not row.problem:
            self._answers.pop(row.id, None)
        fields: Record = {**carried, "line": row.line, "error": str(error)}
        if row.is_openai:
            code = (
                error.code or "invalid_request"
                if isinstance(error, RequestError)
                else "server_error"
            )
            fields |= {"response": None, "error": {"code": code, "message": str(error)}}
        self.errors[row.line] = self._append(row, fields)

    def sort(self, rows: Iterable[Row]) -> None:
        """Rewrites the file in the input's order. Answers to rows no longer in it go last."""
        rest = dict(self._answers)
        ordered = [self.errors.get(row.line) or rest.pop(row.id) for row in rows]
        try:
            self._write([*ordered, *rest.values()])
        except OSError as cause:
            log.warning(
                "%s has every result, but could not be put into the input's order: %s. Where an "
                "id comes twice, the later line counts. A rerun with more room sorts it.",
                *(self._path, cause.strerror),
            )

    def _open_alone(self) -> BinaryIO:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            file = self._path.open("a+b", buffering=0)
            if not _lock(file):
                file.close()
                raise FirstwordError(
                    f"Another run is writing {self._path}. Wait for it, or give another --output."
                )
            if os.path.samestat(os.fstat(file.fileno()), self._path.stat()):
                return file
            file.close()  # the other run has just sorted it

    def _resume(self) -> list[Record]:
        """Reads the file, and readies it for appending without a second copy on the disk."""
        data = self._path.read_bytes()
        if data.startswith(b'{"') or not data.strip(b"\0"):
            data = data.rstrip(b"\0")  # a power cut can leave zeros where the last writes were
        text = decode_text(data, str(self._path), FirstwordError)
        records = self._read(text.split("\n"))
        if text.encode() != data:  # an editor has saved it in another form
            self._write(records)
            return records
        self._file.truncate(whole_bytes := data.rfind(b"\n") + 1)
        with suppress(ValueError):  # a last line may be whole, and lack only its line break
            self._write_line(json.loads(data[whole_bytes:]))
        return records

    def _append(self, row: Row, fields: Record) -> Record:
        resume = {"format": FORMAT, "settings": self._settings, "row": digest(row.values)}
        names = {"id": row.id}
        if row.is_openai:
            names = {"id": f"batch_req_{resume['row']}", "custom_id": row.id}
        self._write_line(record := {**names, **fields, "resume": resume})
        return record

    def _write_line(self, record: Record) -> None:
        data = _line(record)
        while data:
            data = data[self._file.write(data) :]

    def _write(self, records: Iterable[Record]) -> None:
        """The new file is locked before it gets the name, so that no other run can slip in."""
        with replacing(self._path) as file:
            file.writelines(map(_line, records))
            file.flush()
            successor = open(os.dup(file.fileno()), "ab", buffering=0)  # noqa: SIM115
            _lock(successor)
        self._file.close()
        self._file = successor

    def _read(self, lines: list[str]) -> list[Record]:
        records = []
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line)
                hash(_key(record))  # This raises TypeError if the id is a list or an object.
                made_with = record["resume"]["format"], record["resume"]["settings"]
            except json.JSONDecodeError:
                # A killed run may have written only the start of its last line.
                cut_off = number == len(lines) and line[:6] == '{"id":'[: len(line)]
                if cut_off or not line.strip():
                    continue
                made_with = None
            except (LookupError, TypeError, AttributeError):
                made_with = None
            if made_with is None:
                self._refuse(f"has a line ({number}) that is no result of ours")
            elif made_with not in self._accepted and not _has_failed(record):
                if made_with in self._rounded:
                    self._refuse(
                        "was made by a release that rounded this model's weights, which now run "
                        "as they are stored and so give other answers"
                    )
                self._refuse("was made with another model or other settings")
            records.append(record)
        return records

    def _refuse(self, reason: str) -> NoReturn:
        raise FirstwordError(f"{self._path} {reason}. Give another --output, or remove the file.")


def _key(record: Record) -> object:
    return record.get("custom_id", record["id"])


def _has_failed(record: Record) -> bool:
    return record.get("error") is not None


def _lock(file: BinaryIO) -> bool:
    """Returns False if another process holds the file. Some network disks have no locks."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as cause:
        return not isinstance(cause, BlockingIOError)
    return True


def _line(record: Record) -> bytes:
    """Encodes a record in ASCII, so that a line which is cut anywhere still decodes."""
    return json.dumps(record).encode() + b"\n"
