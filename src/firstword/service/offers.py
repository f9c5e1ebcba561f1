"""A model that a server offers, and what its files say about it before it is loaded."""

import hashlib
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from firstword.checkpoint.checkpoint import Checkpoint
from firstword.checkpoint.hub import without_downloads
from firstword.checkpoint.tensors import in_files
from firstword.config import EngineOptions
from firstword.errors import FirstwordError, ModelError, RequestError
from firstword.graph.tracer import trace
from firstword.models import build_encoder, build_model, text_settings
from firstword.models.vision import TOWERS
from firstword.service.opening import locate_with_base
from firstword.service.vision import download_tower
from firstword.text.infill import Infiller
from firstword.text.tokenizer import Tokenizer
from firstword.worker.adapters import Adapters
from firstword.worker.model_files import ModelFiles, is_encoder, read_encoder, read_model

Task = Literal["generate", "embed", "rerank"]


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    tasks: tuple[Task, ...]  # the first is what it was made for
    is_adapter: bool
    reads_images: bool
    family: str
    is_gguf: bool
    stored_as: str
    parameters: int
    width: int
    layers: int
    max_context: int  # a small KV pool may lower it when the model loads
    files: tuple[Path, ...]  # those that hold the weights
    nbytes: int
    modified_at: float

    def digest(self, name: str) -> str:
        """Hashes the paths and the latest modification time, but not the files' contents."""
        return hashlib.sha256(ascii((name, self.files, self.modified_at)).encode()).hexdigest()


@dataclass(frozen=True)
class Offer:
    name: str  # what requests call it
    model: str  # a MODEL argument
    options: Mapping[str, object] = field(default_factory=dict)
    shares_context: bool = False  # max_context is meant for several models, so it may be too long

    @property
    def adapters(self) -> list[str]:
        return list(EngineOptions.resolve(self.options).lora or ())

    def weight_format(self, facts: ModelFacts) -> str:
        asked = EngineOptions.resolve(self.options).weights
        usual = facts.stored_as if facts.is_gguf else "q8"
        return usual if asked == "auto" else asked

    def with_adapter(self, name: str, place: str) -> "Offer":
        own = EngineOptions.resolve(self.options).lora or {}
        return replace(self, options={**self.options, "lora": {**own, name: place}})

    def without_adapters(self, names: Collection[str]) -> "Offer":
        own = EngineOptions.resolve(self.options).lora or {}
        kept = {name: place for name, place in own.items() if name not in names}
        return replace(self, options={**self.options, "lora": kept})

    def options_to_load(self) -> Mapping[str, object]:
        if self.shares_context and EngineOptions.resolve(self.options).max_context:
            return {**self.options, "max_context": self.read_facts().max_context}
        return self.options

    def download(self) -> dict[str, FirstwordError]:
        """Fetches every file that loading will read, so that no request has to.

        It returns the error of each adapter that cannot be applied.
        """
        options = EngineOptions.resolve(self.options)
        files, errors = _download(self.model, replace(options, lora=None)), {}
        for name, place in (options.lora or {}).items():
            try:
                if not files:
                    raise ModelError(f"{self.name} embeds or reranks, and takes no adapter.")
                adapters = Adapters(files, replace(options, lora={name: place}))
                adapters.chat_templates()
                adapters.added_to(trace(files.decoder.forward))
            except FirstwordError as error:
                errors[name] = error
        return errors

    def read_facts(self) -> ModelFacts:
        """Describes the model, or raises if it is unsupported or not wholly on this machine."""
        with without_downloads():
            model, checkpoint, options, adapter = locate_with_base(
                self.model, EngineOptions.resolve(self.options)
            )
            config, pipeline = text_settings(checkpoint.config(), model), checkpoint.pipeline()
            encodes = pipeline is not None and not pipeline.generates
            built = build_encoder(config, pipeline) if pipeline and encodes else build_model(config)
            files = sorted({x.path for x in in_files(checkpoint.tensors(encodes).values())})
            reads_images = _reads_images(checkpoint)
        graph, statuses = trace(built.forward), list(map(os.stat, files))
        tasks: tuple[Task, ...] = (pipeline.task,) if pipeline else ()
        usual_limit = pipeline.max_tokens if pipeline and encodes else None
        own_limit = min(built.max_context, usual_limit or 1 << 30)
        asked = options.max_context or own_limit
        return ModelFacts(
            tasks=tasks if encodes else (*tasks, "generate"),
            is_adapter=adapter is not None,
            reads_images=reads_images,
            family=str(config.get("model_type")).removesuffix("_text"),
            is_gguf=checkpoint.is_gguf,
            stored_as=checkpoint.stored_as,
            parameters=graph.parameters,
            width=graph.output.width if encodes and graph.output else graph.matrices[0].columns,
            layers=graph.num_layers,
            max_context=min(asked, own_limit) if self.shares_context else asked,
            files=tuple(files),
            nbytes=sum(status.st_size for status in statuses),
            modified_at=max(status.st_mtime for status in statuses),
        )

    def read_prompting(self) -> tuple[str | None, bool]:
        """Gives the model's own chat template, and whether it can fill in the middle of a text."""
        with without_downloads():
            located = locate_with_base(self.model, EngineOptions.resolve(self.options))
            vocabulary = located.checkpoint.vocabulary()
        try:
            Infiller(Tokenizer(vocabulary.backend, vocabulary.named))
        except RequestError:
            return vocabulary.chat_template, False
        return vocabulary.chat_template, True


def _reads_images(checkpoint: Checkpoint) -> bool:
    with suppress(ModelError):  # its mmproj file may be another model's, or not be here
        tower = checkpoint.tower()
        return tower is not None and str(tower.config().get("model_type")) in TOWERS
    return False


def _download(model: str, options: EngineOptions) -> ModelFiles | None:
    """Returns the files of a language model, and None for an encoder."""
    model, checkpoint, options, _ = locate_with_base(model, options)
    files = None
    if is_encoder(checkpoint):
        read_encoder(checkpoint, options)
    else:
        files = read_model(model, options, checkpoint=checkpoint)
        Adapters(files, options).chat_templates()
        if files.tower:
            download_tower(files.tower)
        if options.draft not in ("off", "lookup"):
            _download(options.draft, replace(options, draft="off", lora=None, revision="main"))
    checkpoint.tensors(encodes=checkpoint.pipeline() is not None)
    return files
