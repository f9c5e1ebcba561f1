"""Caches packed weights on disk. A stale or damaged entry is simply made again.

An entry is a file with its data, a JSON description, and the description's length in eight bytes.
The data comes first so that it can be mapped in huge pages.
"""

import fcntl
import hashlib
import json
import logging
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from firstword.arrays import Bytes
from firstword.files import replacing
from firstword.hardware import available_bytes, reserve

log = logging.getLogger("firstword")

# Increase this whenever a weight layout, a quantizer or the calibration changes, so that older
# entries are made again.
FORMAT = 2
_SUFFIX = ".packed"


@dataclass(frozen=True)
class Entry:
    path: Path
    model: str
    kind: str
    nbytes: int
    source: Path | None = None  # a file of the weights that it was made from


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def _description(file: BinaryIO) -> dict[str, Any]:
    """Reads the JSON description at the end of an entry. A damaged one reads as empty."""
    with suppress(OSError, ValueError, TypeError):
        end = file.seek(-8, os.SEEK_END)
        length = int.from_bytes(file.read(8), "little")
        if length <= min(end, 1 << 16):
            file.seek(end - length)
            return dict(json.loads(file.read(length)))
    return {}


class Label(NamedTuple):
    """What is recorded with an entry, so that `firstword cache` can list it."""

    model: str
    kind: str
    source: Path


class Store:
    def __init__(self, cache_folder: Path) -> None:
        self.folder = cache_folder / "packed"
        self.all_kept = True  # This turns false once an entry could not be written to disk.

    def fetch(
        self,
        label: Label,
        key: object,
        stamp: object,
        size: int,
        fill: Callable[[Bytes], None],
    ) -> Bytes:
        """Returns the `size` bytes of the entry for `key`, calling `fill` to make them if need be.

        `key` chooses the file. `stamp` covers everything that the data depends on, and an entry
        with another stamp is replaced. If the entry cannot be written, the data is returned in
        private memory.
        """
        path, stamp = self.folder / (_digest(key) + _SUFFIX), _digest((FORMAT, stamp))
        if (data := _mapped(path, stamp, size)) is not None:
            return data
        with _sole_writer(path) as waited:
            if waited and (data := _mapped(path, stamp, size)) is not None:
                return data
            # Weights too large for this host's memory, as when several hosts share a model, are
            # packed straight into their file.
            data = reserve(size) if size < available_bytes() * 0.8 else None
            if data is not None:
                fill(data)
            try:
                with replacing(path) as file:
                    about = {"model": label.model, "kind": label.kind, "stamp": stamp}
                    about["source"] = os.path.abspath(label.source)
                    about["sum"] = _write(file, data, size, fill)
                    length = file.write(json.dumps(about).encode())
                    file.write(length.to_bytes(8, "little"))
            except OSError as cause:
                self.all_kept = False
                log.warning(
                    "Cannot keep packed weights in %s (%s), so every start packs them again. "
                    "--cache-dir chooses another folder.",
                    *(self.folder, cause.strerror),
                )
            # Prefer the file's mapping, which processes share. Verifying it would read it in while
            # the private copy is still resident, and so double the memory in use.
            if (shared := _mapped(path, stamp, size, verify=False)) is not None:
                return shared
        if data is None:
            fill(data := reserve(size))
        return data

    def entries(self) -> list[Entry]:
        found = []
        for path in sorted(self.folder.glob(f"*{_SUFFIX}*")):
            if path.suffix in (_SUFFIX, ".part"):
                with suppress(OSError), path.open("rb") as file:
                    about = _description(file)
                    model, kind = about.get("model", "?"), about.get("kind", "incomplete")
                    source = Path(str(about["source"])) if "source" in about else None
                    found.append(Entry(path, str(model), str(kind), path.stat().st_size, source))
        return sorted(found, key=lambda entry: (entry.model, entry.kind))


def _write(file: BinaryIO, data: Bytes | None, size: int, fill: Callable[[Bytes], None]) -> str:
    """Writes `data`, or lets `fill` write into the file if it is None. Returns the checksum."""
    if data is not None:
        file.write(data.data)
        return _checksum(data)
    # Write real zeros rather than leave a sparse file. On a full disk, writing to a mapped hole
    # would kill the process with SIGBUS.
    file.writelines(bytes(min(1 << 20, size - start)) for start in range(0, size, 1 << 20))
    file.flush()
    fill(data := np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8))
    return _checksum(data)


def _checksum(data: Bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data.data)


def _mapped(path: Path, stamp: str, size: int, verify: bool = True) -> Bytes | None:
    """Maps an entry's data, or returns None if the entry is missing, stale or damaged.

    Verifying the checksum also reads the pages in, which the first step would otherwise wait for.
    """
    try:
        with path.open("rb") as file:
            about = _description(file)
            if about.get("stamp") != stamp:
                return None
            mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        return None
    if sys.platform == "linux":
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(mapping, np.uint8)
    if not verify or _checksum(data) == about.get("sum"):
        return data
    log.warning("%s is damaged, so it is made again.", path)
    return None


@contextmanager
def _sole_writer(path: Path) -> Iterator[bool]:
    """Locks an entry against other processes, and yields whether it had to wait for one.

    A process that waited should look for the entry again before it packs. Where no lock can be
    taken the work goes ahead without one.
    """
    waited = False
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(path.with_suffix(".lock").open("ab"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another process that is packing this model.")
                fcntl.flock(lock, fcntl.LOCK_EX)
                waited = True
            for leftover in path.parent.glob(f"{path.name}.*.part"):
                leftover.unlink()
        yield waited
