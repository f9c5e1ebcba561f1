"""Ollama's API: chat, generation, embeddings and the list of models.

`routes` has the endpoints that run a model, `bodies` parses their requests and `replies` shapes the
answers. `listing` describes the models. It may import the server's plumbing, `service` and `text`.
"""

from firstword.server.api import BEARER, Api
from firstword.server.apis.ollama import errors, listing, routes

OLLAMA = Api(
    routers=(routes.router, listing.router),
    credential=BEARER,
    error_model=errors.OllamaFailure,
    error_body=errors.error_body,
)
