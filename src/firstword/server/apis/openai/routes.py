"""The routes under /v1. A route's name and docstring are published in /openapi.json."""

import time

from fastapi import APIRouter, Request, Response

from firstword.errors import RequestError
from firstword.request import CONSTRAINTS
from firstword.server.apis.openai.bodies import ChatBody, CompletionBody, GenerationBody
from firstword.server.apis.openai.chat import ChatReply
from firstword.server.apis.openai.completions import CompletionReply
from firstword.server.apis.openai.responses import ResponsesReply
from firstword.server.apis.openai.responses_request import ResponsesBody
from firstword.server.bodies import describe_body, read_body
from firstword.server.generation import generate
from firstword.server.json_text import Json
from firstword.server.models import facts_of, model_of
from firstword.server.reply import Reply
from firstword.server.state import state_of
from firstword.service.choosing import Choice, choices, choose
from firstword.text.prompts import Chat, as_chat, as_list

_STARTED = int(time.time())
_HELLO = {"role": "user", "content": "Hello"}

router = APIRouter()


async def _generate(
    request: Request, body: GenerationBody, prompts: list[object], reply: Reply
) -> Response:
    try:
        params, streamed = body.params(), bool(body.stream)
        return await generate(request, prompts, params, reply=reply, streamed=streamed)
    except RequestError as error:
        # The error names a field of SamplingParams. Report the field that the client sent.
        if error.param in CONSTRAINTS:
            _, name = body.constraint()
            raise RequestError(f"{name}: {error}", name) from None
        raise


@router.post(
    "/v1/chat/completions",
    openapi_extra=describe_body(ChatBody, {"messages": [_HELLO]}, ChatReply.framing),
)
async def chat_completions(request: Request) -> Response:
    body = await read_body(request, ChatBody)
    reply = ChatReply(await model_of(request, "generate"), body)
    return await _generate(request, body, [Chat(body.messages)], reply)


@router.post(
    "/v1/responses",
    openapi_extra=describe_body(ResponsesBody, {"input": "Hello"}, ResponsesReply.framing),
)
async def responses(request: Request) -> Response:
    body = await read_body(request, ResponsesBody)
    reply = ResponsesReply(await model_of(request, "generate"), body)
    chat = Chat(body.messages(), truncate=body.truncation == "auto")
    return await _generate(request, body, [chat], reply)


@router.post(
    "/v1/completions",
    openapi_extra=describe_body(CompletionBody, {"prompt": "Once"}, CompletionReply.framing),
)
async def completions(request: Request) -> Response:
    body = await read_body(request, CompletionBody)
    prompts = as_list(body.prompt)
    if any(map(as_chat, prompts)):
        raise RequestError("prompt must be text or token ids.", "prompt")
    reply = CompletionReply(await model_of(request, "generate"), body)
    return await _generate(request, body, prompts, reply)


@router.get("/v1/models")
async def models(request: Request) -> Json:
    data = [await _described(request, each) for each in choices(state_of(request).ready())]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    page = {"has_more": False, "first_id": first, "last_id": last}  # as at Anthropic
    return {"object": "list", "data": data, **page}


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Json:
    """A server's only model answers to any name."""
    return await _described(request, choose(state_of(request).ready(), name))


async def _described(request: Request, choice: Choice) -> Json:
    if service := choice.entry.service:
        max_context: int | None = service.setup.max_context
    else:
        facts = await facts_of(choice.entry)
        max_context = facts.max_context if facts else None
    described = {
        "id": choice.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "firstword",
        "max_model_len": max_context,
    }
    if choice.adapter:
        described["parent"] = choice.entry.offer.name  # as in vLLM
    if "anthropic-version" in request.headers:  # Anthropic's clients ask at the same path
        described |= {
            "type": "model",
            "display_name": choice.name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_STARTED)),
            "lifecycle": "active",
            "max_input_tokens": max_context,
        }
    return described
