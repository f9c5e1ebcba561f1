"""The output of an offline batch, which is also its record of what is done."""

import fcntl
import json
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, NoReturn

from firstword.batch.decoding import decoded
from firstword.batch.requests import Record
from firstword.batch.rows import Row, digest
from firstword.errors import FirstwordError, RequestError
from firstword.files import replacing

log = logging.getLogger("firstword")

FORMAT = 1


class _Answer(NamedTuple):
    offset: int  # of its line in the file
    row_digest: object


class ResultsFile:
    """The output file. Each answer is appended at once, so a kill loses only unfinished rows.

    `settings` is a digest of the model and of everything else that affects the answers. A file
    whose answers were made with another digest is refused. Errors of earlier runs do not
    count, so their rows are tried again. `older_settings` is the digest that earlier releases
    wrote for the same run, and is accepted too. `rounded` has the digests of the releases that
    rounded this model's weights to 8 bits, whose answers cannot be mixed with ours.

    The results stay on the disk. Only the place of each is held in memory.
    """

    def __init__(
        self, path: Path, settings: str, older_settings: str, rounded: tuple[str, ...] = ()
    ) -> None:
        self._path, self._settings = path.resolve(), settings
        self._rounded = [(FORMAT, each) for each in rounded]
        self._accepted = [(FORMAT, settings), (FORMAT, older_settings)]
        self._answers: dict[object, _Answer] = {}  # by id
        self._error_offsets: dict[int, int] = {}  # by the row's line in the input
        self._size_bytes = 0
        self.first_error: str | None = None  # of this run, with the line of its row
        self._file = self._open_alone()
        try:
            self._resume()
        except BaseException:
            self.close()
            raise

    @property
    def failed(self) -> int:
        """How many rows have failed in this run."""
        return len(self._error_offsets)

    def close(self) -> None:
        self._file.close()

    def has(self, row: Row) -> bool:
        """Tells whether the file has an answer for this id, made from the same row contents."""
        answer = self._answers.get(row.id)
        return answer is not None and answer.row_digest == digest(row.values)

    def add_answer(self, row: Row, fields: Record) -> None:
        offset = self._append(row, fields | ({"error": None} if row.is_openai else {}))
        self._answers[row.id] = _Answer(offset, digest(row.values))

    def add_error(self, row: Row, error: Exception, carried: Record) -> None:
        # An earlier answer under this id was for other contents, so it is stale. A malformed row is
        # different: its id may be a duplicate, whose answer belongs to another row.
        if not row.problem:
            self._answers.pop(row.id, None)
        fields: Record = {**carried, "line": row.line, "error": str(error)}
        if row.is_openai:
            code = "server_error"
            if isinstance(error, RequestError):
                code = error.code or "invalid_request"
            fields |= {"response": None, "error": {"code": code, "message": str(error)}}
        self._error_offsets[row.line] = self._append(row, fields)
        self.first_error = self.first_error or f"Line {row.line}: {error}"

    def finish(self, order: Iterable[tuple[int, object]]) -> None:
        """Rewrites the file in the input's order, given each row's line and id, and closes it.

        Answers to rows that are no longer in the input go last.
        """
        errors, answers = self._error_offsets, self._answers
        offsets = [errors[line] if line in errors else answers.pop(id).offset for line, id in order]
        offsets += (answer.offset for answer in answers.values())
        try:
            if os.fstat(self._file.fileno()).st_size != self._size_bytes:
                raise FirstwordError(
                    f"Another program changed {self._path} during the run. Run the command again."
                )
            self._replace(self._lines_at(offsets))
        except OSError as cause:
            log.warning(
                "%s has every result, but could not be put into the input's order: %s. Where an "
                "id comes twice, the later line counts. A rerun with more room sorts it.",
                *(self._path, cause.strerror),
            )
        finally:
            self.close()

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

    def _resume(self) -> None:
        """Reads the file, and readies it for appending without a second copy on the disk."""
        with self._reader() as file, decoded(file, str(self._path), FirstwordError) as text:
            for number, line in enumerate(_whole_lines(text), 1):
                if line.strip():
                    self._index(line, number)
                self._size_bytes += len(line.encode())
            is_as_written = text.encoding == "utf-8" and text.newlines in (None, "\n")
        end = self._size_bytes
        if not is_as_written:  # an editor has saved it in another form
            self._replace(self._lines_in_utf8())
        elif end and os.pread(self._file.fileno(), 1, end - 1) != b"\n":
            self._file.truncate(end - 1)  # the last line is whole, and lacks only its line break
            self._file.write(b"\n")
        else:
            self._file.truncate(end)

    def _index(self, line: str, number: int) -> None:
        """Checks a line of an earlier run, and notes its place if it is an answer."""
        try:
            record = json.loads(line)
            key = record.get("custom_id", record["id"])
            hash(key)  # This raises TypeError if the id is a list or an object.
            made_with = record["resume"]["format"], record["resume"]["settings"]
        except (ValueError, LookupError, TypeError, AttributeError):
            self._refuse(f"has a line ({number}) that is no result of ours")
        if record.get("error") is not None:
            return
        if made_with not in self._accepted:
            if made_with in self._rounded:
                self._refuse(
                    "was made by a release that rounded this model's weights, which now run "
                    "as they are stored and so give other answers"
                )
            self._refuse("was made with another model or other settings")
        self._answers[key] = _Answer(self._size_bytes, record["resume"].get("row"))

    def _reader(self) -> BinaryIO:
        """Reads the file that is locked, even if another has taken its name."""
        return open(self._file.fileno(), "rb", closefd=False)

    def _lines_in_utf8(self) -> Iterator[bytes]:
        with self._reader() as file, decoded(file, str(self._path), FirstwordError) as text:
            yield from map(str.encode, _whole_lines(text))

    def _lines_at(self, offsets: Iterable[int]) -> Iterator[bytes]:
        with self._reader() as file:
            for offset in offsets:
                file.seek(offset)
                yield file.readline()

    def _append(self, row: Row, fields: Record) -> int:
        """Returns the offset of the new line."""
        resume = {"format": FORMAT, "settings": self._settings, "row": digest(row.values)}
        names = {"id": row.id}
        if row.is_openai:
            names = {"id": f"batch_req_{resume['row']}", "custom_id": row.id}
        # The line is in ASCII, so that it still decodes if it is cut anywhere.
        data = json.dumps({**names, **fields, "resume": resume}).encode() + b"\n"
        offset = self._size_bytes
        self._size_bytes += len(data)
        while data:
            data = data[self._file.write(data) :]
        return offset

    def _replace(self, lines: Iterable[bytes]) -> None:
        """Rewrites the file. The new one is locked before it gets the name, so no run slips in."""
        with replacing(self._path) as file:
            file.writelines(lines)
            file.flush()
            successor = open(os.dup(file.fileno()), "ab", buffering=0)  # noqa: SIM115
            _lock(successor)
        self._file.close()
        self._file = successor

    def _refuse(self, reason: str) -> NoReturn:
        raise FirstwordError(f"{self._path} {reason}. Give another --output, or remove the file.")


def _whole_lines(text: Iterable[str]) -> Iterator[str]:
    """Yields each line with its line break, but not a last one that a killed run left half done."""
    for line in text:
        if not line.endswith("\n"):
            line = line.rstrip("\0")  # a power cut can leave zeros where the last writes were
            if not line.strip() or _is_cut_off(line):
                return
            line += "\n"
        yield line


def _is_cut_off(line: str) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return '{"id":'.startswith(line[:6])
    return False


def _lock(file: BinaryIO) -> bool:
    """Returns False if another process holds the file. Some network disks have no locks."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as cause:
        return not isinstance(cause, BlockingIOError)
    return True
