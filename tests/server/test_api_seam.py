"""A second API, with a credential, error shape and framing of its own, beside OpenAI's."""

import functools
import json

import pytest
from fastapi import APIRouter, Request
from pydantic import BaseModel

from firstword import SamplingParams
from firstword.server import app, delivery, launch
from firstword.server.api import Api, Credential
from firstword.server.apis import APIS
from firstword.server.bodies import Body, read_body
from firstword.server.generation import generate
from firstword.server.reply import Framing, Reply
from support.serving import serving

KEY = {"X-Key": "secret"}
router = APIRouter()


class CountBody(Body):
    tokens: int


class CountError(BaseModel):
    problem: str


class CountReply(Reply):
    framing = Framing("application/x-ndjson", lambda chunk: json.dumps(chunk) + "\n")

    def whole(self, pieces):
        return self.chunks(pieces[0])[0]

    def chunks(self, piece):
        if piece.result:
            self.results.append(piece.result)
        return [{"count": len(piece.token_ids)}]


@router.post("/count")
async def count(request: Request):
    body = await read_body(request, CountBody)
    params = SamplingParams(max_tokens=body.tokens, ignore_eos=True)
    return await generate(request, [[1, 2, 3]], params, reply=CountReply(1), streamed=True)


COUNTING = Api(
    routers=[router],
    credential=Credential(lambda headers: headers.getlist("x-key"), "X-Key: KEY", "Key"),
    error_model=CountError,
    error_body=lambda failure: {"problem": failure.message},
)


@pytest.fixture(scope="module")
def server(tiny_llama):
    with pytest.MonkeyPatch.context() as patch:
        with_both = functools.partial(app.create_app, apis=[*APIS, COUNTING])
        patch.setattr(launch, "create_app", with_both)
        with serving(tiny_llama, {"api_key": "secret"}) as endpoint:
            yield endpoint


def test_each_api_reads_its_own_credential(server):
    refused = server.fetch("/count", {"tokens": 1}, Authorization="Bearer secret")
    assert refused.status == 401
    assert "X-Key: KEY" in json.loads(refused.text)["problem"]
    assert server.fetch("/v1/models", **KEY).status == 401
    assert server.fetch("/v1/models", Authorization="Bearer secret").status == 200


@pytest.mark.parametrize(("body", "status"), [({"tokens": "many"}, 400), (None, 405)])
def test_errors_have_the_shape_of_the_api_that_owns_the_path(server, body, status):
    response = server.fetch("/count", body, **KEY)
    assert (response.status, list(json.loads(response.text))) == (status, ["problem"])


def test_a_stream_holds_only_what_its_framing_declares(server, monkeypatch):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_S", 0)
    response = server.fetch("/count", {"tokens": 20}, **KEY)
    assert response.headers["content-type"] == "application/x-ndjson; charset=utf-8"
    assert sum(json.loads(line)["count"] for line in response.text.splitlines()) == 20
