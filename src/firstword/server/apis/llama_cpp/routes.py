"""The route /infill. Its name and docstring are published in /openapi.json."""

from dataclasses import replace

from fastapi import APIRouter, Request, Response

from firstword.errors import RequestError
from firstword.server.apis.llama_cpp.bodies import InfillBody
from firstword.server.apis.llama_cpp.replies import InfillReply
from firstword.server.bodies import describe_body, read_body
from firstword.server.generation import generate
from firstword.server.json_text import Json
from firstword.server.models import model_of

_EXAMPLE: Json = {"input_prefix": "def add(a, b):\n", "input_suffix": "\n", "n_predict": 16}

router = APIRouter()


@router.post("/infill", openapi_extra=describe_body(InfillBody, _EXAMPLE, InfillReply.framing))
async def infill(request: Request) -> Response:
    """Writes the text that belongs between a prefix and a suffix."""
    body = await read_body(request, InfillBody)
    prompt, params, truncated = body.infill(), body.params(), False
    while True:
        reply = InfillReply((await model_of(request, "generate")).name, body, truncated)
        try:
            return await generate(
                request, [prompt], params, reply=reply, streamed=bool(body.stream)
            )
        except RequestError as error:
            if error.code != "context_length_exceeded" or not prompt.files:
                raise
        # Editors send other files without knowing the context's size. The older half makes room.
        newer = prompt.files[(len(prompt.files) + 1) // 2 :]
        prompt, truncated = replace(prompt, files=newer), True
