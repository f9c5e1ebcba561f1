"""Shapes the replies of /v1/chat/completions."""

from dataclasses import replace
from typing import ClassVar

from firstword.request import Piece, ToolCall
from firstword.server.apis.openai.bodies import ChatBody
from firstword.server.apis.openai.replies import ChoicesReply
from firstword.server.json_text import Json
from firstword.service.choosing import Served


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    no_text: ClassVar[Json] = {"delta": {}}

    def __init__(self, served: Served, body: ChatBody) -> None:
        super().__init__(served, body)
        self._announced_call_ids: set[str] = set()

    def _choice(self, piece: Piece) -> Json:
        content = piece.text or (None if piece.tool_calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            message["tool_calls"] = list(map(_whole_call, piece.tool_calls))
        reason = piece.result and piece.result.finish_reason
        return self._token_fields(piece) | {"message": message, "finish_reason": reason}

    def _deltas(self, piece: Piece) -> list[Json]:
        blank = {"index": piece.choice, "delta": {}, "logprobs": None, "finish_reason": None}
        deltas = []
        if piece.prompt_token_ids:  # only an answer's first piece has them
            deltas.append(blank | {"delta": {"role": "assistant", "content": ""}})
        delta: Json = {"content": piece.text} if piece else {}
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        parts = [part for call in piece.tool_calls for part in self._call_parts(call)]
        if parts:
            delta["tool_calls"] = parts[:1]
        if delta or piece.logprobs or self._wants_ids:
            deltas.append(blank | self._token_fields(piece) | {"delta": delta or {"content": ""}})
        deltas += [blank | {"delta": {"tool_calls": [part]}} for part in parts[1:]]
        if piece.result:
            deltas.append(blank | {"finish_reason": piece.result.finish_reason})
        return deltas

    def _call_parts(self, call: ToolCall) -> list[Json]:
        """As at OpenAI, a call opens with its id and name, and later chunks have its arguments."""
        parts = []
        if call.id not in self._announced_call_ids:
            self._announced_call_ids.add(call.id)
            parts.append({"index": call.index, **_whole_call(replace(call, arguments=""))})
        if call.arguments:
            parts.append({"index": call.index, "function": {"arguments": call.arguments}})
        return parts

    def _prompt_fields(self, piece: Piece) -> Json:
        return {"prompt_token_ids": piece.prompt_token_ids} if self._wants_ids else {}

    def _token_fields(self, piece: Piece) -> Json:
        fields: Json = {"index": piece.choice, "logprobs": None}
        if piece.logprobs is not None:
            fields["logprobs"] = {"content": self._logprob_entries(piece.logprobs), "refusal": None}
        if self._wants_ids:
            fields["token_ids"] = piece.token_ids
        return fields


def _whole_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
