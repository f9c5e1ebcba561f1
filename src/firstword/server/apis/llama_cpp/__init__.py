"""The part of llama.cpp's own API that editors use: /infill.

`routes` has the endpoint, `bodies` parses its request and `replies` shapes the answer. It may
import the server's plumbing, `service` and `text`.
"""

from firstword.server.api import BEARER, Api
from firstword.server.apis.llama_cpp import errors, routes

LLAMA_CPP = Api(
    routers=(routes.router,),
    credential=BEARER,
    error_model=errors.InfillFailure,
    error_body=errors.error_body,
)
