"""What the engine needs from a model's files, whichever format they are in."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import tokenizers

from firstword.checkpoint.pipeline import Pipeline
from firstword.checkpoint.source import Source
from firstword.checkpoint.tensors import StoredTensor


@dataclass(frozen=True)
class Vocabulary:
    backend: tokenizers.Tokenizer
    named: dict[str, str]  # such as bos_token, as chat templates expect them
    chat_template: str | None


class WeightFiles(Protocol):
    """Files with weights. In every format, settings and tensors have transformers' names."""

    name: str
    is_gguf: bool

    @property
    def stored_as(self) -> str:
        """The name of the format that the weights are stored in, such as Q4_K_M."""

    def config(self) -> dict[str, Any]: ...

    def stored_settings(self) -> dict[str, Any]:
        """The model's settings in the files' own words, which no release of ours can change."""

    def listed_tensors(self) -> dict[str, StoredTensor] | None:
        """Gives the tensors' types and shapes, if they are known without downloading the weights.

        These tensors must not be read.
        """

    def tensors(self, encodes: bool = False) -> dict[str, StoredTensor]:
        """Returns where each tensor is stored. For a hub model, this may download the weights.

        `encodes` asks for those of the pipeline's dense layers too.
        """


class TowerFiles(WeightFiles, Protocol):
    """The files of a vision tower. Nothing is downloaded or read until a method is called."""

    def image_processor(self) -> dict[str, Any]: ...

    def model_file(self) -> Path | None:
        """Gives the text model's file, if the tower is stored apart from it."""


class Checkpoint(WeightFiles, Protocol):
    """All the files of a model."""

    source: Source

    def generation_config(self) -> dict[str, Any]: ...

    def pipeline(self) -> Pipeline | None:
        """Says how the model embeds or reranks. It is None if the model only generates text."""

    def vocabulary(self, encodes: bool = False) -> Vocabulary:
        """Gives the tokenizer. With `encodes`, it adds an embedder's or reranker's separators."""

    def tower(self) -> TowerFiles | None:
        """Gives the vision tower's files, or None if the model reads no images."""
