"""What this machine stores for a model: its files from the hub, and its packed weights."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from firstword.checkpoint.gguf.choosing import SPLIT, ggufs_called, is_projector, name_ggufs
from firstword.checkpoint.hub import downloads_folder, repo_folder
from firstword.checkpoint.locate import is_hub_id, is_local, split_quant
from firstword.checkpoint.store import Entry

_PREFIX = "models--"


def _snapshot_files(repo: str) -> dict[Path, str]:
    """Gives the downloaded files of every commit, each with its name in the repository."""
    snapshots = (repo_folder(repo) / "snapshots").glob("*")
    return {
        path: path.relative_to(snapshot).as_posix()
        for snapshot in snapshots
        for path in snapshot.rglob("*")
        if not path.is_dir()
    }


def stored_names(packed: list[Entry]) -> list[str]:
    """Lists MODEL arguments for the downloads, and for the user's own files that were packed."""
    names = set()
    for folder in downloads_folder().glob(f"{_PREFIX}*"):
        repo = folder.name.removeprefix(_PREFIX).replace("--", "/", 1)
        files = set(_snapshot_files(repo).values())
        if any(name.endswith(".safetensors") for name in files):
            names.add(repo)
        names |= {f"{repo}:{quant}" for quant in name_ggufs(files)}
    for entry in packed:
        source = entry.source
        if source and not source.is_relative_to(os.path.abspath(downloads_folder())):
            names.add(str(source if source.suffix == ".gguf" else source.parent))
    return sorted(names, key=str.casefold)


@dataclass(frozen=True)
class Stored:
    model: str  # a MODEL argument

    @cached_property
    def is_download(self) -> bool:
        """Whether the name is a hub id. As when a model is opened, an existing path wins."""
        return not is_local(self.model) and is_hub_id(split_quant(self.model)[0])

    @cached_property
    def downloads(self) -> list[Path]:
        """The downloaded files: all of a repository's, or for REPO:QUANT only that model's."""
        if not self.is_download:
            return []
        repo, quant = split_quant(self.model)
        files = _snapshot_files(repo)
        own = _of_quant(files, quant) if quant else list(files)
        if quant and own and len(name_ggufs(files.values())) == 1:  # no other model needs these
            own += [path for path, name in files.items() if is_projector(name)]
        return own

    @property
    def download_bytes(self) -> int:
        blobs = {path.resolve() for path in self.downloads}
        return sum(blob.stat().st_size for blob in blobs if blob.exists())

    def packed(self, entries: list[Entry]) -> list[Entry]:
        """Finds entries by their files, since a path can be spelled in many ways."""
        return [entry for entry in entries if self._owns(entry)]

    def _owns(self, entry: Entry) -> bool:
        place, quant = split_quant(self.model)
        if entry.source is None:  # earlier releases recorded only the name
            return entry.model in (self.model, str(Path(self.model).expanduser()))
        if self.is_download:
            in_repo = entry.source.is_relative_to(os.path.abspath(repo_folder(place)))
            is_chosen = not quant or entry.source in map(_absolute, self.downloads)
            # The user's own folder may have been removed, and then its name looks like a hub id.
            return (in_repo and is_chosen) or _absolute(place) == entry.source.parent
        own, source = _in_real_folder(_absolute(place)), _in_real_folder(entry.source)
        if quant:
            files = {path: path.name for path in own.glob("*.gguf")}
            return source in _of_quant(files, quant)
        return source == own or source.parent == own.resolve()

    def remove_downloads(self) -> None:
        """Removes nothing outside the hub's cache, even if a link in it leads elsewhere."""
        if not self.is_download:
            return
        repo, quant = split_quant(self.model)
        folder = repo_folder(repo)
        if folder.is_symlink() and not quant:
            return folder.unlink()
        blobs = {path.resolve() for path in self.downloads}
        if quant:
            for path in self.downloads:
                path.unlink()
        elif folder.exists():
            shutil.rmtree(folder)
        # Other commits, and in newer caches other repositories, may share a file's contents.
        cache = downloads_folder().resolve()
        blobs -= {path.resolve() for path in cache.glob("*--*/snapshots/**/*")}
        for blob in (blob for blob in blobs if blob.is_relative_to(cache)):
            with suppress(FileNotFoundError):
                blob.unlink()


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _in_real_folder(path: Path) -> Path:
    return path.parent.resolve() / path.name


def _of_quant(files: dict[Path, str], quant: str) -> list[Path]:
    """Finds one model's files, by the name that lists it or by any :QUANT that fits it alone."""
    by_quant = {key.casefold(): name for key, name in name_ggufs(files.values()).items()}
    wanted = by_quant.get(quant.casefold().removesuffix(".gguf"))
    if not wanted and len(fitting := ggufs_called(quant, files.values())) == 1:
        [wanted] = fitting
    return [path for path, name in files.items() if SPLIT.sub("", name) == wanted]
