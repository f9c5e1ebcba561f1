"""Generated requests for every route. None may get a server error or break its route's schema."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from firstword.server.apis import APIS
from firstword.server.monitor import routes as monitor_routes
from firstword.server.monitor import web
from firstword.service.offers import Offer
from firstword.service.registry import Registry
from support.adapters import save_adapter
from support.encoders import save_reranker
from support.serving import serving_registry

pytestmark = pytest.mark.slow

MODELS = ["chat", "tuned", "embed", "rerank"]
ALIASES = {"/rerank": "/v1/rerank", "/v2/rerank": "/v1/rerank"}
# These routes read no input, so they are not fuzzed. Those in REFUSING always answer 501.
REFUSING = {f"/api/{x}" for x in ("pull", "push", "copy", "create", "delete", "blobs/{digest}")}
FIXED = REFUSING | web.FILES.keys()


@pytest.fixture(scope="module")
def server(stage, embedder_of, tmp_path_factory):
    """Serves a model for each task, and an adapter."""
    folder, model = tmp_path_factory.mktemp("fuzzed"), stage.service.name
    options = {"chat_template": stage.service.options.chat_template, "max_context": 512}
    options["lora"] = {"tuned": str(save_adapter(model, folder / "tuned"))}
    offers = [
        Offer("chat", model, options | {"threads": 1}),
        Offer("embed", str(embedder_of("bert")), {"threads": 1}),
        Offer("rerank", str(save_reranker("bert", folder / "rerank")), {"threads": 1}),
    ]
    with serving_registry(Registry(offers)) as endpoint:
        yield endpoint


def full_schema(server):
    """Adds the routes that /openapi.json leaves out, and the names that `model` may have."""
    schema = json.loads(server.fetch("/openapi.json").text)
    paths, names = schema["paths"], {"type": "string", "enum": MODELS}
    for alias, path in ALIASES.items():
        paths[alias] = {"post": paths[path]["post"] | {"operationId": alias}}
    paths[web.STATUS_PATH] = {"get": paths["/tokenizer_info"]["get"] | {"operationId": "status"}}
    for path in (web.STATUS_PATH, "/tokenizer_info"):
        paths[path]["get"]["parameters"] = [{"name": "model", "in": "query", "schema": names}]
    paths["/v1/models/{name}"]["get"]["parameters"][0]["schema"] = names
    for path in paths.values():
        if "post" in path:
            body = path["post"]["requestBody"]["content"]["application/json"]["schema"]
            body["properties"]["model"] = names
    return schema


@pytest.mark.parametrize("path", sorted(REFUSING))
def test_a_route_that_would_change_the_models_refuses(server, path):
    assert server.fetch(path.format(digest="a"), {}).status == 501


def test_schemathesis_finds_no_server_error(server, tmp_path):
    schema = full_schema(server)
    routers = [
        *(router for api in APIS for router in api.routers),
        monitor_routes.router,
        web.router,
    ]
    served = {route.path_format for router in routers for route in router.routes}
    assert served - FIXED == schema["paths"].keys()
    (tmp_path / "openapi.json").write_text(json.dumps(schema))
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json"]
    command += ["--url", server.url, "--checks", f"{checks},response_schema_conformance"]
    command += ["--seed", "1", "--max-examples", "40", "--phases", "examples,coverage,fuzzing"]
    command += ["--request-timeout", "60", "--report", "har", "--report-har-path", "sent.har"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
    entries = json.loads((tmp_path / "sent.har").read_text())["log"]["entries"]
    urls = (each["request"]["url"] for each in entries if each["response"]["status"] == 200)
    answered = {url.removeprefix(server.url).partition("?")[0] for url in urls}
    assert {path.replace("{name}", "tuned") for path in schema["paths"]} <= answered
    for model in ("chat", "tuned"):
        assert server.metric("ttft_seconds_count", model=model) > 0


# /openapi.json does not describe the inside of messages and tools, so these bodies reach there.
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTION = {"name": "f", "description": "d", "parameters": PARAMETERS, "strict": True}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TEXT = {"type": "text", "text": "a"}
FORMAT = {"type": "json_schema", "name": "n", "schema": PARAMETERS}
BODIES = {
    "/v1/responses": {
        "max_output_tokens": 1,
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {
                "type": "custom_tool_call",
                "call_id": "2",
                "namespace": "n",
                "name": "c",
                "input": "",
            },
            {"type": "function_call_output", "call_id": "1", "output": "a"},
            {"type": "additional_tools", "tools": [{"type": "web_search"}]},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}]},
            {"type": "web_search", "filters": {}},
        ],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "custom", "namespace": "n", "name": "c"}],
        },
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"verbosity": "low", "format": FORMAT},
    },
    "/v1/chat/completions": {
        "max_tokens": 1,
        "messages": [
            {"role": "user", "name": "n", "content": [TEXT]},
            {"role": "assistant", "reasoning_content": "a", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "a"},
        ],
        "tools": [TOOL],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "chat_template_kwargs": {"enable_thinking": True},
        "logit_bias": {"5": 1},
    },
    "/v1/messages": {
        "max_tokens": 1,
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": TEXT | {"data": "a"}}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "a"},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": []}],
            },
        ],
        "tools": [{"name": "f", "input_schema": PARAMETERS}],
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "output_config": {"effort": "low", "format": FORMAT},
    },
    "/api/chat": {
        "options": {"num_predict": 1, "stop": ["a"], "seed": 1, "top_k": 1, "repeat_last_n": 1},
        "messages": [
            {"role": "user", "content": "a", "images": []},
            {"role": "assistant", "thinking": "a", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "tool_name": "f", "content": "a"},
        ],
        "think": "low",
        "keep_alive": "1h",
    },
    "/infill": {
        "n_predict": 1,
        "input_prefix": "a",
        "input_suffix": "b",
        "input_extra": [{"filename": "f", "text": "a"}],
        "samplers": ["top_k"],
        "t_max_predict_ms": 1,
    },
    "/v1/embeddings": {"input": ["a", [2, 5, 3]], "dimensions": 4, "truncate_prompt_tokens": 8},
    "/v1/rerank": {"query": "a", "documents": ["a", {"text": "b"}], "max_tokens_per_doc": 8},
}
ODD_VALUES = [None, True, -1, 10**30, math.inf, math.nan, "", "\0", [], [[]], {}, {"a": {}}]


def variants(value):
    """Yields copies of a JSON value, each with one part left out or replaced by an odd value."""
    yield from ODD_VALUES
    if isinstance(value, dict):
        for key, part in value.items():
            yield {other: x for other, x in value.items() if other != key}
            yield from (value | {key: changed} for changed in variants(part))
    elif isinstance(value, list):
        for index, part in enumerate(value):
            yield from ([*value[:index], x, *value[index + 1 :]] for x in variants(part))


@pytest.mark.parametrize("path", BODIES)
def test_an_odd_value_anywhere_in_a_body_is_answered_or_refused(server, path, caplog):
    def status(body):
        return server.fetch(path, json.dumps(body).encode()).status

    assert status(BODIES[path]) == 200
    assert [body for body in variants(BODIES[path]) if status(body) not in (200, 400)] == []
    assert "A request failed" not in caplog.text  # a stream has sent its status by then
