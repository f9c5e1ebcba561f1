"""Reranking as Cohere and Jina offer it, and as vLLM combines the two.

`routes` has the endpoints with their request and reply. It may import the server's plumbing and
`service`.
"""

from firstword.server.api import BEARER, Api
from firstword.server.apis.cohere import errors, routes

COHERE = Api(
    routers=(routes.router,),
    credential=BEARER,
    error_model=errors.RerankFailure,
    error_body=errors.error_body,
)
