"""Reads everything of a model but its weights."""

from dataclasses import dataclass

from firstword.checkpoint.checkpoint import Checkpoint
from firstword.checkpoint.locate import locate
from firstword.checkpoint.quantized import require_readable
from firstword.config import EngineOptions
from firstword.graph.tracer import trace
from firstword.models import build_model, text_settings
from firstword.models.decoder import Decoder
from firstword.models.settings import Settings
from firstword.text.tokenizer import Tokenizer
from firstword.worker.weights import WeightLoader


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    checkpoint: Checkpoint
    config: Settings
    generation_config: Settings
    decoder: Decoder
    tokenizer: Tokenizer
    chat_template: str | None

    def weights(self, options: EngineOptions) -> WeightLoader:
        return WeightLoader(self.checkpoint, self.decoder, options, self.tokenizer.encode)


def read_model(name: str, options: EngineOptions, refresh: bool = False) -> ModelFiles:
    """With `refresh`, it asks the hub for the newest version even if an older one is here."""
    checkpoint = locate(name, options, refresh)

    def origin(filename: str) -> str:
        return name if checkpoint.is_gguf else f"{filename} of {name}"

    config = text_settings(checkpoint.config(), origin("config.json"), options.max_context)
    decoder = build_model(config)
    require_readable(checkpoint.config(), origin("config.json"))
    vocabulary = checkpoint.vocabulary()
    return ModelFiles(
        checkpoint=checkpoint,
        config=config,
        generation_config=Settings(
            checkpoint.generation_config(), origin("generation_config.json")
        ),
        decoder=decoder,
        tokenizer=Tokenizer(vocabulary.backend, vocabulary.named),
        chat_template=vocabulary.chat_template,
    )


def is_recurrent(name: str, options: EngineOptions, refresh: bool) -> bool:
    """Whether the model has recurrent layers. Only its config is read."""
    config = text_settings(locate(name, options, refresh).config(), name)
    return any(cache.kind == "state" for cache in trace(build_model(config).forward).caches)
