"""Reads a model that is stored in one GGUF file, or split over several."""

from pathlib import Path
from typing import Any

from firstword.checkpoint.adapter import IsAdapterError
from firstword.checkpoint.checkpoint import Vocabulary
from firstword.checkpoint.gguf.adapter import GGUFAdapter
from firstword.checkpoint.gguf.arranging import arrange
from firstword.checkpoint.gguf.choosing import SPLIT, choose_projector
from firstword.checkpoint.gguf.encoders import read_pipeline
from firstword.checkpoint.gguf.factors import join_factors
from firstword.checkpoint.gguf.families import FAMILIES
from firstword.checkpoint.gguf.header import file_type, read_header
from firstword.checkpoint.gguf.projector import GGUFProjector
from firstword.checkpoint.gguf.settings import GGUFContents
from firstword.checkpoint.gguf.tokenizer import read_end_ids, read_vocabulary
from firstword.checkpoint.pipeline import Pipeline
from firstword.checkpoint.source import Source
from firstword.checkpoint.tensors import StoredTensor, by_name
from firstword.errors import ModelError

_EVERY_PART = "Download every part."
_NOT_MODELS = {
    "imatrix": "an importance matrix",
    "mmproj": "a projector for images or audio",
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class GGUFModel:
    """A `Checkpoint` in GGUF. Of a hub model, it downloads only the headers until `tensors`."""

    is_gguf = True

    def __init__(self, name: str, source: Source, filename: str) -> None:
        # Keep the source alive, because it may own the temporary folder that holds the files.
        self.name, self.source = name, source
        parts = [filename]
        if split := SPLIT.search(filename):
            numbers = range(1, max(1, int(split[2])) + 1)
            parts = [SPLIT.sub(f"-{n:05}-of-{split[2]}", filename) for n in numbers]
        self._parts = parts
        self._read_headers([source.get_header(part, _EVERY_PART) for part in parts])
        if self._metadata.get("general.type") == "adapter":
            raise IsAdapterError(GGUFAdapter(name, source, filename))
        if kind := _NOT_MODELS.get(str(self._metadata.get("general.type"))):
            raise ModelError(f"{name} is {kind}, not a model. Give the model's own GGUF file.")
        if self._metadata.get("split.count", 1) not in (0, len(parts)):
            raise ModelError(
                f"{name} is one of several parts. Keep their names as they were, ending in "
                "-00001-of-0000N.gguf."
            )
        self._architecture = str(self._metadata.get("general.architecture"))
        if self._architecture not in FAMILIES:
            raise ModelError(
                f"{name}: the architecture {self._architecture!r} is not supported. "
                f"These are: {', '.join(FAMILIES)}."
            )
        self._family = FAMILIES[self._architecture]
        self._pipeline = read_pipeline(self._contents, self._architecture, name)

    def _read_headers(self, paths: list[Path]) -> None:
        headers = [read_header(path) for path in paths]
        self._paths, self._metadata = paths, headers[0].metadata
        self._stored = by_name(tensor for header in headers for tensor in header.tensors)

    @property
    def stored_as(self) -> str:
        return file_type(self._metadata)

    @property
    def _contents(self) -> GGUFContents:
        prefix = f"{self._architecture}."
        settings = {key.removeprefix(prefix): value for key, value in self._metadata.items()}
        return GGUFContents(settings, self._stored)

    def pipeline(self) -> Pipeline | None:
        return self._pipeline

    def tower(self) -> GGUFProjector | None:
        if not self._family.projectors:
            return None
        filename = choose_projector(self.source, self._parts[0])
        if filename is None:
            return None
        return GGUFProjector(
            self.name, self.source, filename, self._parts[0], self._family.projectors
        )

    def config(self) -> dict[str, Any]:
        if "token_embd.weight" not in self._stored:
            raise ModelError(f"{self.name} lacks the tensor token_embd.weight. Give a whole model.")
        try:
            own = self._family.configure(self._contents)
        except (LookupError, TypeError, ValueError, ArithmeticError) as cause:
            raise ModelError(
                f"{self.name} has a missing or damaged setting ({cause}). Download it again."
            ) from None
        return {
            "model_type": self._family.model_type,
            "vocab_size": self._stored["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in self._stored,
            **own,
        }

    def stored_settings(self) -> dict[str, Any]:
        prefix = f"{self._architecture}."
        return {key: value for key, value in self._metadata.items() if key.startswith(prefix)}

    def generation_config(self) -> dict[str, Any]:
        get = self._metadata.get
        sampling = {ours: get(f"general.sampling.{key}") for key, ours in _SAMPLING.items()}
        return sampling | {
            "eos_token_id": read_end_ids(self._metadata),
            "suppress_tokens": get("tokenizer.ggml.suppress_tokens"),
        }

    def vocabulary(self, encodes: bool = False) -> Vocabulary:
        return read_vocabulary(self._metadata, self.name, encodes=encodes)

    def tensors(self, encodes: bool = False) -> dict[str, StoredTensor]:
        paths = [self.source.get(part, _EVERY_PART) for part in self._parts]
        if paths != self._paths:
            expected = self.config()
            self._read_headers(paths)
            if self.config() != expected:
                raise ModelError(
                    f"{self.name} has other settings than its header showed before the download. "
                    "Start again, and they will be read from the whole file."
                )
        return self.listed_tensors()

    def listed_tensors(self) -> dict[str, StoredTensor]:
        """Returns the tensors under transformers' names. The config must be validated first."""
        stored_layers = self._metadata[f"{self._architecture}.block_count"]
        if "prism.hadamard.version" in self._metadata:
            raise ModelError(
                f"{self.name} has weights that were rotated by a Hadamard transform, which is not "
                "supported. Use another GGUF file of this model."
            )
        stored = join_factors(self._stored, own_names=self._family.names.inner)
        return arrange(stored, self._family, self.config(), stored_layers)
