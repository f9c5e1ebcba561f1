"""Reads everything of a model but its weights."""

from dataclasses import dataclass

from firstword.checkpoint.checkpoint import Checkpoint, TowerFiles
from firstword.checkpoint.locate import locate
from firstword.checkpoint.pipeline import Pipeline
from firstword.checkpoint.quantized import require_readable
from firstword.checkpoint.settings import Settings
from firstword.config import EngineOptions
from firstword.errors import ModelError
from firstword.models import build_encoder, build_model, text_settings
from firstword.models.decoder import Decoder
from firstword.models.encoder import Encoder
from firstword.models.vision import with_image_inputs
from firstword.text.tokenizer import Tokenizer
from firstword.worker.weights import WeightLoader


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    checkpoint: Checkpoint
    config: Settings
    generation_config: Settings
    decoder: Decoder
    tower: TowerFiles | None
    tokenizer: Tokenizer
    chat_template: str | None

    def weights(self, options: EngineOptions) -> WeightLoader:
        return WeightLoader(self.checkpoint, self.decoder, options, self.tokenizer.encode)


@dataclass(frozen=True, kw_only=True)
class EncoderFiles:
    checkpoint: Checkpoint
    pipeline: Pipeline
    encoder: Encoder
    tokenizer: Tokenizer
    chat_template: str | None

    def weights(self, options: EngineOptions) -> WeightLoader:
        encode, pipeline = self.tokenizer.encode, self.pipeline.for_fingerprint()
        return WeightLoader(self.checkpoint, self.encoder, options, encode, pipeline=pipeline)


def is_encoder(checkpoint: Checkpoint) -> bool:
    """Whether the model embeds or reranks, and cannot generate."""
    pipeline = checkpoint.pipeline()
    return pipeline is not None and not pipeline.generates


def require_generator(checkpoint: Checkpoint) -> None:
    if is_encoder(checkpoint):
        raise ModelError(
            f"{checkpoint.name} embeds or reranks texts, and generates none. Use it with "
            "`firstword embed`, `firstword serve` or the library, or give a language model."
        )


def _origin(checkpoint: Checkpoint, filename: str) -> str:
    return checkpoint.name if checkpoint.is_gguf else f"{filename} of {checkpoint.name}"


def read_model(
    name: str, options: EngineOptions, refresh: bool = False, checkpoint: Checkpoint | None = None
) -> ModelFiles:
    """Reads a language model's config and tokenizer, locating it unless `checkpoint` is given.

    With `refresh`, it asks the hub for the newest version even if an older one is here.
    """
    checkpoint = checkpoint or locate(name, options, refresh)
    require_generator(checkpoint)
    origin = _origin(checkpoint, "config.json")
    config = text_settings(checkpoint.config(), origin, options.max_context)
    if tower := checkpoint.tower():
        config = with_image_inputs(
            config, Settings(checkpoint.config(), origin), options.image_tokens
        )
    decoder = build_model(config)
    require_readable(checkpoint.config(), origin)
    vocabulary = checkpoint.vocabulary()
    tokenizer = Tokenizer(vocabulary.backend, vocabulary.named)
    tokenizer.require_token_bytes(_origin(checkpoint, "tokenizer.json"))
    return ModelFiles(
        checkpoint=checkpoint,
        config=config,
        generation_config=Settings(
            checkpoint.generation_config(), _origin(checkpoint, "generation_config.json")
        ),
        decoder=decoder,
        tower=tower,
        tokenizer=tokenizer,
        chat_template=vocabulary.chat_template,
    )


def read_encoder(checkpoint: Checkpoint, options: EngineOptions) -> EncoderFiles:
    pipeline, origin = checkpoint.pipeline(), _origin(checkpoint, "config.json")
    assert pipeline
    config = text_settings(checkpoint.config(), origin, options.max_context)
    encoder = build_encoder(config, pipeline)
    require_readable(checkpoint.config(), origin)
    vocabulary = checkpoint.vocabulary(encodes=True)
    return EncoderFiles(
        checkpoint=checkpoint,
        pipeline=pipeline,
        encoder=encoder,
        tokenizer=Tokenizer(vocabulary.backend, vocabulary.named, lowercase=pipeline.lowercase),
        chat_template=vocabulary.chat_template,
    )
