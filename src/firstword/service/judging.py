"""Reranks with a whole language model, which is asked whether each document fits the query."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from firstword.arrays import Floats
from firstword.checkpoint.pipeline import Pipeline
from firstword.engine.tasks import Compare
from firstword.errors import RequestError
from firstword.request import Result, SamplingParams
from firstword.service.base import Encoding
from firstword.service.budget import Account
from firstword.service.preparation import Preparer, Request
from firstword.service.ranking import PairLimits, build_pairs, sigmoid
from firstword.text.passages import PassageBuilder
from firstword.text.prompts import PromptBuilder

if TYPE_CHECKING:
    from firstword.service.submission import Submission

# The two choices share their prompt, and one reports "yes" and the other "no".
_PARAMS = SamplingParams(n=2, max_tokens=1, logprobs=0, seed=0, ignore_eos=True)


class Judge:
    """Scores documents with a language model. They share their query's KV by the prefix cache."""

    def __init__(self, pipeline: Pipeline, prompts: PromptBuilder, preparer: Preparer) -> None:
        limit = min(pipeline.max_tokens or prompts.max_context, prompts.max_context - 1)
        self._builder = PassageBuilder(replace(prompts, max_context=limit), pipeline)
        self._preparer, self._has_sigmoid = preparer, pipeline.sigmoid
        usual_ids = map(prompts.tokenizer.id_of_text, ("yes", "no"))
        ids = usual_ids if pipeline.answer_ids is None else pipeline.answer_ids
        self._answers = tuple(i for i in ids if i is not None and i < prompts.vocab_size)

    def prepare(
        self, query: object, documents: object, limits: PairLimits, account: Account
    ) -> list[Request]:
        if len(self._answers) != 2:
            raise RequestError('The model must name a token for "yes" and one for "no".', "model")
        pairs = build_pairs(self._builder, query, documents, limits, account)
        requests = self._preparer.prepare([list(pair.tokens) for pair in pairs], _PARAMS, account)
        return [replace(request, task=Compare(self._answers)) for request in requests]

    def start(self, requests: list[Request], submit: Callable[..., "Submission"]) -> Encoding:
        scores: Future[Floats] = Future()
        submitted: Future[Submission] = Future()  # the answers may finish before `submit` returns
        first_call = threading.Lock()  # each replica's engine may report that all is done

        def settle(_: object) -> None:
            if not first_call.acquire(blocking=False):
                return
            with suppress(InvalidStateError):
                try:
                    scores.set_result(self._scores(submitted.result().results()))
                except Exception as error:
                    scores.set_exception(error)

        if not requests:
            scores.set_result(self._scores([]))
            return Encoding(scores, tokens=0)
        submission = submit(requests, on_done=lambda: submitted.add_done_callback(settle))
        submitted.set_result(submission)
        scores.add_done_callback(lambda _: submission.close())
        return Encoding(scores, sum(len(request.tokens) for request in requests))

    def _scores(self, results: list[Result]) -> Floats:
        logprobs = [entry.logprob for result in results for entry in result.logprobs or ()]
        logits = [yes - no for yes, no in zip(logprobs[::2], logprobs[1::2], strict=True)]
        scores = list(map(sigmoid, logits)) if self._has_sigmoid else logits
        return np.array(scores, np.float32).reshape(-1, 1)
