"""The route /v1/embeddings. Its name and docstring are published in /openapi.json."""

import base64
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import StrictBool, StrictInt

from firstword.arrays import Floats
from firstword.errors import RequestError
from firstword.server.bodies import describe_body, read_body
from firstword.server.encoding import MAX_TEXTS, EncodingBody, encode
from firstword.server.json_text import Json
from firstword.server.state import account_of
from firstword.service.base import BaseService, Encoding
from firstword.text.passages import as_texts

router = APIRouter()


class EmbeddingsBody(EncodingBody):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: StrictInt | None = None
    prompt_name: str | None = None
    input_type: str | None = None
    truncate: StrictBool | None = None

    def spelled(self, vector: Floats) -> object:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    def reply(self, vectors: Floats, tokens: int) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": partial(self.spelled, vector)}
            for index, vector in enumerate(vectors)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "usage": usage}


@router.post("/v1/embeddings", openapi_extra=describe_body(EmbeddingsBody, {"input": "Hello"}))
async def embeddings(request: Request) -> Response:
    """Gives a vector for each text."""
    body = await read_body(request, EmbeddingsBody)
    texts = as_texts(body.input)
    if not 0 < len(texts) <= MAX_TEXTS:
        raise RequestError(f"input must hold 1 to {MAX_TEXTS} texts.", "input")

    def start(service: BaseService) -> Encoding:
        return service.embed(
            texts,
            prompt_name=body.prompt_name or body.input_type,
            dimensions=body.dimensions,
            truncate=bool(body.truncate or body.truncate_prompt_tokens),
            max_tokens=body.max_tokens,
            account=account_of(request),
        )

    return await encode(request, "embed", start, body.reply)
