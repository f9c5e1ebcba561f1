"""Shapes the replies of /infill, and ends them at llama.cpp's limits of indentation and time."""

import re
import time
from dataclasses import replace

from firstword.request import Piece
from firstword.server.apis.llama_cpp.bodies import InfillBody
from firstword.server.json_text import Json
from firstword.server.reply import Reply, TokenCounts
from firstword.server.sse import DATA_EVENTS


class InfillReply(Reply):
    framing = replace(DATA_EVENTS, end="")
    may_end_early = True

    def __init__(self, model: str, body: InfillBody, truncated: bool) -> None:
        """`truncated` says that some of the request's context was left out of the prompt."""
        super().__init__(choices_per_prompt=1)
        self._model, self._body, self._truncated = model, body, truncated
        self._text, self._sent_chars = "", 0
        self._prompt_tokens = self._generated_tokens = 0
        self._began_at = 0.0  # when the first token came
        self._is_cut = False
        # This matches the start of a line that is indented less than the editor asks for.
        indent = body.n_indent or 0
        self._outdent = re.compile(rf"\n[ \t]{{0,{indent - 1}}}(?=[^ \t])") if indent > 0 else None

    def ends_with(self, piece: Piece) -> bool:
        if piece.prompt_token_ids:
            self._prompt_tokens, self._began_at = len(piece.prompt_token_ids), time.monotonic()
        if piece.result:
            self.results.append(piece.result)
        self._generated_tokens += len(piece.token_ids)
        last_line_at = max(0, self._text.rfind("\n"))
        self._text += piece.text
        limit_ms = self._body.t_max_predict_ms or 0
        if self._outdent and (found := self._outdent.search(self._text, last_line_at)):
            self._text, self._is_cut = self._text[: found.end()], True
        elif "\n" in piece.text and not piece.result and 0 < limit_ms < self._elapsed_ms():
            self._text, self._is_cut = self._text[: self._text.rindex("\n") + 1], True
        return self._is_cut

    def whole(self, pieces: list[Piece]) -> Json:
        return self._last(self._text)

    def chunks(self, piece: Piece) -> list[Json]:
        text, self._sent_chars = self._text[self._sent_chars :], len(self._text)
        return [self._chunk(text, stop=False)] if text else []

    def last_chunks(self) -> list[Json]:
        return [self._last("")]

    def token_counts(self) -> TokenCounts:
        """An answer that was cut has no result, so its tokens are counted as they come."""
        counts = super().token_counts()
        return replace(counts, prompt=self._prompt_tokens, generated=self._generated_tokens)

    def _chunk(self, text: str, stop: bool) -> Json:
        counts = {
            "tokens_evaluated": self._prompt_tokens,
            "tokens_predicted": self._generated_tokens,
        }
        return {"index": 0, "content": text, "stop": stop, **counts}

    def _last(self, text: str) -> Json:
        stop_type, word = "limit", None
        if not self._is_cut and self.results[0].finish_reason != "length":
            word = self.results[0].stop_string
            stop_type = "word" if word else "eos"
        reply = self._chunk(text, stop=True) | {
            "model": self._model,
            "stop_type": stop_type,
            "stopping_word": word or "",
            "has_new_line": "\n" in self._text,
            "truncated": self._truncated,
            "tokens_cached": self._prompt_tokens + self._generated_tokens,
            "timings": self._timings(),
        }
        return _selected(reply, self._body.response_fields) if self._body.response_fields else reply

    def _timings(self) -> Json:
        timings = _speed("predicted", self._generated_tokens, self._elapsed_ms())
        for result in self.results:
            computed = self._prompt_tokens - result.cached_tokens
            timings |= _speed("prompt", computed, 1000 * result.timings.prefill_s)
            timings["cache_n"] = result.cached_tokens
        return timings

    def _elapsed_ms(self) -> float:
        return 1000 * (time.monotonic() - self._began_at)


def _speed(name: str, tokens: int, elapsed_ms: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": elapsed_ms,
        f"{name}_per_token_ms": elapsed_ms / tokens if tokens else 0.0,
        f"{name}_per_second": 1000 * tokens / elapsed_ms if elapsed_ms else 0.0,
    }


def _selected(reply: Json, paths: list[str]) -> Json:
    """Returns the fields at these paths, such as timings/prompt_n, with the paths as keys."""
    by_path = reply | {f"timings/{key}": value for key, value in reply["timings"].items()}
    return {path: by_path[path] for path in paths if path in by_path}
