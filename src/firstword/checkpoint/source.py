"""Where a model's files come from. Each is fetched only when it is asked for."""

import os
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from firstword.errors import ModelError
from firstword.files import read_model_json

# This matches a quantization in the name of a file or folder, such as Q4_K_M, IQ4_XS or BF16.
QUANT = re.compile(
    r"(?<![a-z\d])([IT]?Q\d(_(K|\d|X{0,2}[SML]|NL))*|(MX|NV)FP4(_MOE)?|(BF|FP?)(16|32))(?![a-z\d])",
    re.IGNORECASE,
)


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
            raise self.lacking(f"{self.name} has no {filename}.", remedy)
        return path

    def get_header(self, filename: str, remedy: str = "") -> Path:
        """Returns a GGUF file, or a stand-in that lacks its weights if they need a download."""
        return self.get(filename, remedy)

    def lacking(self, problem: str, remedy: str) -> ModelError:
        """Returns the error for a file that is not among `filenames`."""
        return ModelError(f"{problem} {remedy}".strip())

    def optional_json(self, filename: str) -> dict[str, Any]:
        path = self.find(filename)
        return read_model_json(path) if path else {}


class Folder(Source):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._path = path

    def filenames(self) -> list[str]:
        """Lists the folder, and the GGUF files in subfolders such as Q4_K_M."""
        paths = list(self._path.glob("*"))
        paths += [file for path in paths if QUANT.search(path.name) for file in path.glob("*.gguf")]
        return [path.relative_to(self._path).as_posix() for path in paths]

    def find(self, filename: str) -> Path | None:
        path = self._path / filename
        return path if os.path.isfile(path) else None
