"""Checks what a caller asks for, and turns it into tokens and a task."""

import copy
import secrets
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from firstword.config import EngineOptions
from firstword.engine.job import Task
from firstword.engine.tasks import Generate, Score
from firstword.errors import RequestError
from firstword.images.layout import ImageSpan
from firstword.request import SamplingParams
from firstword.sampling.sampler import Sampler
from firstword.service.adapters import AdapterNames
from firstword.service.budget import Account, logprob_bytes
from firstword.service.defaults import Defaults
from firstword.structured.guide import Guide
from firstword.text.infill import with_suffix
from firstword.text.parser import AnswerFormat
from firstword.text.prompts import Chat, PromptBuilder, as_chat, as_list

if TYPE_CHECKING:
    from firstword.structured.guidance import Guidance

_COMPLETION_TOKENS = 16  # the default length of an answer to a plain prompt, as with OpenAI
# These efforts keep room for an answer, by giving reasoning only a share of the tokens.
_REASONING_SHARES = {"low": 0.25, "medium": 0.5}
# These sizes are charged to a request's account.
_ANSWER_BYTES = 4000  # a job with its sampler, parser and result
_PROMPT_TOKEN_BYTES = 56  # the number, and its places in the prompt and in the results
_RUNNING_TOKEN_BYTES = 12  # a running answer's copy of a prompt's token, and its block tables
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True, kw_only=True)
class Request:
    """A checked prompt and its task, with every default filled in."""

    tokens: list[int]
    images: tuple[ImageSpan, ...]
    salt: bytes | None  # only prompts with equal salts share KV; None shares nothing
    adapter: int  # its number in a step
    task: Task  # each of the `n` answers runs a copy
    params: SamplingParams
    answer_format: AnswerFormat
    eos_ids: frozenset[int]
    turn_ends: tuple[str, ...]  # these strings end the answer as EOS does
    running_bytes: int  # what each answer holds only while it runs


@dataclass
class _Shared:
    """What the prompts that have the same SamplingParams hold only once."""

    params: SamplingParams
    has_seed: bool  # without one, each prompt draws its own
    eos_ids: frozenset[int]
    sampler: Sampler
    guide: tuple[AnswerFormat, Guide] | None = None  # the latest, and the format that it is for


def one_chat(messages: object, params: SamplingParams | None) -> Chat:
    if isinstance(params, SamplingParams) and params.n > 1:
        raise RequestError("chat gives one answer. For more, pass the messages to generate.", "n")
    return Chat(messages)


def _reasoning_budget(params: SamplingParams, room: int) -> int | None:
    """Returns how many tokens reasoning may use, of the `room` that the answer has."""
    share = _REASONING_SHARES.get(params.reasoning_effort or "")
    if params.reasoning_budget is None and share:
        return int(share * room)
    return params.reasoning_budget


class Preparer:
    """Turns one model's prompts into requests. It is safe on any thread."""

    def __init__(
        self,
        prompts: PromptBuilder,
        defaults: Defaults,
        options: EngineOptions,
        adapters: AdapterNames,
    ) -> None:
        self._prompts, self._defaults = prompts, defaults
        self._options, self._adapters = options, adapters
        self._guidance: Guidance | None = None
        self._making_guidance = threading.Lock()

    def guidance(self) -> "Guidance":
        """Returns the maker of guides. It is built at first use, as that reads the vocabulary."""
        from firstword.structured.guidance import Guidance

        with self._making_guidance:
            self._guidance = self._guidance or Guidance(
                self._prompts.tokenizer,
                self._prompts.vocab_size,
                self._defaults.eos_ids,
                suppressed_ids=self._defaults.suppressed.always,
            )
            return self._guidance

    def close(self) -> None:
        self._prompts.tokenizer.end_thread()
        if self._guidance:
            self._guidance.compiler.close()

    def prepare(self, prompts: object, params: Params, account: Account) -> list[Request]:
        listed = as_list(prompts)
        each = (
            params if isinstance(params, Sequence) else [params or SamplingParams()] * len(listed)
        )
        if len(each) != len(listed) or not all(isinstance(p, SamplingParams) for p in each):
            raise RequestError("Give one SamplingParams, or one for each prompt.", "params")
        shared: dict[int, _Shared] = {}
        requests = []
        for index, (prompt, given) in enumerate(zip(listed, each, strict=True)):
            try:
                if id(given) not in shared:
                    shared[id(given)] = self._share(given)
                requests.append(self._prepare(prompt, shared[id(given)], account))
            except RequestError as error:
                if len(listed) > 1:
                    error.args = (f"At index {index} of the prompts: {error}",)
                raise
        return requests

    def _share(self, given: SamplingParams) -> _Shared:
        self._prompts.checked_ids(list(given.logit_bias), "logit_bias")
        params = self._defaults.fill(given, self._options.reasoning_effort)
        eos_ids = frozenset() if params.ignore_eos else self._defaults.eos_ids
        if given.suffix is not None and not params.ignore_eos:
            eos_ids |= self._prompts.infiller.end_ids
        eos_ids |= set(self._prompts.checked_ids(given.stop_token_ids, "stop_token_ids"))
        sampler = Sampler(params, (), eos_ids, suppressed=self._defaults.suppressed)
        return _Shared(params, given.seed is not None, eos_ids, sampler)

    def _prepare(self, prompt: object, shared: _Shared, account: Account) -> Request:
        account.require_open()
        params, eos_ids = shared.params, shared.eos_ids
        if not shared.has_seed:
            params = copy.copy(params)  # `replace` would check and copy the biases again
            params._set("seed", secrets.randbits(63))
        # Huge texts are tokenized one at a time, so that memory is checked for but not charged.
        require_room = account.require_passing_room
        prompt = with_suffix(prompt, params.suffix)
        tokens, spans, answer_format = self._prompts.encode_with_images(
            prompt, params, require_room
        )
        context, wanted, is_chat = self._prompts.max_context, params.max_tokens, as_chat(prompt)
        is_free_chat = is_chat and not answer_format.constrained
        turn_ends = self._defaults.chat_stops if is_free_chat and not params.ignore_eos else ()
        if wanted is None:
            unlimited = is_chat or answer_format.constrained
            wanted = context if unlimited else max(_COMPLETION_TOKENS, params.min_tokens)
        if len(tokens) + min(wanted, 1) > context:
            raise self._prompts.too_long(str(len(tokens)), "messages" if is_chat else "prompt")
        answer_bytes = _ANSWER_BYTES + len(tokens) * logprob_bytes(params.prompt_logprobs)
        account.charge(len(tokens) * _PROMPT_TOKEN_BYTES + params.n * answer_bytes)
        account.charge(sum(picture.file.nbytes for picture in {span.picture for span in spans}))
        budget = _reasoning_budget(params, room=min(wanted, context - len(tokens)))
        guide = self._guide(shared, answer_format, budget, account)
        task: Task = Score()
        if wanted:
            task = Generate(
                sampler=shared.sampler.for_prompt(params, tokens, guide),
                max_length=min(len(tokens) + wanted, context),
                eos_ids=eos_ids,
                wants_logprobs=params.logprobs is not None,
            )
        return Request(
            tokens=tokens,
            images=tuple(spans),
            salt=self._salt(params),
            adapter=self._adapters.number(params.adapter),
            task=task,
            params=params,
            answer_format=answer_format,
            eos_ids=eos_ids,
            turn_ends=turn_ends,
            running_bytes=len(tokens) * _RUNNING_TOKEN_BYTES + (guide.nbytes if guide else 0),
        )

    def _guide(
        self, shared: _Shared, answer_format: AnswerFormat, budget: int | None, account: Account
    ) -> Guide | None:
        has_budget = budget is not None and answer_format.thinking
        if not (answer_format.constrained or answer_format.tools or has_budget):
            return None
        if not shared.guide or shared.guide[0] != answer_format:
            guide = self.guidance().guide(shared.params, answer_format, account.require_open)
            must_call = answer_format.tools and answer_format.tools.required
            is_bound_text = answer_format.constrained and not (answer_format.thinking or must_call)
            if answer_format.prefill and is_bound_text:
                guide = guide.after_text(answer_format.prefill)
            shared.guide = answer_format, guide
        return shared.guide[1] if budget is None else shared.guide[1].with_budget(budget)

    def _salt(self, params: SamplingParams) -> bytes | None:
        if self._options.prefix_cache:
            # UTF-8 has no byte 0xFF, so no client's salt can equal that of an adapter.
            digest = self._adapters.digest(params.adapter).encode()
            return (b"\xff" + digest if digest else b"") + (params.cache_salt or "").encode()
        # A request's choices still share their prompt, under a salt that nobody else has.
        # So do the replica that prefills it and the one that decodes it.
        return secrets.token_bytes(16) if params.n > 1 or self._options.prefill_replicas else None
