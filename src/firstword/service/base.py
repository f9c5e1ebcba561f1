"""What every service has, whether its model generates, embeds or reranks."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypedDict, TypeVar, Unpack

from firstword.arrays import Floats
from firstword.config import EngineOptions
from firstword.errors import RequestError, UnavailableError
from firstword.lanes import Lane
from firstword.service.adapters import AdapterNames
from firstword.service.budget import Account
from firstword.service.ranking import NO_LIMITS, PairLimits
from firstword.service.stats import Stats
from firstword.text.prompts import PromptBuilder
from firstword.worker.building import Setup

# Requests with images, with a grammar and with much data each have a lane, so others pass them.
# Lanes are narrow, since each thread that runs Python makes the engine wait longer for the GIL.
_QUICK_THREADS, _LANE_WIDTH = 16, 4
_MUCH_DATA_BYTES = 1 << 20

T = TypeVar("T")


class EmbedSettings(TypedDict, total=False):
    prompt_name: object
    dimensions: int | None
    truncate: bool
    max_tokens: int | None  # it lowers the model's limit for these texts
    account: Account


class Encoding(NamedTuple):
    """Texts that are being embedded or scored. Cancelling `rows` stops the work."""

    rows: Future[Floats]  # a vector, or one score, for each text
    tokens: int  # in all the texts, as the model sees them

    def result(self) -> Floats:
        try:
            return self.rows.result()
        finally:
            self.rows.cancel()  # Ctrl-C may have ended the wait


class BaseService(ABC):
    """A loaded model. Every method is safe on any thread, and `close` fails all open requests."""

    purpose: str  # it follows the model's name in the message for a request of another kind
    close: Callable[[], object]
    adapters = AdapterNames()

    def __init__(
        self, name: str, options: EngineOptions, prompts: PromptBuilder, setup: Setup
    ) -> None:
        self.name, self.options, self.setup = name, options, setup
        self.prompts, self.tokenizer = prompts, prompts.tokenizer
        self._quick_threads = ThreadPoolExecutor(_QUICK_THREADS, "firstword-prepare")
        self._grammar_lane = Lane(_LANE_WIDTH, "firstword-prepare-grammar")
        self._data_lane = Lane(_LANE_WIDTH, "firstword-prepare-data")
        self._image_lane = Lane(_LANE_WIDTH, "firstword-prepare-images")
        self._executors = self._quick_threads, self._grammar_lane, self._data_lane, self._image_lane
        self._preparing: set[Account] = set()  # these requests count as waiting

    @abstractmethod
    def require_running(self) -> None:
        """Raises if the service has stopped for good."""

    @abstractmethod
    def _require_room(self, max_queue: int | None, preparing: int = 0) -> None: ...

    @abstractmethod
    def stats(self) -> Stats: ...

    def fingerprint(self, adapter: str | None = None) -> str:
        digest = self.adapters.digest(adapter)
        return str(self.setup.fingerprint) + (f"+lora-{digest[:12]}" if digest else "")

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        return {}

    def warm_up_grammars(self) -> None:  # noqa: B027 (an encoder has none)
        """Builds the grammars' tables now, so that the first request does not stall streams."""

    def download_tower(self) -> None:  # noqa: B027 (an encoder has none)
        """Fetches what the first image will need, since no request may start a download."""

    def embed(self, texts: object, **settings: Unpack[EmbedSettings]) -> Encoding:
        """Checks and tokenizes every text, so that a bad one is refused before any is run."""
        raise self.wrong_model("makes no embeddings", "an embedding model")

    def rerank(
        self,
        query: object,
        documents: object,
        *,
        limits: PairLimits = NO_LIMITS,
        account: Account | None = None,
    ) -> Encoding:
        raise self.wrong_model("does not rerank", "a reranker")

    def wrong_model(self, problem: str, needed: str) -> RequestError:
        message = f"{self.name} {self.purpose}. It {problem}: that needs {needed}."
        return RequestError(message, "model")

    async def encode_async(
        self, start: Callable[[], Encoding], account: Account, max_queue: int | None = None
    ) -> tuple[Floats, int]:
        """Runs `embed` or `rerank` on another thread, and waits for the rows and their tokens."""
        hand_in = partial(self._in_lane, start, account)
        encoding = await self._start_async(hand_in, account, max_queue, stop=_cancel_rows)
        return await asyncio.wrap_future(encoding.rows), encoding.tokens

    async def _start_async(
        self,
        hand_in: Callable[[], Future[T]],
        account: Account,
        max_queue: int | None,
        *,
        stop: Callable[[T], object],
    ) -> T:
        """Waits while another thread prepares and starts a request, which counts as waiting.

        If the wait is cancelled and the request starts all the same, it is given to `stop`.
        """
        self._require_room(max_queue, len(self._preparing))
        self._preparing.add(account)
        started = None
        try:
            started = hand_in()
            return await asyncio.wrap_future(started)
        except asyncio.CancelledError:
            account.close()
            if started:
                started.add_done_callback(partial(_stop_abandoned, stop))
            raise
        finally:
            self._preparing.discard(account)
            del started  # its error refers to this frame, and that cycle would keep the request

    async def run_async(
        self, work: Callable[[], T], account: Account, has_images: bool = False
    ) -> T:
        """Does other work for a request, such as tokenizing, on the threads that prepare."""
        return await asyncio.wrap_future(self._in_lane(work, account, has_images=has_images))

    def _in_lane(
        self,
        work: Callable[[], T],
        account: Account,
        *,
        has_grammar: bool = False,
        has_images: bool = False,
    ) -> Future[T]:
        """Starts a request's work on the threads for its kind, where only its like can delay it."""

        def work_if_wanted() -> T:
            account.require_open()
            return work()

        try:
            if has_images:
                return self._image_lane.submit(work_if_wanted)
            if account.held_bytes > _MUCH_DATA_BYTES:
                return self._data_lane.submit(work_if_wanted)
            if has_grammar:
                return self._grammar_lane.submit(work_if_wanted)
            return self._quick_threads.submit(work_if_wanted)
        except RuntimeError:
            raise UnavailableError("The engine has been shut down.") from None


def _cancel_rows(encoding: Encoding) -> None:
    encoding.rows.cancel()


def _stop_abandoned(stop: Callable[[T], object], started: Future[T]) -> None:
    if not started.cancelled() and not started.exception():
        stop(started.result())
