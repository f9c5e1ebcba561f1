"""The one way in to a language model: prepare requests, submit them, and read statistics."""

import heapq
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from typing import Any, Unpack

from firstword.checkpoint.checkpoint import Checkpoint
from firstword.config import EngineOptions
from firstword.disk_cache.cache import DiskCache
from firstword.disk_cache.store import KVStore
from firstword.engine.engine import Engine
from firstword.engine.images import RecentVectors, TowerTurns
from firstword.engine.job import Job
from firstword.engine.router import Router
from firstword.request import SamplingParams
from firstword.scheduling import sequence
from firstword.scheduling.scheduler import DEFAULT_SLOWDOWN, Scheduler
from firstword.service.adapters import AdapterNames
from firstword.service.answer import Answer
from firstword.service.base import BaseService, EmbedSettings, Encoding
from firstword.service.budget import Account
from firstword.service.drafting import open_with_drafters
from firstword.service.encoder import LazyEmbedder
from firstword.service.judging import Judge
from firstword.service.model import OpenModel, Rewrite
from firstword.service.preparation import Params, Preparer, Request
from firstword.service.ranking import NO_LIMITS, PairLimits
from firstword.service.stats import Stats
from firstword.service.submission import LoopWaker, Submission
from firstword.text.prompts import as_list, has_images

# With replicas for prefill, the others see only the ends of prompts, which need not slow them.
_DECODER_SLOWDOWN = 1.1


class Service(BaseService):
    purpose = "is a language model"

    def __init__(
        self,
        model: str,
        given_options: Mapping[str, object],
        rewrite: Rewrite | None = None,
        checkpoint: Checkpoint | None = None,
        default_adapter: str | None = None,
    ) -> None:
        """`rewrite` changes the model's graph before it is compiled, as `explain` does.

        `default_adapter` is the one of the option `lora` for requests that name none.
        """
        options = EngineOptions.resolve(given_options)
        opened, drafters = open_with_drafters(
            model, options, rewrite=rewrite, checkpoint=checkpoint, default_adapter=default_adapter
        )
        super().__init__(default_adapter or model, options, opened.prompts, opened.setup)
        self.adapters = AdapterNames(opened.adapters, default_adapter)
        self.defaults, self._cluster = opened.defaults, opened.cluster
        self._preparer = Preparer(self.prompts, self.defaults, self.options, self.adapters)
        self._judge: Judge | None = None
        self._embedder: LazyEmbedder | None = None
        if pipeline := opened.checkpoint.pipeline():
            if pipeline.task == "rerank":
                self._judge = Judge(pipeline, self.prompts, self._preparer)
            elif not default_adapter:
                self._embedder = LazyEmbedder(model, options, opened.checkpoint)
        self._waker = LoopWaker()
        self._disk_cache = _open_disk_cache(opened, self.options)
        vision, recent = opened.vision, RecentVectors()
        self._vision = vision
        engines = [
            Engine(
                _scheduler(opened, self.options),
                runner,
                drafter,
                self._disk_cache,
                tower=TowerTurns(vision.encode, recent) if vision else None,
            )
            for runner, drafter in zip_longest(opened.runners, drafters)
        ]
        self._router = Router(engines, self.options.prefill_replicas, self._waker.wake)

        # These run in reverse. The cluster must close first, as an engine may be waiting for it.
        closing = ExitStack()
        closing.callback(self._preparer.close)
        for executor in self._executors:
            closing.callback(executor.shutdown, wait=False)
        if vision:
            closing.callback(vision.close)
        if self._embedder:
            closing.callback(self._embedder.close)
        if self._disk_cache:
            closing.callback(self._disk_cache.close)
        closing.callback(self._router.close)
        if opened.cluster:
            closing.callback(opened.cluster.close)
        # It also runs at exit: the interpreter must not end under a thread that is in native code.
        self.close = weakref.finalize(self, closing.close)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        return self.defaults.sampling

    def trust_callers(self) -> None:
        """Lets images be named by their paths, and the first of them download the tower."""
        if self._vision:
            self._vision.trusts_callers = True

    def download_tower(self) -> None:
        if self._vision:
            self._vision.download()

    def warm_up_grammars(self) -> None:
        if self.defaults.eos_ids:
            self._preparer.guidance()

    def require_running(self) -> None:
        if self._cluster:
            self._cluster.require_open()
        self._router.require_room(max_queue=None)

    def _require_room(self, max_queue: int | None, preparing: int = 0) -> None:
        self._router.require_room(max_queue, preparing)

    def embed(self, texts: object, **settings: Unpack[EmbedSettings]) -> Encoding:
        if not self._embedder:
            return super().embed(texts)
        self.require_running()
        return self._embedder.service().embed(texts, **settings)

    def rerank(
        self,
        query: object,
        documents: object,
        *,
        limits: PairLimits = NO_LIMITS,
        account: Account | None = None,
    ) -> Encoding:
        if not self._judge:
            return super().rerank(query, documents)
        self.require_running()
        requests = self._judge.prepare(query, documents, limits, account or Account())
        return self._judge.start(requests, partial(self.submit, read_only=True, account=account))

    def prepare(
        self, prompts: object, params: Params, account: Account | None = None
    ) -> list[Request]:
        """Checks and tokenizes every prompt, so that a bad one is refused before any is run."""
        self.require_running()
        return self._preparer.prepare(prompts, params, account or Account())

    def submit(
        self,
        requests: Sequence[Request],
        *,
        streamed: bool = False,
        with_progress: bool = False,
        read_only: bool = False,
        max_queue: int | None = None,
        account: Account | None = None,
        arrived_at: float | None = None,
        on_done: Callable[[], None] | None = None,
    ) -> Submission:
        """Starts the requests' answers, which are numbered through all of them as `choice`.

        Unless `streamed`, an answer comes as one piece. `on_done` is called at least once, on any
        thread, when all the answers have finished or one has failed. `with_progress` adds a
        `PrefillProgress` piece after each step that leaves part of a prompt to do. `read_only`
        promises that the reader changes no piece, so a prompt's choices share one list of its ids.
        """
        account, arrived_at = account or Account(), arrived_at or time.perf_counter()
        each = [request.running_bytes for request in requests for _ in range(request.params.n)]
        account.charge(sum(heapq.nlargest(self.setup.step_rows, each)))  # no more run at a time
        submission = Submission(len(each), self._waker, account, on_done)
        jobs: list[Job] = []
        turn = object()  # all these answers together get one request's share of the engine
        for request in requests:
            params = request.params
            prompt = sequence.Sequence(
                request.tokens,
                request.salt,
                params.prompt_logprobs,
                priority=params.priority,
                request=turn,
                adapter=request.adapter,
                images=request.images,
            )
            shelf = self._disk_cache.look_up(prompt) if self._disk_cache else None
            for index in range(params.n):
                answer = Answer(
                    request,
                    self.tokenizer,
                    choice=len(jobs),
                    submission=submission,
                    streamed=streamed,
                    with_progress=with_progress,
                    read_only=read_only,
                )
                task = request.task.for_choice(index)
                jobs.append(Job(prompt.fork(), task, answer, shelf, arrived_at))
        submission.jobs, submission.arrived_at = list(map(weakref.ref, jobs)), arrived_at
        submission.abort = partial(_abort, self._router, submission.jobs)
        self._preparing.discard(account)  # the router counts it from here on
        try:
            self._router.submit(jobs, max_queue)
        except BaseException:  # with several replicas, some of the jobs may have been taken
            submission.close()
            raise
        return submission

    async def submit_async(
        self,
        prompts: object,
        params: Params,
        *,
        streamed: bool = False,
        with_progress: bool = False,
        read_only: bool = False,
        max_queue: int | None = None,
        account: Account | None = None,
    ) -> Submission:
        """Runs `prepare` and `submit` on another thread, since they would stall an event loop.

        Cancelling it closes the account, which ends the preparation at its next part.
        """
        account, arrived_at = account or Account(), time.perf_counter()

        def prepare_and_submit() -> Submission:
            self._router.require_room(max_queue)  # the queue may have filled while this one waited
            return self.submit(
                self.prepare(prompts, params, account),
                streamed=streamed,
                with_progress=with_progress,
                read_only=read_only,
                max_queue=max_queue,
                account=account,
                arrived_at=arrived_at,
            )

        def hand_in() -> Future[Submission]:
            is_visual = self._vision is not None and any(map(has_images, as_list(prompts)))
            return self._in_lane(
                prepare_and_submit, account, has_grammar=_has_grammar(params), has_images=is_visual
            )

        return await self._start_async(hand_in, account, max_queue, stop=Submission.close)

    def stats(self) -> Stats:
        return Stats(self._router, self._cluster, self._disk_cache, len(self._preparing))


def _has_grammar(params: Params) -> bool:
    each = params if isinstance(params, Sequence) else [params]
    return any(isinstance(p, SamplingParams) and (p._constraint or p.tools) for p in each)


def _abort(router: Router, jobs: list[weakref.ref[Job]]) -> None:
    """Aborts the jobs that still exist. Weak references let finished ones free their memory."""
    router.abort([job for reference in jobs if (job := reference())])


def _open_disk_cache(model: OpenModel, options: EngineOptions) -> DiskCache | None:
    if not options.disk_cache:
        return None
    # The reference's blocks, and those of each layout of ranks, have bytes of their own.
    layout = options.backend, options.tensor_parallel, options.pipeline_parallel
    return DiskCache(
        KVStore(options.cache_folder),
        model.setup.groups,
        model=model.name,
        identity=(str(model.setup.fingerprint), layout),
        max_bytes=options.disk_cache,
    )


def _scheduler(model: OpenModel, options: EngineOptions) -> Scheduler:
    return Scheduler(
        model.setup.groups,
        step_rows=model.setup.step_rows,
        tpot_target_s=options.tpot_target and options.tpot_target / 1000,
        pipeline_stages=options.pipeline_parallel,
        slowdown=_DECODER_SLOWDOWN if options.prefill_replicas else DEFAULT_SLOWDOWN,
        grant=model.grant,
    )
