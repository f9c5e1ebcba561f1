"""The routes that vLLM adds to OpenAI's API for its tokenizer."""

import asyncio

from fastapi import APIRouter, Request

from firstword.server.apis.openai.bodies import DetokenizeBody, TokenizeBody
from firstword.server.bodies import describe_body, read_body
from firstword.server.json_text import Json
from firstword.server.state import state_of

router = APIRouter()


@router.post("/tokenize", openapi_extra=describe_body(TokenizeBody, {"prompt": "Once"}))
async def tokenize(request: Request) -> Json:
    body, service = await read_body(request, TokenizeBody), state_of(request).ready()
    tokens = await asyncio.to_thread(service.tokenizer.encode, body.prompt, body.add_special_tokens)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": service.setup.max_context}


@router.post("/detokenize", openapi_extra=describe_body(DetokenizeBody, {"tokens": [1]}))
async def detokenize(request: Request) -> Json:
    body, service = await read_body(request, DetokenizeBody), state_of(request).ready()
    tokens = await asyncio.to_thread(service.prompts.checked_ids, body.tokens, "tokens")
    return {"prompt": await asyncio.to_thread(service.tokenizer.decode, tokens)}


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Json:
    encoder = state_of(request).ready().prompts
    named = {"bos_token": None, "eos_token": None, **encoder.tokenizer.named}
    return named | {"chat_template": encoder.template and encoder.template.text}
