"""Streams the answers of `firstword run` to the terminal."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from firstword.cli.prefill_bar import showing_prefill
from firstword.cli.terminal import notice, write_reasoning, write_text
from firstword.errors import RequestError
from firstword.images.sources import GivenImage
from firstword.request import Result, SamplingParams, result_fields

if TYPE_CHECKING:
    from firstword.llm import LLM


@dataclass
class Conversation:
    """Answers one message at a time, and keeps the messages so far for the next turn."""

    llm: "LLM"
    params: SamplingParams
    raw: bool
    as_json: bool
    history: list[dict[str, Any]]

    def answer(self, text: str, images: Sequence[GivenImage] = ()) -> None:
        if images and self.raw:
            raise RequestError("An image needs a chat template, and does not go with --raw.")
        turn = {"role": "user", "content": [*images, text]}
        pieces = self.llm._stream_with_progress(
            text if self.raw else [*self.history, turn], self.params
        )
        reply, thinking = "", False
        try:
            for piece in showing_prefill(pieces):
                reply += piece
                if not self.as_json:
                    if piece.reasoning:
                        write_reasoning(piece.reasoning)
                        thinking = True
                    if thinking and (piece.text or piece.result):
                        write_reasoning("\n\n")  # A blank line parts it from the answer.
                        thinking = False
                    write_text(piece)
                if piece.result:
                    self._report(piece.result)
        finally:
            pieces.close()
            if reply:  # An interrupted answer stays in the chat, as far as it got.
                self.history += [turn, {"role": "assistant", "content": reply}]

    def _report(self, result: Result) -> None:
        write_text(json.dumps(result_fields(result)) + "\n" if self.as_json else "\n")
        timings = result.timings
        speed = f" at {1 / timings.tpot_s:.1f} tokens/s" if timings.tpot_s else ""
        cut = ", cut at the token limit" if result.finish_reason == "length" else ""
        notice(
            f"[{len(result.prompt_token_ids)} prompt tokens, TTFT {timings.ttft_s:.2f} s; "
            f"{len(result.token_ids)} tokens{speed}{cut}]"
        )
