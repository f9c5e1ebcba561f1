"""Rows in OpenAI's batch format. They are read and answered as the server would, in that format."""

import json
import secrets
from dataclasses import fields, replace
from typing import Any

from firstword.batch.requests import Record, RowReader, RowRequest
from firstword.batch.rows import Row
from firstword.errors import RequestError
from firstword.request import CONSTRAINTS, Piece, SamplingParams
from firstword.server.apis.openai.bodies import ChatBody, CompletionBody, GenerationBody
from firstword.server.apis.openai.chat import ChatReply
from firstword.server.apis.openai.completions import CompletionReply
from firstword.server.apis.openai.responses import ResponsesReply
from firstword.server.apis.openai.responses_request import ResponsesBody
from firstword.server.json_text import to_json
from firstword.server.reply import Reply
from firstword.service.choosing import Served
from firstword.service.service import Service
from firstword.text.prompts import as_chat, as_list


def read_request(row: Row, reader: RowReader, service: Service) -> RowRequest:
    """Turns a row into a request. The body's `model` counts only if it names an adapter."""
    data, url = json.dumps(row.values["body"]).encode(), row.values.get("url")
    model = row.values["body"].get("model") if isinstance(row.values["body"], dict) else None
    is_adapter = isinstance(model, str) and model in service.adapters.digests
    adapter = model if is_adapter else reader.params.adapter
    served = Served(service, adapter or service.name, adapter)
    body: GenerationBody
    reply: Reply
    prompt: object
    if url in ("/v1/chat/completions", None):
        body = chat = ChatBody.parse(data)
        prompt, reply = reader.with_system(chat.messages), ChatReply(served, chat)
    elif url == "/v1/responses":
        body = asked = ResponsesBody.parse(data)
        prompt = replace(reader.with_system(asked.messages()), truncate=asked.truncation == "auto")
        reply = ResponsesReply(served, asked)
    elif url == "/v1/completions":
        body = completion = CompletionBody.parse(data)
        prompts = as_list(completion.prompt)
        if len(prompts) != 1 or as_chat(prompts[0]):
            raise RequestError("In a batch, prompt must be one text or one list of token ids.")
        prompt, reply = prompts[0], CompletionReply(served, completion)
    else:
        raise RequestError(
            "url must be /v1/chat/completions, /v1/completions or /v1/responses. For embeddings, "
            "use `firstword embed`."
        )

    def record(pieces: list[Piece]) -> Record:
        answer = json.loads(to_json(reply.whole(pieces)))
        request_id = f"req_{secrets.token_hex(12)}"
        return {"response": {"status_code": 200, "request_id": request_id, "body": answer}}

    flags = replace(reader.seeded(reader.params, row), adapter=adapter)
    return RowRequest(prompt, _overridden(flags, body), record)


def _overridden(flags: SamplingParams, body: GenerationBody) -> SamplingParams:
    """Gives the flags, with the settings that the body names or that its other fields imply."""
    own, usual = body.params(), SamplingParams()
    named = {name for name in type(body).model_fields if getattr(body, name) is not None}
    given = {
        name: getattr(own, name)
        for name in (each.name for each in fields(own))
        if name in named or getattr(own, name) != getattr(usual, name)
    }
    cleared: dict[str, Any] = dict.fromkeys(CONSTRAINTS) if own._constraint else {}
    return replace(flags, **cleared | given)
