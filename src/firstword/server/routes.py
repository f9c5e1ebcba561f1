"""The HTTP routes."""

import asyncio
import time
from typing import Any, TypeVar

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from firstword import __version__
from firstword.errors import RequestError, UnavailableError
from firstword.request import CONSTRAINTS
from firstword.server import page
from firstword.server.chat import ChatReply
from firstword.server.completions import CompletionReply
from firstword.server.delivery import Delivery
from firstword.server.failures import Failure, error_response
from firstword.server.gate import NOTE, Gate
from firstword.server.replies import Json, Reply
from firstword.server.responses import ResponsesReply
from firstword.server.responses_request import ResponsesBody
from firstword.server.schemas import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from firstword.server.state import State
from firstword.text.prompts import Chat, as_chat, as_list

MAX_BODY_BYTES = 16 << 20
MAX_BODY_VALUES = 1_000_000  # parsing holds the GIL, and so the engine
MAX_ANSWERS = 2048
MAX_WEIGHT = 16_000_000
_STARTED = int(time.time())
B = TypeVar("B", bound=Body)
Asking = ChatBody | CompletionBody | ResponsesBody

_HELLO = {"role": "user", "content": "Hello"}

router = APIRouter(responses={"default": {"model": Failure, "description": "An error."}})


def create_app(state: State) -> FastAPI:
    # No documentation pages: they load scripts from other hosts.
    app = FastAPI(title="firstword", version=__version__, docs_url=None, redoc_url=None)
    app.state.shared = state
    app.include_router(router)
    app.include_router(page.router)
    app.add_exception_handler(HTTPException, lambda _, error: error_response(error))
    app.add_middleware(Gate, state=state)
    if state.options.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=state.options.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    return app


def _state(request: Request) -> State:
    state: State = request.app.state.shared
    return state


def _takes(body: type[Body], **example: object) -> dict[str, Any]:
    """Documents a body that `_read` parses."""
    schema = body.model_json_schema(union_format="primitive_type_array")
    for name, part in schema.pop("$defs", {}).items():
        reference = {"$ref": f"#/$defs/{name}"}
        for field in schema["properties"].values():
            if reference in field.get("anyOf", ()):
                field["anyOf"][field["anyOf"].index(reference)] = part
    content = {"application/json": {"schema": schema, "example": example}}
    described: dict[str, Any] = {"requestBody": {"required": True, "content": content}}
    if "stream" in body.model_fields:
        described["responses"] = {"200": {"content": {"text/event-stream": {}}}}
    return described


async def _read(request: Request, kind: type[B]) -> B:
    """As JSON whatever the content type, since `curl -d` calls it a form."""
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")
    if data.count(b",") + data.count(b"[") > MAX_BODY_VALUES:
        raise HTTPException(413, f"The body has more than {MAX_BODY_VALUES:,} values or commas.")
    return kind.parse(bytes(data))


async def _generate(
    request: Request, body: Asking, prompts: list[object], reply: Reply
) -> Response:
    try:
        return await _start(request, body, prompts, reply)
    except RequestError as error:  # the client knows the field by another name
        if error.param in CONSTRAINTS:
            name = body.constraint()[1]
            raise RequestError(f"{name}: {error}", name) from None
        raise


async def _start(request: Request, body: Asking, prompts: list[object], reply: Reply) -> Response:
    state, params, streamed = _state(request), body.params(), bool(body.stream)
    service = state.ready()
    if not 0 < len(prompts) * params.n <= MAX_ANSWERS:
        raise RequestError(f"prompt times n must ask for 1 to {MAX_ANSWERS} answers.", "prompt")

    def on_end(ending: str) -> None:
        state.metrics.observe(reply.results)
        state.live.observe(reply.results, service)
        usage = reply.usage()
        request.scope[NOTE] = ", " + (
            ending
            or f"{usage['prompt_tokens']} prompt tokens "
            f"({usage['prompt_tokens_details']['cached_tokens']} cached), "
            f"{usage['completion_tokens']} generated"
        )

    pieces = await service.start(prompts, params, streamed, state.options.max_queue, MAX_WEIGHT)
    return Delivery(pieces, reply, streamed, on_end)


@router.post("/v1/chat/completions", openapi_extra=_takes(ChatBody, messages=[_HELLO]))
async def chat_completions(request: Request) -> Response:
    body = await _read(request, ChatBody)
    reply = ChatReply(_state(request).ready(), body)
    return await _generate(request, body, [Chat(body.messages)], reply)


@router.post("/v1/responses", openapi_extra=_takes(ResponsesBody, input="Hello"))
async def responses(request: Request) -> Response:
    body = await _read(request, ResponsesBody)
    reply = ResponsesReply(_state(request).ready(), body)
    return await _generate(request, body, [Chat(body.messages())], reply)


@router.post("/v1/completions", openapi_extra=_takes(CompletionBody, prompt="Once"))
async def completions(request: Request) -> Response:
    body = await _read(request, CompletionBody)
    prompts = as_list(body.prompt)
    if any(map(as_chat, prompts)):
        raise RequestError("prompt must be text or token ids.", "prompt")
    return await _generate(request, body, prompts, CompletionReply(_state(request).ready(), body))


@router.get("/v1/models")
async def models(request: Request) -> Json:
    return {"object": "list", "data": [await model(request, "")]}


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Json:
    """The one model answers to any name."""
    service = _state(request).ready()
    return {
        "id": service.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "firstword",
        "max_model_len": service.setup.max_context,
    }


@router.post("/tokenize", openapi_extra=_takes(TokenizeBody, prompt="Once"))
async def tokenize(request: Request) -> Json:
    body, service = await _read(request, TokenizeBody), _state(request).ready()
    tokens = await asyncio.to_thread(service.tokenizer.encode, body.prompt, body.add_special_tokens)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": service.setup.max_context}


@router.post("/detokenize", openapi_extra=_takes(DetokenizeBody, tokens=[1]))
async def detokenize(request: Request) -> Json:
    body, service = await _read(request, DetokenizeBody), _state(request).ready()
    tokens = await asyncio.to_thread(service.encoder.checked_ids, body.tokens, "tokens")
    return {"prompt": await asyncio.to_thread(service.tokenizer.decode, tokens)}


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Json:
    encoder = _state(request).ready().encoder
    named = {"bos_token": None, "eos_token": None, **encoder.tokenizer.named}
    return named | {"chat_template": encoder.template and encoder.template.text}


@router.get("/live")
async def live() -> Json:
    return {"status": "live"}


@router.get("/health")
async def health(request: Request) -> Json:
    cluster = _state(request).ready().cluster
    if cluster and (trouble := cluster.trouble()):  # requests are still taken, and wait
        raise UnavailableError(trouble)
    return {"status": "ready"}


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    registry = _state(request).metrics.registry
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
