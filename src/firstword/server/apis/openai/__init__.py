"""OpenAI's API with vLLM's extensions: chat, completions, responses, models and the tokenizer.

`routes` has the endpoints, `bodies` and `responses_request` parse requests, and `chat`,
`completions` and `responses` shape the replies. It may import the server's plumbing, `service`
and `text`.
"""

from starlette.datastructures import Headers

from firstword.server.api import Api, Credential
from firstword.server.apis.openai import errors, routes, tokenizer_routes


def _bearer_token(headers: Headers) -> str | None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


OPENAI = Api(
    routers=(routes.router, tokenizer_routes.router),
    credential=Credential(_bearer_token, usage="Authorization: Bearer KEY", challenge="Bearer"),
    error_model=errors.Failure,
    error_body=errors.error_body,
)
