"""OpenAI's API with vLLM's extensions: generation, embeddings, models and the tokenizer.

`routes` has the endpoints. `bodies`, `responses_request` and `responses_tools` parse requests, and
`chat`, `completions` and `responses` shape the replies. It may import the server's plumbing,
`service` and `text`.
"""

from firstword.server.api import BEARER, Api
from firstword.server.apis.openai import embeddings, errors, routes, tokenizer_routes

OPENAI = Api(
    routers=(routes.router, embeddings.router, tokenizer_routes.router),
    credential=BEARER,
    error_model=errors.Failure,
    error_body=errors.error_body,
)
