"""What the plumbing needs from the object that shapes one request's reply."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from firstword.request import Piece, Result
from firstword.server.json_text import Json


@dataclass(frozen=True)
class Framing:
    """How the chunks of a streamed reply are written to the connection."""

    media_type: str
    frame: Callable[[Json], str]
    keep_alive: str = ""  # sent while there is no chunk; empty if the format has no such filler
    end: str = ""  # sent after the last chunk


@dataclass(frozen=True)
class TokenCounts:
    """The tokens of one request. A prompt counts once, however many choices it has."""

    prompt: int
    cached: int  # the part of `prompt` that the prefix cache had
    generated: int
    reasoning: int  # the part of `generated` that was reasoning


class Reply(ABC):
    """Turns the pieces of one request's answers into an API's JSON, whole or as a stream.

    A subclass must add each finished answer to `results`, which the metrics and the log line read.
    """

    framing: ClassVar[Framing]
    wants_progress = False  # `chunks` is then also given `PrefillProgress` pieces
    may_end_early = False  # an answer then comes in several pieces even if it is not streamed

    def __init__(self, choices_per_prompt: int) -> None:
        self.results: list[Result] = []
        self._choices_per_prompt = choices_per_prompt

    def ends_with(self, piece: Piece) -> bool:
        """Sees each piece first, and returns whether to stop generating after it."""
        return False

    @abstractmethod
    def whole(self, pieces: list[Piece]) -> Json:
        """Returns the body of a reply that is not streamed.

        Each piece is one whole answer, unless the reply `may_end_early`.
        """

    def first_chunks(self) -> list[Json]:
        """Returns the chunks that open a stream, before any token is generated."""
        return []

    @abstractmethod
    def chunks(self, piece: Piece) -> list[Json]:
        """Returns the chunks that stream one piece. There may be none."""

    def last_chunks(self) -> list[Json]:
        """Returns the chunks that close a stream whose answers have all finished."""
        return []

    def failure_chunks(self, error: Json) -> list[Json]:
        """Returns the chunks that close a stream which failed, given the API's error body."""
        return [error]

    def token_counts(self) -> TokenCounts:
        """Counts the tokens of the answers that have finished."""
        firsts = [r for r in self.results if r.choice % self._choices_per_prompt == 0]
        return TokenCounts(
            prompt=sum(len(result.prompt_token_ids) for result in firsts),
            cached=sum(result.cached_tokens for result in firsts),
            generated=sum(len(result.token_ids) for result in self.results),
            reasoning=sum(result.reasoning_tokens for result in self.results),
        )
