"""The one way in to a loaded model: prepare requests, submit them, and read statistics."""

import asyncio
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest

from firstword.config import EngineOptions
from firstword.disk_cache.cache import DiskCache
from firstword.disk_cache.store import KVStore
from firstword.engine.engine import Engine
from firstword.engine.job import Job
from firstword.engine.router import Router
from firstword.errors import RequestError
from firstword.scheduling import sequence
from firstword.scheduling.scheduler import DEFAULT_SLOWDOWN, Scheduler
from firstword.service.answer import Answer
from firstword.service.drafting import open_with_drafters
from firstword.service.model import OpenModel, Rewrite
from firstword.service.preparation import Params, Preparer, Request
from firstword.service.stats import Stats
from firstword.service.submission import LoopWaker, Submission

# With replicas for prefill, the others see only the ends of prompts, which need not slow them.
_DECODER_SLOWDOWN = 1.1
# These are enough that quick requests pass those that wait for a grammar or a long text.
_PREPARING_THREADS = 16


class Service:
    """Every method is safe on any thread. `close` fails whatever is still open."""

    def __init__(
        self, model: str, given_options: Mapping[str, object], rewrite: Rewrite | None = None
    ) -> None:
        """`rewrite` changes the model's graph before it is compiled, as `explain` does."""
        self.name, self.options = model, EngineOptions.resolve(given_options)
        opened, drafters = open_with_drafters(model, self.options, rewrite=rewrite)
        self.prompts, self.defaults, self.setup = opened.prompts, opened.defaults, opened.setup
        self.tokenizer, self._cluster = opened.prompts.tokenizer, opened.cluster
        self._preparer = Preparer(self.prompts, self.defaults, self.options, self.setup.max_context)
        self._preparing = ThreadPoolExecutor(_PREPARING_THREADS, "firstword-prepare")
        self._waker = LoopWaker()
        self._disk_cache = _open_disk_cache(opened, self.options)
        engines = [
            Engine(_scheduler(opened, self.options), runner, drafter, self._disk_cache)
            for runner, drafter in zip_longest(opened.runners, drafters)
        ]
        self._router = Router(engines, self.options.prefill_replicas, self._waker.wake)

        # These run in reverse. The cluster must close first, as an engine may be waiting for it.
        closing = ExitStack()
        closing.callback(self._preparing.shutdown, wait=False)
        if self._disk_cache:
            closing.callback(self._disk_cache.close)
        closing.callback(self._router.close)
        if opened.cluster:
            closing.callback(opened.cluster.close)
        # It also runs at exit: the interpreter must not end under a thread that is in native code.
        self.close = weakref.finalize(self, closing.close)

    def warm_up_grammars(self) -> None:
        """Does now what the first request with a grammar would do, while streams waited."""
        if self.defaults.eos_ids:
            self._preparer.guidance()

    def require_running(self) -> None:
        self._router.require_room(max_queue=None)

    def prepare(self, prompts: object, params: Params) -> list[Request]:
        """Checks and tokenizes every prompt, so that a bad one is refused before any is run."""
        return self._preparer.prepare(prompts, params)

    def submit(
        self,
        requests: Sequence[Request],
        *,
        streamed: bool = False,
        with_progress: bool = False,
        max_queue: int | None = None,
        max_weight: float = math.inf,
        on_done: Callable[[], None] | None = None,
    ) -> Submission:
        """Starts the requests' answers, which are numbered through all of them as `choice`.

        Unless `streamed`, an answer comes as one piece. `on_done` is called at least once, on an
        engine's thread, when all the answers have finished or one has failed. `with_progress` adds
        a `PrefillProgress` piece after each step that leaves part of a prompt to do.
        """
        if sum(request.weight for request in requests) > max_weight:
            raise RequestError(
                "These prompts, times n and their log-probabilities, are too large for one "
                "request. Send fewer at a time.",
                "prompt",
            )
        submission = Submission(sum(request.params.n for request in requests), self._waker, on_done)
        jobs: list[Job] = []
        turn = object()  # all these answers together get one request's share of the engine
        for request in requests:
            params, shelf = request.params, None
            for index in range(params.n):
                answer = Answer(
                    request,
                    self.tokenizer,
                    choice=len(jobs),
                    sink=submission.put,
                    streamed=streamed,
                    with_progress=with_progress,
                )
                prompt = sequence.Sequence(
                    list(request.tokens),
                    request.salt,
                    params.prompt_logprobs,
                    priority=params.priority,
                    request=turn,
                )
                if self._disk_cache and shelf is None:
                    shelf = self._disk_cache.look_up(prompt)
                jobs.append(Job(prompt, request.task.for_choice(index), answer, shelf))
        submission.abort = partial(self._router.abort, jobs)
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
        max_queue: int | None = None,
        max_weight: float = math.inf,
    ) -> Submission:
        """Runs `prepare` and `submit` on another thread, since they would stall an event loop."""

        def prepare_and_submit() -> Submission:
            self._router.require_room(max_queue)  # the queue may have filled while this one waited
            requests = self.prepare(prompts, params)
            return self.submit(
                requests,
                streamed=streamed,
                with_progress=with_progress,
                max_queue=max_queue,
                max_weight=max_weight,
            )

        self._router.require_room(max_queue)
        try:
            submitted = self._preparing.submit(prepare_and_submit)
        except RuntimeError:  # it may have just been closed, which stops the engines first
            self.require_running()
            raise
        try:
            return await asyncio.wrap_future(submitted)
        except asyncio.CancelledError:
            submitted.add_done_callback(_close_abandoned)
            raise
        finally:
            del submitted  # its error refers to this frame, and that cycle would keep the prompts

    def stats(self) -> Stats:
        return Stats(self._router, self._cluster, self._disk_cache)


def _close_abandoned(submitted: Future[Submission]) -> None:
    if not submitted.cancelled() and not submitted.exception():
        submitted.result().close()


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
