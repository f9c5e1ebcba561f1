"""Downloads models from the Hugging Face hub into the hub client's own cache."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from firstword.checkpoint.gguf.remote import fetch_header
from firstword.checkpoint.hub_errors import explain
from firstword.checkpoint.source import Source
from firstword.errors import ModelError
from firstword.files import replacing

_may_download = ContextVar("may_download", default=True)


def downloads_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def repo_folder(repo: str) -> Path:
    return downloads_folder() / f"models--{repo.replace('/', '--')}"


@contextmanager
def without_downloads() -> Iterator[None]:
    """Within it, this thread never asks the hub, and uses only what has been downloaded."""
    token = _may_download.set(False)
    try:
        yield
    finally:
        _may_download.reset(token)


class HubRepo(Source):
    """A repository on the hub, whose files are downloaded when they are first asked for.

    The commit and its list of files are fetched once and saved under `cache_dir`. A later start
    then needs no network, not even to learn that an optional file is absent.
    """

    def __init__(self, repo: str, revision: str, cache_dir: Path, refresh: bool) -> None:
        super().__init__(repo)
        # If the hub could not list the files, this is why, and only earlier downloads are known.
        self._listing_error: ModelError | None = None
        self._root, self._revision = repo_folder(repo), revision
        self._listing_path = cache_dir / "hub" / f"{quote(f'{repo}@{revision}', safe='')}.json"
        saved = None if refresh else self._saved_listing()
        self._commit, self._files = saved or self._fetch_listing(must_be_fresh=refresh)

    def filenames(self) -> list[str]:
        return list(self._files)

    def find(self, filename: str) -> Path | None:
        if filename not in self._files:
            return None
        if (path := self._path_of(filename)).exists():
            return path
        self._require_downloads(filename)
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.name, filename, revision=self._commit))
        except Exception as cause:  # the HTTP client's errors have no common base
            raise explain(cause, self.name, self._revision, filename) from cause

    def get_header(self, filename: str, remedy: str = "") -> Path:
        if filename not in self._files or self._path_of(filename).exists():
            return self.get(filename, remedy)
        self._require_downloads(filename)
        from huggingface_hub import hf_hub_url

        path = Path(self._headers.name, Path(filename).name)
        try:
            return fetch_header(hf_hub_url(self.name, filename, revision=self._commit), path)
        except ModelError as cause:
            raise ModelError(str(cause).replace(str(path), f"{filename} of {self.name}")) from None
        except Exception as cause:
            raise explain(cause, self.name, self._revision, filename) from cause

    def lacking(self, problem: str, remedy: str) -> ModelError:
        if self._listing_error:
            return ModelError(f"Among earlier downloads, {problem} {self._listing_error}")
        return super().lacking(problem, remedy)

    def _require_downloads(self, what: str) -> None:
        if not _may_download.get():
            raise self._not_here(what)

    def _not_here(self, what: str) -> ModelError:
        return ModelError(
            f"{self.name}: {what} has not been downloaded. Run `firstword pull {self.name}`."
        )

    @cached_property
    def _headers(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="firstword-headers-")

    def _path_of(self, filename: str) -> Path:
        return self._root / "snapshots" / self._commit / filename

    def _saved_listing(self) -> tuple[str, list[str]] | None:
        with suppress(OSError, ValueError, TypeError):
            commit, files = json.loads(self._listing_path.read_bytes())
            if (self._root / "snapshots" / commit).is_dir():
                return commit, [str(name) for name in files]
        return None

    def _fetch_listing(self, must_be_fresh: bool) -> tuple[str, list[str]]:
        """Asks the hub for the commit and its files. If that fails, earlier downloads may do."""
        if not _may_download.get():
            if not (found := self._listing_of_downloads()):
                raise self._not_here("it")
            return found
        from huggingface_hub import HfApi

        try:
            info = HfApi().model_info(self.name, revision=self._revision, timeout=10)
        except Exception as cause:
            self._listing_error = explain(cause, self.name, self._revision)
            found = None if must_be_fresh else self._listing_of_downloads()
            if found is None:
                raise self._listing_error from cause
            return found
        listing = str(info.sha), [sibling.rfilename for sibling in info.siblings or ()]
        with suppress(OSError), replacing(self._listing_path) as file:
            file.write(json.dumps(listing).encode())
        return listing

    def _listing_of_downloads(self) -> tuple[str, list[str]] | None:
        """Lists the files that any program has downloaded for this revision.

        If the cache does not record which commit `main` is, the newest snapshot stands for it.
        """
        snapshots = self._root / "snapshots"
        with suppress(OSError, ValueError):
            ref = self._root / "refs" / self._revision
            folder = snapshots / (ref.read_text().strip() if ref.exists() else self._revision)
            if self._revision == "main" and not ref.exists():
                folder = max(snapshots.iterdir(), key=lambda path: path.stat().st_mtime)
            files = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
            if files:
                return folder.name, files
        return None
