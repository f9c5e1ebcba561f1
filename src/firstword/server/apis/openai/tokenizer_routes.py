"""The routes that vLLM adds to OpenAI's API for its tokenizer."""

from functools import partial

from fastapi import APIRouter, Request

from firstword.errors import RequestError
from firstword.server.apis.openai.bodies import DetokenizeBody, TokenizeBody
from firstword.server.bodies import describe_body, read_body
from firstword.server.json_text import Json
from firstword.server.models import model_of
from firstword.server.state import account_of
from firstword.server.tokenizing import chat_tokens, in_thread
from firstword.service.fields import refuse
from firstword.text.prompts import Chat

_TOKEN_BYTES = 48  # a token id in a list, and in the reply's text
_TEXT_COPIES = 4  # made while a text is decoded and sent

router = APIRouter()


@router.post("/tokenize", openapi_extra=describe_body(TokenizeBody, {"prompt": "Once"}))
async def tokenize(request: Request) -> Json:
    body, service = await read_body(request, TokenizeBody), (await model_of(request)).service
    if (body.model_extra or {}).get("with_pieces"):
        refuse("with_pieces")
    encode = service.tokenizer.encode
    if body.prompt is not None:
        tokens = await in_thread(request, partial(encode, body.prompt, body.add_special_tokens))
    elif body.content is not None:
        if not body.parse_special:
            refuse("parse_special")
        tokens = await in_thread(request, partial(encode, body.content, body.add_special))
    elif body.messages is not None:
        tokens = await chat_tokens(request, Chat(body.messages), body.params())
    else:
        raise RequestError("Give prompt, content or messages.", "prompt")
    account_of(request).charge(len(tokens) * _TOKEN_BYTES)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": service.setup.max_context}


@router.post("/detokenize", openapi_extra=describe_body(DetokenizeBody, {"tokens": [1]}))
async def detokenize(request: Request) -> Json:
    body, service = await read_body(request, DetokenizeBody), (await model_of(request)).service

    def decode() -> str:
        tokens = service.prompts.checked_ids(body.tokens, "tokens")
        text_bytes = sum(len(service.tokenizer.token_bytes(token)) for token in tokens)
        account_of(request).charge(text_bytes * _TEXT_COPIES)
        return service.tokenizer.decode(tokens)

    return {"prompt": await in_thread(request, decode)}


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Json:
    encoder = (await model_of(request)).service.prompts
    named = {"bos_token": None, "eos_token": None, **encoder.tokenizer.named}
    return named | {"chat_template": encoder.template and encoder.template.text}
