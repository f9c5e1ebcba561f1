"""A client written for the release's server still works."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from release.cases import SETTINGS, prompt_for, settings_for
from release.models import DATA, TEMPLATE
from release.options import THINKING_TEMPLATE, as_variables
from release.shapes import assert_shape
from support.commands import FIRSTWORD, firstword
from support.waiting import wait_until

pytestmark = pytest.mark.slow

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
KEY, ORIGIN = "secret", "http://localhost:3000"
SAMPLING = json.loads((DATA / "sampling.json").read_text())
# With this bias every token is a whole character, so every chunk has text.
SHORT = {"model": "any", "seed": 1, "logit_bias": {"270": 100}, "max_tokens": 4}
FUNCTION = {"name": "now", "description": "Tells the time.", "strict": False}
CALLING = {"seed": 1, "tool_choice": "required", "parallel_tool_calls": False}
YES = {"const": "yes"}


class Server:
    def __init__(self, port):
        self.port = port

    def send(self, path, body=None, method=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        method, data = method or ("POST" if body else "GET"), body and json.dumps(body)
        connection.request(method, path, data, {"Authorization": f"Bearer {KEY}"} | headers)
        return connection

    def fetch(self, *arguments, **headers):
        with contextlib.closing(self.send(*arguments, **headers)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def json(self, path, body=None):
        response = self.fetch(path, body)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def events(self, path, body):
        response = self.fetch(path, body | {"stream": True})
        assert response.headers["Content-Type"].startswith("text/event-stream"), response.text
        data = re.findall("^data: (.*)$", response.text, re.M)
        if path != RESPONSES:
            assert data.pop() == "[DONE]"
        events = list(map(json.loads, data))
        if path == RESPONSES:
            assert re.findall("^event: (.*)$", response.text, re.M) == [e["type"] for e in events]
        return events


@contextlib.contextmanager
def serve(model, folder, *flags, **variables):
    log = folder / "server.log"
    with (
        log.open("w") as stderr,
        subprocess.Popen(
            [*FIRSTWORD, "serve", model, *flags], stderr=stderr, env=os.environ | variables
        ) as process,
    ):
        try:
            wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield Server(int(re.search(r"http://127.0.0.1:(\d+)", log.read_text())[1]))
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def server(model_named, tmp_path_factory):
    flags = "--host=127.0.0.1", "--port=0", f"--api-key={KEY}", f"--cors-origin={ORIGIN}"
    folder = tmp_path_factory.mktemp("server")
    with serve(model_named("llama"), folder, *flags, "--drain-timeout=0") as server:
        yield server


@pytest.fixture(scope="module")
def thinker(model_named, tmp_path_factory):
    """This server reasons, has a short queue, and is configured through variables."""
    folder = tmp_path_factory.mktemp("thinker")
    (folder / "template.jinja").write_text(THINKING_TEMPLATE)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {"host": "127.0.0.1", "port": port, "api_key": KEY, "kv_memory": "1024tokens"}
    variables = as_variables(settings | {"chat_template": folder / "template.jinja"})
    flags = "--max-queue=1", "--drain-timeout=0"
    with serve(model_named("llama"), folder, *flags, **variables) as server:
        assert server.port == port
        yield server


def assert_shapes(server, name, path, body):
    """Checks the whole reply and the streamed one, and returns both."""
    whole = server.json(path, body)
    events = server.events(path, body | {"stream_options": {"include_usage": True}})
    assert_shape(name, whole)
    assert_shape(f"{name}, streamed", events)
    return whole, events


@pytest.mark.parametrize("name", SETTINGS)
def test_sampling_fields_give_the_librarys_tokens(server, name):
    body = settings_for("tiny", name) | {"prompt": prompt_for("tiny"), "return_token_ids": True}
    body.pop("prompt_logprobs", None)
    spellings = {"schema": "json", "regex": "regex", "choice": "choice", "grammar": "grammar"}
    for field in body.keys() & spellings.keys():
        body["structured_outputs"] = {spellings[field]: body.pop(field)}
    choices = server.json(COMPLETIONS, body)["choices"]
    for choice, expected in zip(choices, SAMPLING[f"tiny, {name}"], strict=True):
        for field in ("token_ids", "text", "finish_reason"):
            assert choice[field] == expected[field]


def test_completions(server):
    body = SHORT | {"prompt": "Once", "echo": True, "logprobs": 1, "return_token_ids": True}
    whole, events = assert_shapes(server, "completion", COMPLETIONS, body)
    streamed = "".join(choice["text"] for event in events for choice in event["choices"])
    assert whole["choices"][0]["text"] == streamed == "Oncejjjj"
    for prompts in (["a", "b"], [[5], [6]]):
        choices = server.json(COMPLETIONS, SHORT | {"prompt": prompts, "n": 2})["choices"]
        assert [choice["index"] for choice in choices] == [0, 1, 2, 3]


def test_chat(server):
    body = SHORT | {"messages": HELLO, "logprobs": True, "top_logprobs": 2}
    body |= {"max_completion_tokens": 3, "return_token_ids": True, "unknown_field": 1}
    whole, events = assert_shapes(server, "chat", CHAT, body)
    deltas = [choice["delta"] for event in events for choice in event["choices"]]
    streamed = "".join(delta.get("content", "") for delta in deltas)
    assert whole["choices"][0]["message"]["content"] == streamed == "jjj"


def test_chat_tools(server):
    tools = [{"type": "function", "function": FUNCTION}]
    whole, _ = assert_shapes(
        server, "chat call", CHAT, CALLING | {"messages": HELLO, "tools": tools}
    )
    message = whole["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Noon"}
    body = SHORT | {"messages": [*HELLO, message, result], "tools": tools, "tool_choice": "none"}
    assert server.json(CHAT, body)["choices"][0]["message"]["content"] == "jjjj"


def test_chat_reasoning(thinker):
    body = SHORT | {"messages": HELLO}
    assert_shapes(thinker, "chat reasoning", CHAT, body | {"reasoning_effort": "high"})
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert thinker.json(CHAT, body | off)["choices"][0]["message"]["content"] == "jjjj"


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"response_format": {"type": "text"}, "max_tokens": 2}, "jj"),
        ({"response_format": {"type": "json_object"}, "max_tokens": 1}, "{"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": YES}}}, '"yes"'),
        ({"structured_outputs": {"json_object": True}, "max_tokens": 1}, "{"),
        ({"guided_json": YES}, '"yes"'),
        ({"guided_regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"guided_choice": ["up", "down"]}, "up|down"),
        ({"guided_grammar": 'root ::= "a" | "b"'}, "a|b"),
    ],
)
def test_constraints(server, constraint, pattern):
    reply = server.json(CHAT, SHORT | {"messages": HELLO, "max_tokens": 20} | constraint)
    assert re.fullmatch(pattern, reply["choices"][0]["message"]["content"])


def test_cache_salt(server):
    def cached_tokens(salt):
        reply = server.json(COMPLETIONS, SHORT | {"prompt": [9] * 40, "cache_salt": salt})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached_tokens(salt) for salt in "aab"] == [0, 32, 0]


def test_responses(server):
    body = SHORT | {"input": "Hello", "instructions": "Be kind.", "max_output_tokens": 3}
    body |= {"temperature": 0.5, "top_p": 0.9, "metadata": {"a": "b"}, "top_logprobs": 1}
    whole, events = assert_shapes(server, "response", RESPONSES, body)
    streamed = "".join(e["delta"] for e in events if e["type"] == "response.output_text.delta")
    assert whole["output"][0]["content"][0]["text"] == streamed == "jjj"

    body = {"input": [{"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}]}
    body["text"] = {"format": {"type": "json_schema", "name": "answer", "schema": YES}}
    reply = server.json(RESPONSES, body | {"include": ["message.output_text.logprobs"]})
    [part] = reply["output"][0]["content"]
    assert (reply["status"], part["text"]) == ("completed", '"yes"') and part["logprobs"]


def test_responses_tools(server):
    body = CALLING | {"input": "Hello", "tools": [{"type": "function", **FUNCTION}]}
    [call] = assert_shapes(server, "response call", RESPONSES, body)[0]["output"]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Noon"}
    reply = server.json(RESPONSES, SHORT | {"input": [*HELLO, call, result]})
    assert reply["output"][0]["content"][0]["text"] == "jjjj"


def test_responses_reasoning(thinker):
    body = SHORT | {"input": "Hello", "reasoning": {"effort": "low"}}
    whole, _ = assert_shapes(thinker, "response reasoning", RESPONSES, body)
    body = SHORT | {"input": [*HELLO, *whole["output"], *HELLO], "reasoning": {"effort": "none"}}
    assert [item["type"] for item in thinker.json(RESPONSES, body)["output"]] == ["message"]


def test_tokenizer_routes(server):
    reply = server.json("/tokenize", {"prompt": "the cat"})
    assert_shape("/tokenize", reply)
    bare = server.json("/tokenize", {"prompt": "the cat", "add_special_tokens": False})["tokens"]
    assert reply["tokens"] == [1, *bare]
    assert server.json("/detokenize", {"tokens": bare})["prompt"].strip() == "the cat"
    expected = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    assert expected.items() <= server.json("/tokenizer_info").items()


@pytest.mark.parametrize("path", ["/v1/models", "/v1/models/any/name", "/live", "/health"])
def test_plain_routes(server, path):
    assert_shape(path, server.json(path))


def test_openapi_lists_the_routes(server):
    routes = {CHAT, COMPLETIONS, RESPONSES, "/v1/models", "/tokenize", "/detokenize", "/metrics"}
    assert routes <= server.json("/openapi.json")["paths"].keys()


def test_the_page_and_its_status(server):
    page = server.fetch("/", Authorization="")
    assert page.status == 200 and page.headers["Content-Type"].startswith("text/html")
    for name in ("style.css", "dom.js", "markdown.js", "chat.js", "engine.js", "page.js"):
        assert server.fetch(f"/ui/{name}", Authorization="").status == 200
    server.json(COMPLETIONS, SHORT | {"prompt": "Once"})
    wait_until(lambda: server.json("/ui/status")["answers"])
    # Which findings there are depends on the machine's speed.
    status = server.json("/ui/status")
    assert isinstance(status.pop("findings"), list)
    assert_shape("/ui/status", status)


def test_the_status_has_a_finding_when_the_kv_pool_runs_out(thinker):
    thinker.json(COMPLETIONS, {"prompt": "Once", "n": 4, "max_tokens": 500, "ignore_eos": True})
    wait_until(lambda: thinker.json("/ui/status")["findings"])
    assert_shape("/ui/status, findings", thinker.json("/ui/status")["findings"])


def test_metrics(server):
    server.json(COMPLETIONS, SHORT | {"prompt": "Once"})
    wait_until(lambda: 'finish_reason="length"' in server.fetch("/metrics").text)
    families = text_string_to_metric_families(server.fetch("/metrics").text)
    found = {
        f"{family.type} {sample.name}": dict.fromkeys(sample.labels)
        for family in families
        for sample in family.samples
        if sample.name.startswith("firstword_") and not sample.name.endswith("_created")
    }
    assert_shape("/metrics", found)


ERRORS = {
    "out of range": (400, CHAT, {"messages": HELLO, "top_p": 2}),
    "wrong type": (400, CHAT, {"messages": HELLO, "n": "many"}),
    "no prompt": (400, COMPLETIONS, {"model": "any"}),
    "too long": (400, COMPLETIONS, {"prompt": [5] * 2000, "stream": True}),
    "bad constraint": (400, CHAT, {"messages": HELLO, "guided_regex": "("}),
    "no such route": (404, "/no/such/route", None),
    "wrong method": (405, CHAT, None),
    "too large": (413, COMPLETIONS, {"prompt": "," * 1_000_001}),
}


@pytest.mark.parametrize("name", ERRORS)
def test_errors(server, name):
    status, path, body = ERRORS[name]
    response = server.fetch(path, body)
    assert response.status == status
    assert_shape(f"error, {name}", json.loads(response.text))


def test_an_unsupported_field_is_named(server):
    response = server.fetch(CHAT, {"messages": HELLO, "web_search_options": {"a": 1}})
    assert response.status == 400
    assert_shape("error, unsupported", json.loads(response.text))


def test_api_key_and_cors(server, thinker):
    for each in (server, thinker):
        response = each.fetch("/v1/models", Authorization="Bearer wrong")
        assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert_shape("error, wrong key", json.loads(response.text))
        assert each.fetch("/health", Authorization="").status == 200
    assert server.fetch("/live", Origin=ORIGIN).headers["Access-Control-Allow-Origin"] == ORIGIN


def test_a_full_queue(thinker):
    # The KV pool holds only one of these answers at a time.
    long = {"prompt": [5] * 500, "n": 128, "max_tokens": 500, "ignore_eos": True}
    with contextlib.closing(thinker.send(COMPLETIONS, long)):
        wait_until(lambda: thinker.json("/ui/status")["waiting"] > 1)
        response = thinker.fetch(COMPLETIONS, {"prompt": "Once"})
    wait_until(lambda: not thinker.json("/ui/status")["waiting"])
    assert response.status == 429 and response.headers["Retry-After"]
    assert_shape("error, full queue", json.loads(response.text))


@pytest.mark.parametrize("load", ["users", "rate"])
def test_bench_loads_the_server(server, load, tmp_path):
    flags = [f"--url=http://127.0.0.1:{server.port}", f"--api-key={KEY}", "--requests=2"]
    flags += ["--prompt-tokens=4", "--output-tokens=4", "--max-ttft=60000", "--max-tpot=60000"]
    if load == "users":
        flags += ["--users=2", f"--plot={tmp_path / 'load.png'}"]
    else:
        flags += ["any", "--rate=100", "--chat", "--shared-prefix=4"]
    done = firstword("bench", *flags, "--json")
    assert done.returncode == 0, done.stderr
    assert_shape(f"bench --url --{load}", json.loads(done.stdout))
    assert (tmp_path / "load.png").exists() == (load == "users")
