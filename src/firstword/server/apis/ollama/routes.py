"""The routes of Ollama's that run a model. Their names and docstrings are in /openapi.json."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
from fastapi import APIRouter, Request, Response

from firstword.arrays import Floats
from firstword.errors import RequestError
from firstword.request import Piece
from firstword.server.apis.ollama.bodies import (
    GenerationBody,
    ModelBody,
    OllamaChatBody,
    OllamaEmbedBody,
    OllamaEmbeddingsBody,
    OllamaGenerateBody,
)
from firstword.server.apis.ollama.replies import (
    JSON_LINES,
    OllamaChatReply,
    OllamaGenerateReply,
    OllamaReply,
    nanoseconds,
    timestamp,
)
from firstword.server.bodies import describe_body, read_body
from firstword.server.encoding import MAX_TEXTS, encode
from firstword.server.generation import generate
from firstword.server.json_text import Json, to_json
from firstword.server.models import choice_of, model_of
from firstword.server.state import account_of, state_of, visit_of
from firstword.server.tokenizing import chat_tokens, in_thread
from firstword.service.base import BaseService, Encoding
from firstword.service.choosing import Served
from firstword.service.offers import Task

_HELLO: Json = {"messages": [{"role": "user", "content": "Hello"}]}

router = APIRouter()


async def _load(request: Request, body: ModelBody, task: Task | None) -> tuple[Served, float]:
    """Gives the model, and the seconds that the request waited for it."""
    keep_alive_s, visit = body.keep_alive_s(), visit_of(request)
    served = await model_of(request, task)
    if visit.lease and keep_alive_s is not None:
        state_of(request).registry.keep_alive(visit.lease.entry, keep_alive_s)
    return served, time.perf_counter() - visit.began


async def _load_or_unload(
    request: Request, body: GenerationBody, kind: type[OllamaReply]
) -> Response:
    """Answers a request without a prompt, which is how Ollama's clients ask for either."""
    name, entry, _ = choice_of(request)
    if unloads := body.keep_alive_s() == 0:
        if entry.service:
            state_of(request).registry.keep_alive(entry, 0)
    else:
        await _load(request, body, None)
    reply = {"model": body.model or name, "created_at": timestamp(), **kind.text_fields(Piece(""))}
    reply |= {"done": True, "done_reason": "unload" if unloads else "load"}
    return Response(to_json(reply), media_type="application/json")


@router.post("/api/chat", openapi_extra=describe_body(OllamaChatBody, _HELLO, JSON_LINES))
async def ollama_chat(request: Request) -> Response:
    body = await read_body(request, OllamaChatBody)
    if body.messages in (None, []):
        return await _load_or_unload(request, body, OllamaChatReply)
    chat = body.chat()
    params = body.params(is_chat=True, tools=body.tools, continue_final_message=body.continues)
    served, load_s = await _load(request, body, "generate")
    reply = OllamaChatReply(body.model or served.name, served.service.tokenizer, load_s)
    return await generate(request, [chat], params, reply=reply, streamed=body.stream is not False)


@router.post(
    "/api/generate", openapi_extra=describe_body(OllamaGenerateBody, {"prompt": "Hi"}, JSON_LINES)
)
async def ollama_generate(request: Request) -> Response:
    """The prompt is a user's message, unless it is raw, has a suffix, or the model has no chat."""
    body = await read_body(request, OllamaGenerateBody)
    body.check()
    if not (body.prompt or body.suffix or body.images):
        return await _load_or_unload(request, body, OllamaGenerateReply)
    params = body.params(is_chat=False, suffix=body.suffix)
    served, load_s = await _load(request, body, "generate")
    service = served.service
    is_chat = service.prompts.template or body.system or body.images
    is_plain = body.raw or body.suffix or not is_chat
    prompt: object = (body.prompt or "") if is_plain else body.chat()
    if body.context and not body.suffix:
        encode_text = partial(service.tokenizer.encode, body.prompt or "")
        added = await (
            in_thread(request, encode_text)
            if is_plain
            else chat_tokens(request, body.chat(), params)
        )
        has_bos = (
            added[:1] == [service.tokenizer.id_of("bos_token")] == service.tokenizer.encode("")
        )
        context, added = body.context, added[1:] if has_bos else added
        limit = service.setup.max_context
        if len(context) + len(added) >= limit and body.truncate is not False:
            # Half of the room is freed, so that the next turns find their prefix in the cache.
            kept = max(0, limit - len(added)) // 2
            context = context[:has_bos] + context[len(context) - kept :]
        prompt = context + added
    reply = OllamaGenerateReply(body.model or served.name, service.tokenizer, load_s)
    reply.gives_context = not (body.raw or body.images)  # tokens cannot bring an image back
    return await generate(request, [prompt], params, reply=reply, streamed=body.stream is not False)


def _embedding(
    request: Request, texts: list[str], truncate: bool, dimensions: int | None = None
) -> Callable[[BaseService], Encoding]:
    account = account_of(request)
    return lambda service: service.embed(
        texts, truncate=truncate, dimensions=dimensions, account=account
    )


def _unit_vector(vector: Floats) -> object:
    """A vector that has length 1 already keeps the bits that the other routes give."""
    length = np.linalg.norm(vector.astype(np.float64))
    return (
        vector if abs(length - 1) < 1e-6 or not length else vector / np.float32(length)
    ).tolist()


@router.post("/api/embed", openapi_extra=describe_body(OllamaEmbedBody, {"input": "Hello"}))
async def ollama_embed(request: Request) -> Response:
    """As in Ollama, vectors have length 1, and a text that is too long is truncated by default."""
    body = await read_body(request, OllamaEmbedBody)
    texts = [body.input] if body.input and isinstance(body.input, str) else list(body.input or ())
    if len(texts) > MAX_TEXTS:
        raise RequestError(f"input may hold at most {MAX_TEXTS} texts.", "input")
    _, load_s = await _load(request, body, "embed")

    def reply(vectors: Floats, tokens: int) -> Json:
        return {
            "embeddings": [partial(_unit_vector, vector) for vector in vectors],
            "total_duration": nanoseconds(time.perf_counter() - visit_of(request).began),
            "load_duration": nanoseconds(load_s),
            "prompt_eval_count": tokens,
        }

    start = _embedding(request, texts, body.truncate is not False, body.dimensions or None)
    return await encode(request, "embed", start, reply)


@router.post("/api/embeddings", openapi_extra=describe_body(OllamaEmbeddingsBody, {"prompt": "Hi"}))
async def ollama_embeddings(request: Request) -> Response:
    """This is the older route, for one text."""
    body = await read_body(request, OllamaEmbeddingsBody)
    await _load(request, body, "embed")
    start = _embedding(request, [body.prompt] if body.prompt else [], truncate=True)
    return await encode(
        request, "embed", start, lambda rows, _: {"embedding": rows.ravel().tolist()}
    )
