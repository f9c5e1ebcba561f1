"""Anthropic's Messages API, as a translation onto the path that chat completions take.

`routes` has the endpoints, `bodies` reads a request's settings, `conversation` reads its messages,
and `replies` shapes the answer. It may import the server's plumbing, `service` and `text`.
"""

from firstword.server.api import Api, Credential, usual_keys
from firstword.server.apis.anthropic import errors, routes

ANTHROPIC = Api(
    routers=(routes.router,),
    credential=Credential(usual_keys, usage="x-api-key: KEY", challenge="Bearer"),
    error_model=errors.MessagesFailure,
    error_body=errors.error_body,
)
