"""Where a model's files come from. Each is fetched only when it is asked for."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from firstword.errors import ModelError
from firstword.files import read_model_json


class Source(ABC):
    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def filenames(self) -> list[str]: ...

    @abstractmethod
    def find(self, filename: str) -> Path | None:
        """Returns a file's local path, fetching it if need be, or None if the model lacks it."""

    def get(self, filename: str, remedy: str = "") -> Path:
        path = self.find(filename)
        if path is None:
            raise ModelError(f"{self.name} has no {filename}. {remedy}".strip())
        return path

    def optional_json(self, filename: str) -> dict[str, Any]:
        path = self.find(filename)
        return read_model_json(path) if path else {}


class Folder(Source):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._path = path

    def filenames(self) -> list[str]:
        return [path.name for path in self._path.glob("*")]

    def find(self, filename: str) -> Path | None:
        path = self._path / filename
        return path if os.path.isfile(path) else None
