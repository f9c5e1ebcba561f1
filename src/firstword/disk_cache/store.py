"""A folder of checksummed entries, which several processes may use at once.

An entry is a file named after its key, so finding and reading one takes no lock. Writers share an
SQLite index of sizes and ages. They list an entry before they write its file and remove the file
before its row, so a writer that is killed leaves nothing behind that is not counted.
"""

import os
import shutil
import sqlite3
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import xxhash

from firstword.arrays import Bytes

_CHECKSUM_BYTES = 16
_FILE_OVERHEAD_BYTES = 4096  # for the checksum, the rest of the last disk block, and the index
_LOCK_TIMEOUT_S = 5
_USUAL_WINDOW_BYTES = 128 << 10  # Linux's default read-ahead
_SCHEMA = """
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, model TEXT, bytes INTEGER, used REAL);
CREATE INDEX IF NOT EXISTS by_age ON entries (used);
CREATE TABLE IF NOT EXISTS total (one INTEGER PRIMARY KEY, bytes INTEGER);
INSERT OR IGNORE INTO total VALUES (1, 0);
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON entries
    BEGIN UPDATE total SET bytes = bytes + new.bytes; END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON entries
    BEGIN UPDATE total SET bytes = bytes - old.bytes; END;
"""
StoreError = (OSError, sqlite3.Error)


class KVStore:
    """The entries of all models. Any thread may use it, and a change may raise `StoreError`."""

    def __init__(self, cache_folder: Path) -> None:
        self.folder = cache_folder / "kv"

    def has(self, key: str) -> bool:
        return os.path.exists(self._path(key))

    def read_ahead(self, key: str) -> None:
        """Asks Linux to start bringing an entry into memory, and does not wait for it."""
        if sys.platform == "linux":
            with suppress(OSError), open(self._path(key), "rb", buffering=0) as file:
                # One call reads no more than the device's read-ahead window.
                for start in range(0, os.fstat(file.fileno()).st_size, _USUAL_WINDOW_BYTES):
                    os.posix_fadvise(
                        file.fileno(), start, _USUAL_WINDOW_BYTES, os.POSIX_FADV_WILLNEED
                    )

    def read(self, key: str) -> Bytes | None:
        """Gives None if the entry is missing or damaged. A damaged one is removed."""
        try:
            stored = np.fromfile(self._path(key), np.uint8)
        except OSError:
            return None
        data, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
        if checksum.tobytes() == _checksum(key, data):
            return data
        with suppress(OSError):
            os.unlink(self._path(key))
        return None

    def write(self, entries: list[tuple[str, Bytes, float]], model: str, max_bytes: int) -> int:
        """Adds (key, data, time of use) entries, evicting older ones. Returns the bytes written.

        An entry is left out if only newer ones could make room for it.
        """
        written_bytes = 0
        # The lock is held throughout, so that nobody evicts a row whose file is still to come.
        with self._index() as index:
            listed = [e for e in entries if self._list(index, *e, model=model, max_bytes=max_bytes)]
            index.commit()
            index.execute("BEGIN IMMEDIATE")
            for key, data, _ in listed:
                if _is_listed(index, key) and self.read(key) is None:
                    self._write_file(key, data)
                    written_bytes += data.nbytes
        return written_bytes

    def touch(self, uses: Iterable[tuple[str, float]]) -> None:
        """Notes when some entries were last used."""
        with self._index() as index:
            index.executemany("UPDATE entries SET used = max(used, ?2) WHERE key = ?1", uses)

    def bytes_by_model(self) -> dict[str, int]:
        if not self.folder.is_dir():
            return {}
        with self._index() as index:
            return dict(index.execute("SELECT model, sum(bytes) FROM entries GROUP BY model"))

    def clear(self, model: str) -> None:
        with self._index() as index:
            for (key,) in index.execute("SELECT key FROM entries WHERE model = ?", [model]):
                self._remove_file(key)
            index.execute("DELETE FROM entries WHERE model = ?", [model])

    def _path(self, key: str) -> str:
        return f"{self.folder}/{key[:2]}/{key}"

    def _list(
        self,
        index: sqlite3.Connection,
        key: str,
        data: Bytes,
        used: float,
        *,
        model: str,
        max_bytes: int,
    ) -> bool:
        """Gives the entry a row in the index, and returns whether there was room."""
        if index.execute(
            "UPDATE entries SET used = max(used, ?) WHERE key = ?", [used, key]
        ).rowcount:
            return True
        size = data.nbytes + _FILE_OVERHEAD_BYTES
        if size > max_bytes:
            return False
        while index.execute("SELECT bytes FROM total").fetchone()[0] + size > max_bytes:
            oldest = index.execute(
                "SELECT key FROM entries WHERE used < ? ORDER BY used LIMIT 1", [used]
            ).fetchone()
            if oldest is None:
                return False
            self._remove_file(oldest[0])
            index.execute("DELETE FROM entries WHERE key = ?", oldest)
        index.execute("INSERT INTO entries VALUES (?, ?, ?, ?)", [key, model, size, used])
        return True

    def _remove_file(self, key: str) -> None:
        for path in (self._path(key), f"{self._path(key)}.part"):
            with suppress(FileNotFoundError):
                os.unlink(path)

    def _write_file(self, key: str, data: Bytes) -> None:
        """Writes an entry without syncing it: after a power cut, the checksum finds the damage."""
        path = Path(self._path(key))
        draft = path.with_suffix(".part")
        path.parent.mkdir(mode=0o700, exist_ok=True)
        try:
            with open(draft, "wb", opener=_open_privately) as file:
                file.write(data.data)
                file.write(_checksum(key, data))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    @contextmanager
    def _index(self) -> Iterator[sqlite3.Connection]:
        """Opens the index for one change, so that the folder may be removed at any time."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self.folder / "index.sqlite"
        try:
            with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_S)) as index, index:
                index.executescript("PRAGMA synchronous = OFF; BEGIN IMMEDIATE;" + _SCHEMA)
                if index.total_changes:  # the index is new, so it has lost track of any entries
                    for subfolder in self.folder.glob("??"):
                        shutil.rmtree(subfolder)
                yield index
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                shutil.rmtree(self.folder, ignore_errors=True)  # its files can no longer be counted
            raise


def _is_listed(index: sqlite3.Connection, key: str) -> bool:
    return index.execute("SELECT 1 FROM entries WHERE key = ?", [key]).fetchone() is not None


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _checksum(key: str, data: Bytes) -> bytes:
    """Hashes the key with the data, so that a file under another entry's name is refused."""
    checksum = xxhash.xxh3_128(key.encode())
    checksum.update(data.data)
    return checksum.digest()
