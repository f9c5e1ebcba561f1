"""The routes of the Messages API. A route's name and docstring are published in /openapi.json."""

from fastapi import APIRouter, Request, Response

from firstword.server.apis.anthropic.bodies import MessagesBody
from firstword.server.apis.anthropic.replies import MessageReply
from firstword.server.bodies import describe_body, read_body
from firstword.server.generation import generate
from firstword.server.json_text import Json
from firstword.server.models import model_of
from firstword.server.tokenizing import chat_tokens
from firstword.service.fields import refuse

_EXAMPLE: Json = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}

router = APIRouter()


@router.post(
    "/v1/messages", openapi_extra=describe_body(MessagesBody, _EXAMPLE, MessageReply.framing)
)
async def messages(request: Request) -> Response:
    body = await read_body(request, MessagesBody)
    if (body.model_extra or {}).get("compaction"):
        refuse("compaction", "Ask for a summary in an ordinary message.")
    chat, params = body.translate()
    reply = MessageReply((await model_of(request, "generate")).name, params.max_tokens)
    return await generate(request, [chat], params, reply=reply, streamed=bool(body.stream))


@router.post("/v1/messages/count_tokens", openapi_extra=describe_body(MessagesBody, _EXAMPLE))
async def count_tokens(request: Request) -> Json:
    body = await read_body(request, MessagesBody)
    return {"input_tokens": len(await chat_tokens(request, *body.translate()))}
