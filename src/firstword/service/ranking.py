"""Checks what a caller wants reranked, and orders the scores."""

from decimal import Context, Decimal
from functools import partial
from typing import NamedTuple

from firstword.arrays import Floats
from firstword.errors import RequestError
from firstword.request import RerankResult, check_number, check_text
from firstword.service.budget import Account
from firstword.step import Passage
from firstword.text.passages import PassageBuilder

PASSAGE_BYTES, TOKEN_BYTES = 400, 5  # these are charged to a request's account
_DECIMAL = Context(prec=24)


class PairLimits(NamedTuple):
    """A request may cut its documents shorter than the model's limit does."""

    tokens: int | None = None  # of the query and a document together
    document_tokens: int | None = None


NO_LIMITS = PairLimits()


def token_limit(builder: PassageBuilder, max_tokens: int | None) -> int:
    return min(builder.prompts.max_context, max_tokens or builder.prompts.max_context)


def build_pairs(
    builder: PassageBuilder,
    query: object,
    documents: object,
    limits: PairLimits,
    account: Account,
) -> list[Passage]:
    if not isinstance(query, str):
        raise RequestError("query must be text.", "query")
    if not isinstance(documents, list | tuple):
        raise RequestError("documents must be a list of texts.", "documents")
    check_text(query, "query")
    limit = token_limit(builder, limits.tokens)
    require_room = partial(account.require_room, running=True)
    pairs = []
    for index, document in enumerate(documents):
        account.require_open()
        if not isinstance(document, str):
            raise RequestError(f"The document at index {index} must be text.", "documents")
        check_text(document, f"The document at index {index}")
        pairs.append(
            builder.pair(
                query,
                document,
                limit=limit,
                document_limit=limits.document_tokens or limit,
                require_room=require_room,
            )
        )
        account.charge(PASSAGE_BYTES + TOKEN_BYTES * len(pairs[-1].tokens))
    return pairs


def sigmoid(logit: float) -> float:
    """Computes the sigmoid with `decimal`, whose results do not depend on the machine's libm."""
    return 1 / (1 + float(Decimal(-min(max(logit, -200), 200)).exp(_DECIMAL)))


def check_top_n(top_n: object) -> None:
    if top_n is not None:
        check_number(top_n, "top_n", whole=True, least=1, most=2**63 - 1)


def best_first(scores: Floats, top_n: int | None) -> list[RerankResult]:
    """Returns the best `top_n` documents, or all. Those with equal scores keep their order."""
    results = [RerankResult(index, score) for index, score in enumerate(scores[:, 0].tolist())]
    results.sort(key=lambda result: -result.score)
    return results if top_n is None else results[: int(top_n)]
