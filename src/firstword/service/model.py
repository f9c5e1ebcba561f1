"""Opens a model: its tokenizer, template, defaults and workers."""

import logging
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from firstword.checkpoint.checkpoint import Checkpoint
from firstword.checkpoint.locate import locate
from firstword.config import EngineOptions
from firstword.errors import OptionError
from firstword.files import read_text
from firstword.hardware import format_bytes
from firstword.models import build_model, text_settings
from firstword.models.decoder import Decoder
from firstword.models.settings import Settings
from firstword.ops.tracer import trace
from firstword.service.defaults import Defaults
from firstword.text.prompts import PromptBuilder
from firstword.text.template import ChatTemplate, warm_up
from firstword.text.tokenizer import Tokenizer
from firstword.worker.loading import Setup, load_worker
from firstword.worker.worker import Worker

if TYPE_CHECKING:
    from firstword.parallel.cluster import Cluster

log = logging.getLogger("firstword")


@dataclass(frozen=True)
class ModelFiles:
    """Everything but the weights."""

    checkpoint: Checkpoint
    decoder: Decoder
    tokenizer: Tokenizer
    chat_template: str | None
    defaults: Defaults


@dataclass(frozen=True)
class OpenModel:
    name: str
    encoder: PromptBuilder
    defaults: Defaults
    workers: list[Worker]  # one for each replica
    setup: Setup
    cluster: "Cluster | None"

    @property
    def worker(self) -> Worker:
        return self.workers[0]


def is_recurrent(name: str, options: EngineOptions, refresh: bool) -> bool:
    """From the config alone."""
    config = text_settings(locate(name, options, refresh).config(), name)
    return bool(trace(build_model(config).forward).recurrences)


def read_model(name: str, options: EngineOptions, refresh: bool = False) -> ModelFiles:
    checkpoint = locate(name, options, refresh)

    def origin(filename: str) -> str:
        return name if checkpoint.is_gguf else f"{filename} of {name}"

    config = text_settings(checkpoint.config(), origin("config.json"), options.max_context)
    decoder = build_model(config)
    vocabulary = checkpoint.vocabulary()
    tokenizer = Tokenizer(vocabulary.backend, vocabulary.named)
    generation = Settings(checkpoint.generation_config(), origin("generation_config.json"))
    defaults = Defaults.read(config, generation, tokenizer.id_of("eos_token"), decoder.vocab_size)
    return ModelFiles(checkpoint, decoder, tokenizer, vocabulary.chat_template, defaults)


def open_model(
    name: str, options: EngineOptions, refresh: bool = False, draft: OpenModel | None = None
) -> OpenModel:
    warm_up()
    began, files = time.perf_counter(), read_model(name, options, refresh)
    tokenizer, decoder = files.tokenizer, files.decoder
    if draft and not tokenizer.has_the_tokens_of(draft.encoder.tokenizer):
        raise OptionError(
            f"The draft model {draft.name} has another tokenizer than {name}. "
            "Choose a smaller model of the same family, or --draft lookup."
        )
    template = None
    if path := options.chat_template:
        template = ChatTemplate(read_text(path, OptionError), str(path))
    elif files.chat_template is not None:
        template = ChatTemplate(files.chat_template, name)

    if options.is_parallel:
        cluster, workers = _start_ranks(name, decoder, options, refresh)
        setup, where = cluster.setup, f"{cluster.layout.size} ranks of "
    else:
        promised = draft.setup.promised_bytes if draft else 0
        worker, setup = load_worker(files.checkpoint, decoder, options, tokenizer.encode, promised)
        cluster, workers, where = None, [worker], ""
    where += f"{setup.threads} thread{'s' * (setup.threads > 1)}, {workers[0].isa.name}"
    log.info(
        "%s: %s weights (%s), %s KV, context %d, %s, ready in %.1f s",
        *(name, setup.weight_format, format_bytes(setup.weight_bytes), options.kv_cache),
        *(setup.max_context, where if options.backend == "native" else "reference backend"),
        time.perf_counter() - began,
    )
    encoder = PromptBuilder(tokenizer, template, decoder.vocab_size, setup.max_context)
    return OpenModel(name, encoder, files.defaults, workers, setup, cluster)


def _start_ranks(
    name: str, decoder: Decoder, options: EngineOptions, refresh: bool
) -> tuple["Cluster", list[Worker]]:
    from firstword.parallel.cluster import Cluster, remote_workers
    from firstword.parallel.layout import Layout
    from firstword.parallel.share import check_layout

    check_layout(decoder, Layout.of(options))
    cluster = Cluster(name, options, refresh)
    return cluster, remote_workers(cluster)
