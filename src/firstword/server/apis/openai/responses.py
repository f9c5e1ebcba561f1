"""Shapes the replies of /v1/responses. A whole response is what its events would build."""

import secrets
import time
from collections.abc import Callable

from pydantic_core import to_jsonable_python

from firstword.request import Piece, ToolCall
from firstword.server.apis.openai.replies import OpenAIReply
from firstword.server.apis.openai.responses_request import ResponsesBody
from firstword.server.apis.openai.responses_tools import CUSTOM_ARGUMENT
from firstword.server.json_text import Json, read_arguments
from firstword.server.sse import NAMED_EVENTS
from firstword.service.choosing import Served


class ResponsesReply(OpenAIReply):
    """Builds the response's output items, of which only the last is open at any time."""

    framing = NAMED_EVENTS

    def __init__(self, served: Served, body: ResponsesBody) -> None:
        super().__init__(served, choices_per_prompt=1)
        self._functions = body.functions()
        self._items: list[Json] = []
        self._texts: list[str] = []  # the text of the open item so far
        self._logprobs: list[Callable[[], Json]] = []  # the log-probabilities of that text
        # A token's log-probability waits here until there is message text to send it with.
        self._pending_logprobs: list[Callable[[], Json]] = []
        self._events: list[Json] = []
        self._sequence_number = 0
        echoed = ("instructions", "max_output_tokens", "reasoning", "temperature", "top_p")
        response = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": served.name,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            **{name: getattr(body, name) for name in echoed},
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
            "text": {"format": {"type": "text"}} | (body.text or {}),
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
            "truncation": body.truncation or "disabled",
        }
        # What is echoed may hold a number such as 1e999, which can be read but not written.
        self._response: Json = to_jsonable_python(response, inf_nan_mode="null")

    def whole(self, pieces: list[Piece]) -> Json:
        self.chunks(pieces[0])
        return self._response

    def first_chunks(self) -> list[Json]:
        self._emit("created", response=self._response)
        self._emit("in_progress", response=self._response)
        return self._take_events()

    def chunks(self, piece: Piece) -> list[Json]:
        self._pending_logprobs += self._logprob_entries(piece.logprobs or [])
        if piece.reasoning:
            self._add_text("reasoning", piece.reasoning)
        calls = list(piece.tool_calls)
        if calls and self._items and self._items[-1].get("call_id") == calls[0].id:
            self._add_arguments(calls.pop(0))  # the open call ends before the text
        if piece.text:
            self._add_text("message", piece.text)
        for call in calls:
            self._add_arguments(call)
        if piece.result:
            self.results.append(piece.result)
            self._finish(truncated=piece.result.finish_reason == "length")
        return self._take_events()

    def failure_chunks(self, error: Json) -> list[Json]:
        reason = {"code": "server_error", "message": error["error"]["message"]}
        self._emit("failed", response=self._response | {"status": "failed", "error": reason})
        return self._take_events()

    def _add_text(self, kind: str, text: str) -> None:
        if not self._items or self._items[-1]["type"] != kind:
            if kind == "message":
                self._open({"type": kind, "content": [], "role": "assistant"}, "msg")
            else:
                self._open({"type": kind, "content": [], "summary": []}, "rs")
            self._emit_for_item("content_part.added", content_index=0, part=self._part(""))
        if not text:
            return
        self._texts.append(text)
        if kind == "reasoning":
            return self._emit_for_item("reasoning_text.delta", content_index=0, delta=text)
        logprobs, self._pending_logprobs = self._pending_logprobs, []
        self._logprobs += logprobs
        self._emit_for_item("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _add_arguments(self, call: ToolCall) -> None:
        name, namespace, is_custom = self._functions.origin(call.name)
        if not self._items or self._items[-1].get("call_id") != call.id:
            item = {"call_id": call.id, "name": name}
            if namespace:
                item["namespace"] = namespace
            if is_custom:
                self._open({"type": "custom_tool_call", **item, "input": ""}, "ctc")
            else:
                self._open({"type": "function_call", **item, "arguments": ""}, "fc")
        self._texts.append(call.arguments)
        if call.arguments and not is_custom:
            self._emit_for_item("function_call_arguments.delta", delta=call.arguments)

    def _open(self, item: Json, prefix: str) -> None:
        if self._items:
            self._close("completed")
        item = {"id": f"{prefix}_{secrets.token_hex(16)}", "status": "in_progress", **item}
        self._items.append(item)
        self._emit("output_item.added", output_index=len(self._items) - 1, item=item)

    def _close(self, status: str) -> None:
        item, text = self._items[-1] | {"status": status}, "".join(self._texts)
        if item["type"] == "function_call":
            item["arguments"] = text
            self._emit_for_item("function_call_arguments.done", name=item["name"], arguments=text)
        elif item["type"] == "custom_tool_call":
            # The model wrote the input as a JSON string, which is decoded only once it is whole.
            item["input"] = str(read_arguments(text).get(CUSTOM_ARGUMENT, ""))
            self._emit_for_item("custom_tool_call_input.delta", delta=item["input"])
            self._emit_for_item("custom_tool_call_input.done", input=item["input"])
        else:
            item["content"] = [part := self._part(text)]
            extra = {"logprobs": self._logprobs} if item["type"] == "message" else {}
            self._emit_for_item(f"{part['type']}.done", content_index=0, text=text, **extra)
            self._emit_for_item("content_part.done", content_index=0, part=part)
        self._items[-1], self._texts, self._logprobs = item, [], []
        self._emit("output_item.done", output_index=len(self._items) - 1, item=item)

    def _part(self, text: str) -> Json:
        if self._items[-1]["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        logprobs = list(self._logprobs)
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _finish(self, truncated: bool) -> None:
        status = "incomplete" if truncated else "completed"
        counts = self.token_counts()
        if not self._items:
            self._add_text("message", "")
        self._logprobs += self._pending_logprobs
        self._close(status)
        self._response = self._response | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if truncated else None,
            "output": self._items,
            "timings": self._timings(),
            "usage": {
                "input_tokens": counts.prompt,
                "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
                "output_tokens": counts.generated,
                "output_tokens_details": {"reasoning_tokens": counts.reasoning},
                "total_tokens": counts.prompt + counts.generated,
            },
        }
        self._emit(status, response=self._response)

    def _emit_for_item(self, kind: str, **fields: object) -> None:
        self._emit(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _emit(self, kind: str, **fields: object) -> None:
        event = {"type": f"response.{kind}", "sequence_number": self._sequence_number, **fields}
        self._events.append(event)
        self._sequence_number += 1

    def _take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events
