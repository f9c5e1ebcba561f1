"""The service of a model that embeds or reranks texts, and generates none."""

import logging
import math
import threading
import time
import weakref
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Unpack

import numpy as np

from firstword.arrays import Floats
from firstword.checkpoint.adapter import MERGE
from firstword.checkpoint.checkpoint import Checkpoint
from firstword.config import EngineOptions
from firstword.engine.encoder import EncoderEngine
from firstword.errors import OptionError, RequestError
from firstword.hardware import format_bytes
from firstword.request import check_number
from firstword.service import ranking
from firstword.service.base import BaseService, EmbedSettings, Encoding
from firstword.service.budget import Account
from firstword.service.ranking import NO_LIMITS, PairLimits
from firstword.service.stats import EncoderStats, Stats
from firstword.step import Passage
from firstword.text.passages import PassageBuilder, as_texts
from firstword.text.prompts import PromptBuilder
from firstword.text.template import ChatTemplate
from firstword.worker.adapters import warn_of_unused_adapters
from firstword.worker.encoding import build_encoder_runners
from firstword.worker.model_files import read_encoder

log = logging.getLogger("firstword")


class EncoderService(BaseService):
    def __init__(self, name: str, options: EngineOptions, checkpoint: Checkpoint) -> None:
        """The options for KV and for drafts have nothing to act on, and are ignored."""
        if options.is_parallel:
            raise OptionError(
                f"{name} embeds or reranks, which runs in one process. Leave out the options for "
                "ranks, replicas and hosts."
            )
        if options.lora:
            raise OptionError(f"{name} embeds or reranks, and takes no adapter. {MERGE}")
        began, options = time.perf_counter(), replace(options, kv_cache="f16")
        files = read_encoder(checkpoint, options)
        warn_of_unused_adapters(checkpoint)
        encoder, self._pipeline, template = files.encoder, files.pipeline, None
        if files.pipeline.chat_format and files.chat_template is not None:
            template = ChatTemplate(files.chat_template, name)
        weights, self._engine = files.weights(options), EncoderEngine()
        built = build_encoder_runners(
            weights,
            options,
            usual_limit=files.pipeline.max_tokens,
            meanwhile=self._engine.run_short_step,
        )
        setup, self.kept_on_disk = built.setup, weights.store.all_kept
        prompts = PromptBuilder(files.tokenizer, template, encoder.vocab_size, setup.max_context)
        super().__init__(name, options, prompts, setup)
        self._builder = PassageBuilder(
            prompts, files.pipeline, encoder.token_types, encoder.pooling == "lasttoken"
        )
        assert weights.graph.output
        width = weights.graph.output.width
        self.dimensions = min(width, files.pipeline.dimensions or width)
        self.purpose = (
            "is an embedding model" if files.pipeline.task == "embed" else "is a reranker"
        )
        self._engine.start(built.runner, built.long_runner, setup.step_rows)

        closing = ExitStack()
        closing.callback(self.tokenizer.end_thread)
        for executor in self._executors:
            closing.callback(executor.shutdown, wait=False)
        closing.callback(self._engine.close)
        # It also runs at exit: the interpreter must not end under a thread that is in native code.
        self.close = weakref.finalize(self, closing.close)
        what = f"{self.dimensions} dimensions" if files.pipeline.task == "embed" else "reranker"
        log.info(
            "%s: %s weights (%s), %s, texts of up to %d tokens, %s, ready in %.1f s",
            *(name, setup.weight_format, format_bytes(setup.weight_bytes), what),
            *(setup.max_context, setup.device, time.perf_counter() - began),
        )

    def require_running(self) -> None:
        self._engine.require_room(max_queue=None)

    def _require_room(self, max_queue: int | None, preparing: int = 0) -> None:
        self._engine.require_room(max_queue, preparing)

    def stats(self) -> Stats:
        return EncoderStats(self._engine, len(self._preparing))

    def passages(self, texts: object, **settings: Unpack[EmbedSettings]) -> list[Passage]:
        """Checks and tokenizes texts as `embed` does, and runs nothing."""
        if self._pipeline.task != "embed":
            super().embed(texts)
        if not isinstance(truncate := settings.get("truncate", False), bool):
            raise RequestError("truncate must be true or false.", "truncate")
        account, passages = settings.get("account") or Account(), []
        build = partial(
            self._builder.text,
            prompt=self._builder.prompt_named(settings.get("prompt_name")),
            limit=ranking.token_limit(self._builder, settings.get("max_tokens")),
            truncate=truncate,
            require_room=partial(account.require_room, running=True),
        )
        for index, text in enumerate(as_texts(texts)):
            account.require_open()
            passages.append(build(text, index=index))
            held = ranking.TOKEN_BYTES * len(passages[-1].tokens) + 4 * self.dimensions
            account.charge(ranking.PASSAGE_BYTES + held)
        return passages

    def embed(self, texts: object, **settings: Unpack[EmbedSettings]) -> Encoding:
        self.require_running()
        passages, dimensions = self.passages(texts, **settings), settings.get("dimensions")
        if dimensions is not None:
            check_number(dimensions, "dimensions", whole=True, least=1, most=self.dimensions)
        width = int(dimensions or self.dimensions)
        finish = partial(_finish_vector, width=width, normalize=self._pipeline.normalize)
        return Encoding(self._engine.submit(passages, finish, width), _count(passages))

    def rerank(
        self,
        query: object,
        documents: object,
        *,
        limits: PairLimits = NO_LIMITS,
        account: Account | None = None,
    ) -> Encoding:
        self.require_running()
        if self._pipeline.task != "rerank":
            return super().rerank(query, documents)
        pairs = ranking.build_pairs(self._builder, query, documents, limits, account or Account())
        finish = partial(_finish_score, has_sigmoid=self._pipeline.sigmoid)
        return Encoding(self._engine.submit(pairs, finish, width=1), _count(pairs))


class LazyEmbedder:
    """Lets a language model embed too. That needs other weights, which load when first wanted."""

    def __init__(self, name: str, options: EngineOptions, checkpoint: Checkpoint) -> None:
        own = replace(options.in_one_process(), lora=None)
        self._open = partial(EncoderService, name, own, checkpoint)
        self._service: EncoderService | None = None
        self._opening = threading.Lock()

    def service(self) -> EncoderService:
        with self._opening:
            self._service = self._service or self._open()
            return self._service

    def close(self) -> None:
        with self._opening:
            if self._service:
                self._service.close()


def _count(passages: list[Passage]) -> int:
    return sum(len(passage.tokens) for passage in passages)


def _finish_vector(output: Floats, width: int, normalize: bool) -> Floats:
    """Cuts and normalizes a vector. The sum of squares is exact, so every machine agrees."""
    if not normalize:
        return output[:width]
    wide = output[:width].astype(np.float64)
    length = math.sqrt(math.fsum(np.square(wide).tolist()))
    return (wide / max(length, 1e-12)).astype(np.float32)


def _finish_score(output: Floats, has_sigmoid: bool) -> Floats:
    """Turns the model's output into a score. Two outputs are the logits of "yes" and of "no"."""
    logit = float(output[0]) - float(output[1]) if len(output) == 2 else float(output[0])
    return np.array([ranking.sigmoid(logit) if has_sigmoid else logit], np.float32)
