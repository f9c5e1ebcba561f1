"""The routes that rerank. Their name and docstring are published in /openapi.json."""

import secrets
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictBool, StrictInt

from firstword.arrays import Floats
from firstword.errors import RequestError
from firstword.server.bodies import describe_body, read_body
from firstword.server.encoding import MAX_TEXTS, EncodingBody, encode
from firstword.server.json_text import Json
from firstword.server.state import account_of
from firstword.service.base import BaseService, Encoding
from firstword.service.ranking import PairLimits, best_first

_EXAMPLE: Json = {"query": "Where is Paris?", "documents": ["It rains.", "Paris is in France."]}

router = APIRouter()


class RerankBody(EncodingBody):
    query: str
    documents: list[Any]
    top_n: Annotated[StrictInt, Field(ge=0)] | None = None  # as in vLLM, 0 means all
    return_documents: StrictBool | None = None
    rank_fields: list[str] | None = None
    max_tokens_per_doc: Annotated[StrictInt, Field(ge=1)] | None = None

    def texts(self) -> list[object]:
        if len(self.documents) > MAX_TEXTS:
            raise RequestError(f"documents may hold at most {MAX_TEXTS} texts.", "documents")
        fields = list(dict.fromkeys(self.rank_fields or ["text"]))
        return [_text(index, document, fields) for index, document in enumerate(self.documents)]

    def reply(self, texts: list[object], scores: Floats, tokens: int) -> Json:
        results = []
        for best in best_first(scores, self.top_n or None):
            result: Json = {"index": best.index, "relevance_score": best.score}
            if self.return_documents is not False:
                result["document"] = {"text": texts[best.index]}
            results.append(result)
        return {
            "id": f"rerank-{secrets.token_hex(12)}",
            "results": results,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "meta": {"tokens": {"input_tokens": tokens}},
        }


def _text(index: int, document: object, fields: list[str]) -> object:
    if not isinstance(document, dict):
        return document
    if not all(isinstance(document.get(field), str) for field in fields):
        problem = f"The document at index {index} needs text under: {', '.join(fields):.200}."
        raise RequestError(problem, "documents")
    return "\n".join(document[field] for field in fields)


@router.post("/rerank", include_in_schema=False)
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/v1/rerank", openapi_extra=describe_body(RerankBody, _EXAMPLE))
async def rerank(request: Request) -> Response:
    """Scores each document for the query, and lists the best first."""
    body = await read_body(request, RerankBody)
    texts = body.texts()
    limits, account = PairLimits(body.max_tokens, body.max_tokens_per_doc), account_of(request)

    def start(service: BaseService) -> Encoding:
        return service.rerank(body.query, texts, limits=limits, account=account)

    return await encode(request, "rerank", start, partial(body.reply, texts))
