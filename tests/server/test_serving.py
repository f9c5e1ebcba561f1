"""The server under load, with clients that leave, and from start to stop."""

import contextlib
import json
import logging
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from firstword.server import delivery
from support.checkpoints import SMOL
from support.commands import assert_short_error, firstword
from support.logits import FOREIGN_TEXT, random_tokens
from support.serving import serving, serving_process
from support.waiting import hook_steps, wait_until

pytestmark = pytest.mark.slow

PATH = "/v1/completions"
ENDLESS = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True}


def mixed_request(server, index):
    """(token ids, log-probabilities) of one of 16 requests, half of which share a prefix."""
    settings = {
        "temperature": 0 if index % 3 == 0 else 0.9,
        "seed": index,
        "max_tokens": 40,
        "presence_penalty": index % 2 * 0.5,
        "stream": index % 4 < 2,
        "extra_body": {"return_token_ids": True, "min_tokens": 30},
    }
    if index % 2:
        system = {"role": "system", "content": FOREIGN_TEXT[:300]}
        user = {"role": "user", "content": f"Tell me about the number {index}."}
        reply = server.chat([system, user], logprobs=True, top_logprobs=2, **settings)
    else:
        reply = server.complete(
            FOREIGN_TEXT[100 * index :][: 20 + 20 * index], logprobs=2, **settings
        )
    choices = [part.choices[0] for part in (reply if settings["stream"] else [reply])]
    tokens = [token for choice in choices for token in getattr(choice, "token_ids", ())]
    return tokens, [choice.logprobs for choice in choices if choice.logprobs]


@pytest.fixture(scope="module")
def alone():
    with serving(SMOL, prefix_cache=False) as server:
        return [mixed_request(server, index) for index in range(16)]


@pytest.mark.parametrize(
    "options", [{}, {"prefix_cache": False}, {"kv_memory": "256tokens"}], ids=str
)
def test_sixteen_at_once_equal_each_alone(alone, options):
    with serving(SMOL, **options) as server, ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda index: mixed_request(server, index), range(16))) == alone
        assert (server.metric("preemptions_total") > 0) == ("kv_memory" in options)
        assert (server.metric("prefix_hit_tokens_total") > 0) == ("prefix_cache" not in options)
        assert server.metric("generated_tokens_total") == sum(len(ids) for ids, _ in alone)
        assert server.metric("steps_total") < server.metric("generated_tokens_total")
        for name in ("ttft", "tpot", "queue", "latency"):
            wait_until(lambda name=name: server.metric(f"{name}_seconds_count") == 16)
        assert server.metric("kv_used_bytes") == server.metric("requests_running") == 0


@contextlib.contextmanager
def stepping(engine):
    """Holds each step until the test lets it go."""
    permits = threading.Semaphore(0)

    def held(plan):
        assert permits.acquire(timeout=60)

    try:
        with pytest.MonkeyPatch.context() as monkeypatch:
            hook_steps(monkeypatch, engine, held)
            yield permits.release
    finally:
        permits.release()


@pytest.fixture
def server(tiny_llama):
    with serving(tiny_llama, {"max_queue": 3}) as endpoint:
        yield endpoint


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("phase", "steps"), [("prefill", 1), ("decode", 6)])
def test_a_client_that_leaves_costs_no_more_steps(server, stream, phase, steps, caplog):
    caplog.set_level(logging.INFO, "firstword")
    engine = server.engine
    with stepping(engine) as allow:
        connection = server.send(PATH, ENDLESS | {"prompt": random_tokens(900), "stream": stream})
        allow(steps)
        wait_until(lambda: engine.counters.steps == steps)
        assert (engine.counters.generated_tokens > 0) == (phase == "decode")
        connection.close()
        wait_until(lambda: "client left" in caplog.text)
    wait_until(lambda: not engine.jobs)
    assert engine.counters.steps <= steps + 1 and server.metric("kv_used_bytes") == 0
    retry = server.complete(random_tokens(900), max_tokens=1)
    assert retry.usage.prompt_tokens_details.cached_tokens >= 256


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_leavers_make_room(server, stream, caplog):
    caplog.set_level(logging.INFO, "firstword")
    with stepping(server.engine):
        first = server.send(PATH, {"prompt": [5], "max_tokens": 1})
        wait_until(lambda: server.metric("requests_running") == 1)
        queued = [server.send(PATH, ENDLESS | {"stream": stream}) for _ in range(3)]
        wait_until(lambda: server.metric("requests_waiting") == 3)
        with pytest.raises(openai.RateLimitError) as caught:
            server.complete("the", stream=stream)
        assert caught.value.response.headers["Retry-After"] == "1"
        assert server.fetch("/health").status == 200
        for connection in queued:
            connection.close()
        wait_until(lambda: caplog.text.count("client left") == 3)
    assert first.getresponse().status == 200
    assert server.complete("the", max_tokens=1).choices
    assert server.engine.counters.steps == 2 and server.engine.counters.aborted == 3


def test_chats_are_unharmed_when_the_one_computing_their_prefix_leaves(tiny_llama, server):
    def chat(question):
        system = {"role": "system", "content": "abc " * 200}
        messages = [system, {"role": "user", "content": question}]
        return {"messages": messages, "seed": 1, "max_tokens": 20, "logprobs": True}

    with stepping(server.engine) as allow:
        leaver = server.send("/v1/chat/completions", chat("a"))
        wait_until(lambda: server.engine.jobs)
        others = [server.send("/v1/chat/completions", chat(question)) for question in "bc"]
        wait_until(lambda: server.metric("requests_waiting") == 2)
        allow()
        leaver.close()
        wait_until(lambda: server.metric("steps_total") == 1)
        wait_until(lambda: 'status="499"' in server.fetch("/metrics").text)
    for connection, question in zip(others, "bc", strict=True):
        with serving(tiny_llama) as fresh:
            expected = json.loads(fresh.fetch("/v1/chat/completions", chat(question)).text)
        assert json.load(connection.getresponse())["choices"] == expected["choices"]
    assert server.engine.counters.aborted == 1


def test_a_stream_is_kept_alive_during_prefill(server, monkeypatch):
    monkeypatch.setattr(delivery, "KEEP_ALIVE_S", 0.01)
    with stepping(server.engine):
        response = server.send(PATH, {"prompt": "the", "stream": True}).getresponse()
        assert response.readline() == b": keep-alive\n"
    assert response.read().endswith(b"data: [DONE]\n\n")


def test_a_reader_that_never_reads_stalls_nobody(server):
    body = ENDLESS | {"max_tokens": 1000, "n": 16, "logprobs": 20, "stream": True}  # about 15 MB
    with contextlib.closing(server.send(PATH, body)) as connection:
        wait_until(lambda: server.engine.counters.generated_tokens == 16_000)
        assert server.complete("the", max_tokens=1).choices
        assert connection.getresponse().read().endswith(b"data: [DONE]\n\n")


def test_a_dead_engine_shows_in_open_streams_and_ends_the_server(server):
    server.engine.scheduler.schedule = None
    with pytest.raises(openai.APIError, match="engine stopped"):
        list(server.complete("the", stream=True))
    wait_until(lambda: server.failure)
    assert "engine stopped" in str(server.failure)


def test_the_port_answers_while_the_model_loads(tiny_llama):
    may_load = threading.Event()
    with serving(tiny_llama, may_load=may_load) as server:
        assert (server.fetch("/live").status, server.fetch("/health").status) == (200, 503)
        assert server.fetch(PATH, {"prompt": "the"}).status == 503
        may_load.set()
        wait_until(lambda: server.fetch("/health").status == 200)


def test_api_key_and_cors(tiny_llama, server):
    page = "http://page.example"
    preflight = {"method": "OPTIONS", "Origin": page, "Access-Control-Request-Method": "POST"}
    allowed = "Access-Control-Allow-Origin"
    assert server.fetch(PATH, **preflight).getheader(allowed) is None
    with serving(tiny_llama, {"api_key": "secret", "cors_origins": (page,)}) as guarded:
        assert guarded.fetch(PATH, **preflight).getheader(allowed) == page
        assert guarded.fetch("/live", Origin="http://other.example").getheader(allowed) is None
        assert guarded.fetch("/live").status == guarded.fetch("/health").status == 200
        for path in ("/metrics", "/v1/models", "/tokenizer_info", "/openapi.json"):
            assert guarded.fetch(path, Authorization="Bearer sécret").status == 401
            assert guarded.fetch(path, Authorization="Bearer secret").status == 200
        with pytest.raises(openai.AuthenticationError):
            guarded.complete("the")


def test_a_keyless_server_refuses_foreign_pages(tiny_llama):
    body, page = {"prompt": "a", "max_tokens": 1}, "http://page.example"
    with serving(tiny_llama, {"cors_origins": ("https://friend.example",)}) as server:
        for headers in [
            {"Origin": page},
            {"Origin": page, "Host": "page.example"},
            {"Origin": "http://localhost.page.example", "Host": "localhost.page.example"},
            {"Origin": "http://localhost:3000"},
            {"Origin": "null"},
        ]:
            response = server.fetch(PATH, body, **headers)
            assert response.status == 403 and "--cors-origin" in response.text
        assert server.engine.counters.steps == 0
        for headers in [
            {},
            {"Host": "proxy.example"},
            {"Origin": server.url},
            {"Origin": "http://localhost:9000", "Host": "localhost:9000"},  # through a tunnel
            {"Origin": "https://friend.example"},
        ]:
            assert server.fetch(PATH, body, **headers).status == 200
    for settings in ({"api_key": "secret"}, {"cors_origins": ("*",)}):
        with serving(tiny_llama, settings) as server:
            response = server.fetch(PATH, body, Origin=page, Authorization="Bearer secret")
            assert response.status == 200


def test_sigterm_drains_and_the_log_has_no_text():
    with serving_process(SMOL) as server:
        assert server.url.startswith("http://127.0.0.1:")
        server.fetch("/a%0Aforged?q=confidential")
        stream = server.complete(
            "confidential", stream=True, max_tokens=400, extra_body={"ignore_eos": True}
        )
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.fetch("/health").status == 503)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
        log = server.log()
    assert log.count("POST /v1/completions 200") == 1 and "400 generated" in log
    assert "confidential" not in log and "\nforged" not in log and "Traceback" not in log


def test_the_drain_has_a_deadline():
    with serving_process(SMOL, "--drain-timeout=0.2") as server:
        stream = server.complete(
            "Hi", stream=True, max_tokens=8000, extra_body={"ignore_eos": True}
        )
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)
        assert server.process.wait(60) == 0


def test_start_up_mistakes(tiny_llama):
    assert_short_error(firstword("serve", "./nowhere", "--port=0"), "nowhere")
    assert_short_error(firstword("serve", tiny_llama, "--port=0", "--api-key="), "api-key")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_short_error(firstword("serve", tiny_llama, "--port", port), str(port), "--port")
