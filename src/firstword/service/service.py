"""A loaded model behind a running engine: what `LLM` and `AsyncLLM` share."""

import secrets
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING

from firstword.config import EngineOptions
from firstword.engine.engine import Engine
from firstword.engine.job import Job, Task
from firstword.engine.router import Router
from firstword.engine.tasks import Generate, Score
from firstword.errors import RequestError
from firstword.request import SamplingParams
from firstword.sampling.sampler import Sampler
from firstword.scheduling import sequence
from firstword.scheduling.caches import GroupGrant
from firstword.scheduling.scheduler import DEFAULT_SLOWDOWN, Scheduler
from firstword.service.answer import Answer, Sink
from firstword.service.drafting import open_with_drafters
from firstword.service.model import Rewrite
from firstword.text.parser import AnswerFormat
from firstword.text.prompts import Chat, as_chat, as_list

if TYPE_CHECKING:
    from firstword.parallel.cluster import Cluster
    from firstword.structured.guidance import Guidance

_COMPLETION_TOKENS = 16
# With replicas for prefill, the others see only the ends of prompts, which need not slow them.
_DECODER_SLOWDOWN = 1.1
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class Request:
    """A checked prompt, with every default filled in."""

    tokens: list[int]
    params: SamplingParams
    task: Task
    answer_format: AnswerFormat

    @property
    def weight(self) -> int:
        """What its jobs will hold of the prompt, in units of one token id."""
        top = self.params.prompt_logprobs
        return len(self.tokens) * self.params.n * (1 if top is None else 8 * (1 + top))


def one_chat(messages: object, params: SamplingParams | None) -> Chat:
    if isinstance(params, SamplingParams) and params.n > 1:
        raise RequestError("chat gives one answer. For more, pass the messages to generate.", "n")
    return Chat(messages)


def _close(router: Router, cluster: "Cluster | None") -> None:
    try:
        if cluster:  # first, since an engine may be waiting for it
            cluster.close()
    finally:
        router.close()


class Service:
    def __init__(
        self,
        model: str,
        given_options: Mapping[str, object],
        after_step: Callable[[], None] = lambda: None,
        rewrite: Rewrite | None = None,
    ) -> None:
        self.name, self.options = model, EngineOptions.resolve(given_options)
        opened, drafters = open_with_drafters(model, self.options, rewrite=rewrite)
        self.prompts, self.defaults, self.setup = opened.prompts, opened.defaults, opened.setup
        self.tokenizer = opened.prompts.tokenizer
        self._guidance: Guidance | None = None
        self._making_guidance = threading.Lock()
        self.cluster = cluster = opened.cluster
        engines = [
            Engine(self._scheduler(opened.grant), runner, drafter)
            for runner, drafter in zip_longest(opened.runners, drafters)
        ]
        self.router = Router(engines, self.options.prefill_replicas, after_step)
        # Also at exit: the interpreter must not end under a thread that is in native code.
        self.close = weakref.finalize(self, _close, self.router, cluster)

    def _scheduler(self, grant: GroupGrant | None) -> Scheduler:
        options, target_ms = self.options, self.options.tpot_target
        return Scheduler(
            self.setup.groups,
            step_rows=self.setup.step_rows,
            grant=grant,
            tpot_target_s=target_ms and target_ms / 1000,
            pipeline_stages=options.pipeline_parallel,
            slowdown=_DECODER_SLOWDOWN if options.prefill_replicas else DEFAULT_SLOWDOWN,
        )

    def guidance(self) -> "Guidance":
        """Made at its first use, since it reads the whole vocabulary."""
        from firstword.structured.guidance import Guidance

        with self._making_guidance:
            self._guidance = self._guidance or Guidance(
                self.tokenizer, self.prompts.vocab_size, self.defaults.eos_ids
            )
            return self._guidance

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
        self.prompts.checked_ids(list(params.logit_bias), "logit_bias")
        params = self.defaults.fill(params, self.options.reasoning_effort)
        tokens, answer_format = self.prompts.encode(prompt, params)
        context, wanted, is_chat = self.setup.max_context, params.max_tokens, as_chat(prompt)
        if wanted is None:
            unlimited = is_chat or answer_format.constrained
            wanted = context if unlimited else max(_COMPLETION_TOKENS, params.min_tokens)
        if len(tokens) + min(wanted, 1) > context:
            raise self.prompts.too_long(str(len(tokens)), "messages" if is_chat else "prompt")
        guided = answer_format.constrained or answer_format.tools
        guide = self.guidance().guide(params, answer_format) if guided else None
        task: Task = Score()
        if wanted:
            eos_ids = self._eos_ids(params)
            task = Generate(
                sampler=Sampler(params, tokens, eos_ids, guide),
                max_length=min(len(tokens) + wanted, context),
                eos_ids=eos_ids,
                wants_logprobs=params.logprobs is not None,
            )
        return Request(tokens, params, task, answer_format)

    def _eos_ids(self, params: SamplingParams) -> frozenset[int]:
        return frozenset() if params.ignore_eos else self.defaults.eos_ids

    def make_jobs(self, requests: Sequence[Request], sink: Sink, streamed: bool) -> list[Job]:
        """One for each choice. Choices are numbered through all the requests."""
        jobs: list[Job] = []
        for request in requests:
            params, salt = request.params, self._salt(request.params)
            eos_ids, answer_format = self._eos_ids(params), request.answer_format
            for index in range(params.n):
                job = Job(
                    sequence.Sequence(list(request.tokens), salt, params.prompt_logprobs),
                    request.task.for_choice(index),
                    Answer(
                        len(jobs), params, answer_format, self.tokenizer, eos_ids, sink, streamed
                    ),
                )
                jobs.append(job)
        return jobs

    def _salt(self, params: SamplingParams) -> bytes | None:
        if self.options.prefix_cache:
            return (params.cache_salt or "").encode()
        # A request's choices still share their prompt, under a salt that nobody else has.
        # So do the replica that prefills it and the one that decodes it.
        return secrets.token_bytes(16) if params.n > 1 or self.options.prefill_replicas else None
