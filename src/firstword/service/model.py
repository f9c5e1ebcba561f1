"""Opens a model: its tokenizer, template, defaults and worker."""

import logging
import time
from dataclasses import dataclass

from firstword.checkpoint.locate import locate
from firstword.config import EngineOptions
from firstword.errors import OptionError
from firstword.files import read_text
from firstword.hardware import format_bytes
from firstword.models import build_model, text_settings
from firstword.models.settings import Settings
from firstword.ops.tracer import trace
from firstword.service.defaults import Defaults
from firstword.text.prompts import PromptEncoder
from firstword.text.template import ChatTemplate
from firstword.text.tokenizer import Tokenizer
from firstword.worker.loading import Setup, load_worker
from firstword.worker.worker import Worker

log = logging.getLogger("firstword")


@dataclass(frozen=True)
class OpenModel:
    name: str
    encoder: PromptEncoder
    defaults: Defaults
    worker: Worker
    setup: Setup


def is_recurrent(name: str, options: EngineOptions, refresh: bool) -> bool:
    """From the config alone."""
    config = text_settings(locate(name, options, refresh).config(), name)
    return bool(trace(build_model(config).forward).recurrences)


def open_model(
    name: str, options: EngineOptions, refresh: bool = False, draft: OpenModel | None = None
) -> OpenModel:
    began = time.perf_counter()
    checkpoint = locate(name, options, refresh)

    def origin(filename: str) -> str:
        return name if checkpoint.is_gguf else f"{filename} of {name}"

    config = text_settings(checkpoint.config(), origin("config.json"), options.max_context)
    decoder = build_model(config)
    vocabulary = checkpoint.vocabulary()
    tokenizer = Tokenizer(vocabulary.backend, vocabulary.named)
    if draft and not tokenizer.has_the_tokens_of(draft.encoder.tokenizer):
        raise OptionError(
            f"The draft model {draft.name} has another tokenizer than {name}. "
            "Choose a smaller model of the same family, or --draft lookup."
        )
    template = None
    if path := options.chat_template:
        template = ChatTemplate(read_text(path, OptionError), str(path))
    elif vocabulary.chat_template is not None:
        template = ChatTemplate(vocabulary.chat_template, name)
    generation = Settings(checkpoint.generation_config(), origin("generation_config.json"))
    defaults = Defaults.read(config, generation, tokenizer.id_of("eos_token"), decoder.vocab_size)

    promised = draft.setup.promised_bytes if draft else 0
    worker, setup = load_worker(checkpoint, decoder, options, tokenizer.encode, promised)
    native = f"{setup.threads} threads, {worker.isa.name}"
    log.info(
        "%s: %s weights (%s), %s KV, context %d, %s, ready in %.1f s",
        *(name, setup.weight_format, format_bytes(setup.weight_bytes), options.kv_cache),
        *(setup.max_context, native if options.backend == "native" else "reference backend"),
        time.perf_counter() - began,
    )
    encoder = PromptEncoder(tokenizer, template, decoder.vocab_size, setup.max_context)
    return OpenModel(name, encoder, defaults, worker, setup)
