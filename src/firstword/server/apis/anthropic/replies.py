"""Shapes the replies of /v1/messages, whole or as events."""

import secrets
from dataclasses import replace

from firstword.request import Piece, Result, ToolCall
from firstword.server.json_text import Json, read_arguments
from firstword.server.reply import Reply
from firstword.server.sse import NAMED_EVENTS

# Clients send a thinking block back only if it is signed. Nothing here checks the signature.
_SIGNATURE = "Zmlyc3R3b3Jk"


class MessageReply(Reply):
    """In a stream, one content block is open at a time."""

    framing = replace(NAMED_EVENTS, keep_alive=NAMED_EVENTS.frame({"type": "ping"}))

    def __init__(self, model: str, max_tokens: int | None) -> None:
        super().__init__(choices_per_prompt=1)
        self._max_tokens = max_tokens
        self._envelope = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._open_block: Json | None = None  # as its content_block_start event showed it
        self._closed_blocks = 0

    def whole(self, pieces: list[Piece]) -> Json:
        [result] = self.results = [piece.result for piece in pieces if piece.result]
        content = []
        if result.reasoning:
            content.append(_thinking_block(result.reasoning, _SIGNATURE))
        if result.text:
            content.append(_text_block(result.text))
        content += [_call_block(call, read_arguments(call.arguments)) for call in result.tool_calls]
        return self._envelope | {"content": content, **self._ending(result), "usage": self._usage()}

    def chunks(self, piece: Piece) -> list[Json]:
        events = []
        if piece.prompt_token_ids:  # only an answer's first piece has them
            events.append(self._message_start(len(piece.prompt_token_ids)))
        if piece.reasoning:
            events += self._enter(_thinking_block("", signature=""))
            events.append(self._delta("thinking_delta", thinking=piece.reasoning))
        calls = list(piece.tool_calls)
        if calls and self._open_block == _call_block(calls[0], {}):  # it ends before the text
            events.append(self._delta("input_json_delta", partial_json=calls.pop(0).arguments))
        if piece.text:
            events += self._enter(_text_block(""))
            events.append(self._delta("text_delta", text=piece.text))
        for call in calls:
            events += self._enter(_call_block(call, {}))
            events.append(self._delta("input_json_delta", partial_json=call.arguments))
        if piece.result:
            self.results.append(piece.result)
            ending = {"delta": self._ending(piece.result), "usage": self._usage()}
            events += [
                *self._leave(),
                {"type": "message_delta", **ending},
                {"type": "message_stop"},
            ]
        return events

    def _message_start(self, prompt_tokens: int) -> Json:
        """Only the result tells the cached tokens from the others, so message_delta does that."""
        usage = _counts(computed=prompt_tokens, cached=0, generated=0)
        blank: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return {"type": "message_start", "message": self._envelope | blank}

    def _enter(self, block: Json) -> list[Json]:
        """Returns the events that make this the open block. There are none if it is open."""
        if block == self._open_block:
            return []
        events, self._open_block = self._leave(), block
        return [*events, self._block_event("start", content_block=block)]

    def _leave(self) -> list[Json]:
        if self._open_block is None:
            return []
        events = [self._block_event("stop")]
        if self._open_block["type"] == "thinking":
            events.insert(0, self._delta("signature_delta", signature=_SIGNATURE))
        self._open_block = None
        self._closed_blocks += 1
        return events

    def _delta(self, kind: str, **fields: str) -> Json:
        return self._block_event("delta", delta={"type": kind, **fields})

    def _block_event(self, kind: str, **fields: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": self._closed_blocks, **fields}

    def _ending(self, result: Result) -> Json:
        if result.finish_reason == "tool_calls":
            reason = "tool_use"
        elif result.finish_reason == "stop":
            reason = "end_turn" if result.stop_string is None else "stop_sequence"
        elif len(result.token_ids) == self._max_tokens:
            reason = "max_tokens"
        else:
            reason = "model_context_window_exceeded"
        sequence = result.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        counts = self.token_counts()
        usage = _counts(counts.prompt - counts.cached, counts.cached, counts.generated)
        return usage | {"output_tokens_details": {"thinking_tokens": counts.reasoning}}


def _counts(computed: int, cached: int, generated: int) -> Json:
    return {
        "input_tokens": computed,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    }


def _thinking_block(thinking: str, signature: str) -> Json:
    return {"type": "thinking", "thinking": thinking, "signature": signature}


def _text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def _call_block(call: ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
