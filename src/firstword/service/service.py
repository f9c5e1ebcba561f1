"""A loaded model behind a running engine: what `LLM` and `AsyncLLM` share."""

import logging
import secrets
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from firstword.checkpoint.locate import locate
from firstword.config import EngineOptions
from firstword.engine.engine import Engine
from firstword.engine.job import Job
from firstword.engine.loop import EngineLoop
from firstword.errors import RequestError
from firstword.files import read_model_json
from firstword.hardware import format_bytes
from firstword.models import build_model
from firstword.models.settings import Settings
from firstword.request import SamplingParams
from firstword.sampling.sampler import Sampler
from firstword.scheduling import sequence
from firstword.scheduling.scheduler import Scheduler
from firstword.service.answer import Answer, Sink
from firstword.service.defaults import Defaults
from firstword.text.prompts import Chat, PromptEncoder, as_chat, as_list
from firstword.text.template import load_template
from firstword.text.tokenizer import load_tokenizer
from firstword.worker.loading import load_worker

log = logging.getLogger("firstword")

_COMPLETION_TOKENS = 16
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class Request:
    """A checked prompt, with every default filled in."""

    tokens: list[int]
    params: SamplingParams
    max_length: int


def one_chat(messages: object, params: SamplingParams | None) -> Chat:
    if isinstance(params, SamplingParams) and params.n > 1:
        raise RequestError("chat gives one answer. For more, pass the messages to generate.", "n")
    return Chat(messages)


class Service:
    def __init__(
        self,
        model: str,
        given_options: Mapping[str, object],
        after_step: Callable[[], None] = lambda: None,
    ) -> None:
        began = time.perf_counter()
        self.name = model
        self.options = options = EngineOptions.resolve(given_options)
        source = locate(model, options)
        config_path = source.get("config.json", "Give a model in the transformers format.")
        config = Settings(read_model_json(config_path), f"config.json of {model}")
        decoder = build_model(config)

        tokenizer_config = source.optional_json("tokenizer_config.json")
        self.tokenizer = load_tokenizer(source, tokenizer_config)
        template = load_template(source, tokenizer_config, options.chat_template)
        generation = Settings(
            source.optional_json("generation_config.json"), f"generation_config.json of {model}"
        )
        eos = self.tokenizer.id_of("eos_token")
        self.defaults = Defaults.read(config, generation, eos, decoder.vocab_size)

        worker, self.setup = load_worker(source, decoder, options)
        self.encoder = PromptEncoder(
            self.tokenizer, template, decoder.vocab_size, self.setup.max_context
        )
        self._isa = worker.isa
        target_s = options.tpot_target and options.tpot_target / 1000
        self.loop = EngineLoop(Engine(Scheduler(self.setup.blocks, target_s), worker), after_step)
        # Also at exit: the interpreter must not end under a thread that is in native code.
        self.close = weakref.finalize(self, self.loop.close)
        log.info(
            "%s: %s weights (%s), context %d, %s, ready in %.1f s",
            model,
            self.setup.weight_format,
            format_bytes(self.setup.weight_bytes),
            self.setup.max_context,
            f"{self.setup.threads} threads, {self._isa.name}"
            if options.backend == "native"
            else "reference backend",
            time.perf_counter() - began,
        )

    def prepare(self, prompts: object, params: Params) -> list[Request]:
        """Checks every prompt before any is run. Safe on any thread."""
        listed = as_list(prompts)
        each = (
            params if isinstance(params, Sequence) else [params or SamplingParams()] * len(listed)
        )
        if len(each) != len(listed) or not all(isinstance(p, SamplingParams) for p in each):
            raise RequestError("Give one SamplingParams, or one for each prompt.", "params")
        return [self._prepare(*pair) for pair in zip(listed, each, strict=True)]

    def _prepare(self, prompt: object, params: SamplingParams) -> Request:
        self.encoder.checked_ids(list(params.logit_bias), "logit_bias")
        tokens, is_chat = self.encoder.encode(prompt), as_chat(prompt) is not None
        context, wanted = self.setup.max_context, params.max_tokens
        if wanted is None:
            wanted = context if is_chat else max(_COMPLETION_TOKENS, params.min_tokens)
        if len(tokens) + min(wanted, 1) > context:
            raise self.encoder.too_long(str(len(tokens)), "messages" if is_chat else "prompt")
        return Request(tokens, self.defaults.fill(params), min(len(tokens) + wanted, context))

    def make_jobs(self, requests: Sequence[Request], sink: Sink, streamed: bool) -> list[Job]:
        """One for each choice. Choices are numbered through all the requests."""
        jobs: list[Job] = []
        for request in requests:
            params, salt = request.params, self._salt(request.params)
            eos_ids = frozenset() if params.ignore_eos else self.defaults.eos_ids
            for index in range(params.n):
                job = Job(
                    sequence.Sequence(list(request.tokens), salt, params.prompt_logprobs),
                    Sampler(self._isa, params, request.tokens, index, eos_ids),
                    request.max_length,
                    eos_ids,
                    Answer(len(jobs), params, self.tokenizer, eos_ids, sink, streamed),
                )
                jobs.append(job)
        return jobs

    def _salt(self, params: SamplingParams) -> bytes | None:
        if self.options.prefix_cache:
            return (params.cache_salt or "").encode()
        # A request's choices still share their prompt, under a salt that nobody else has.
        return secrets.token_bytes(16) if params.n > 1 else None
