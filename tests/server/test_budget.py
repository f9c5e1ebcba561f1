"""No client can hold the server's memory, threads or connections at the cost of the others."""

import contextlib
import json
import resource
import select
import socket
import threading
import time
from types import SimpleNamespace
from urllib.parse import urlsplit
from uuid import uuid4

import pytest

from firstword.errors import QueueFullError
from firstword.server import connection, delivery
from firstword.server.json_text import to_json, to_json_parts
from firstword.service.budget import Account, Budget, TooLargeError
from firstword.structured import grammars
from support.commands import assert_short_error, firstword
from support.serving import serving, serving_process
from support.waiting import hook_steps, wait_until

pytestmark = pytest.mark.slow

PATH, MIB = "/v1/completions", 1 << 20
SMALL = {"prompt": "a", "max_tokens": 1}
LARGE = {"prompt": "a", "max_tokens": 1000, "n": 64, "logprobs": 20, "ignore_eos": True}
CALL = {"function": {"name": "f", "arguments": json.dumps({"a": [{}] * 10_000})}}


@pytest.fixture(scope="module")
def shared_server(tiny_llama):
    with serving(tiny_llama, {"request_memory_bytes": 32 * MIB, "max_queue": 25}) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    wait_until(lambda: shared_server.state.budget.held_bytes == 0 and not shared_server.engine.jobs)


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def connect(server, data=b""):
            address = "127.0.0.1", urlsplit(server.url).port
            line = stack.enter_context(socket.create_connection(address, timeout=60))
            line.sendall(data)
            return line

        yield connect


def head(length):
    return f"POST {PATH} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n".encode()


def is_dropped(line):
    """Waits for the server's next word, and returns whether it hung up instead."""
    with contextlib.suppress(ConnectionResetError):
        return line.recv(1) == b""
    return True


def test_the_largest_request_is_refused_first_and_newcomers_before_answers():
    budget = Budget(1000)
    large, other, small = Account(budget), Account(budget), Account(budget)
    with pytest.raises(TooLargeError):
        large.charge(501)
    large.charge(500)
    with pytest.raises(QueueFullError):
        other.charge(251)
    other.charge(250)
    large.charge(175, running=True)
    with pytest.raises(QueueFullError):
        large.charge(1, running=True)
    small.charge(30)
    large.close()
    large.charge(100)
    assert budget.held_bytes == 280


def test_unfinished_uploads_count_and_leave_room_for_a_small_request(server, connect):
    lines = [connect(server, head(5 * MIB) + b" " * (4 * MIB)) for _ in range(12)]
    wait_until(lambda: len(select.select(lines, [], [], 0)[0]) >= 5)
    for refused in select.select(lines, [], [], 0)[0]:
        assert refused.recv(12) == b"HTTP/1.1 429"
    assert 16 * MIB < server.state.budget.held_bytes < 32 * MIB
    assert server.fetch(PATH, SMALL).status == 200


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (PATH, SMALL | {"padding": [{}] * 100_000}),
        (PATH, SMALL | {"prompt": [5] * 1000, "n": 16, "echo": True, "logprobs": 20}),
        (PATH, LARGE),
        ("/detokenize", {"tokens": [5] * 500_000}),
        (PATH, SMALL | {"a": '"', "b": "\\", "padding": [{}] * 100_000}),
        ("/v1/chat/completions", {"messages": [{"role": "assistant", "tool_calls": [CALL] * 20}]}),
    ],
    ids=["body", "prompt", "answers", "detokenize", "after escapes", "arguments"],
)
def test_a_request_that_could_never_fit_gets_413(server, path, body):
    response = server.fetch(path, body)
    assert response.status == 413 and "--request-memory" in response.text


@pytest.mark.parametrize("unit", ["{", "[", ",", '"{', '\\"{'])
def test_marks_inside_a_string_are_charged_as_text(server, unit):
    text = unit * 300_000
    assert server.fetch(PATH, SMALL | {"padding": text}).status == 200
    response = server.fetch(PATH, SMALL | {"prompt": text})
    assert response.status == 400 and "maximum context length" in response.text


def test_an_unread_stream_is_ended_and_gives_its_memory_back(server):
    aborted = server.engine.counters.aborted
    with contextlib.closing(server.send(PATH, LARGE | {"stream": True})) as unread:
        response = unread.getresponse()
        wait_until(lambda: server.engine.counters.aborted > aborted and not server.engine.jobs)
        assert server.state.budget.held_bytes < MIB
        *_, error, done, _ = response.read().decode().split("\n\n")
    assert "--request-memory" in error and done == "data: [DONE]"


def test_a_client_that_does_not_read_is_dropped(server, monkeypatch):
    monkeypatch.setattr(connection, "READING_TIMEOUT_S", 0.5)
    with contextlib.closing(server.send(PATH, LARGE | {"stream": True})) as unread:
        assert unread.getresponse().status == 200
        wait_until(lambda: not server.state.open_requests)


def test_silent_and_half_sent_connections_time_out_but_no_others(server, connect, monkeypatch):
    monkeypatch.setattr(connection, "SENDING_TIMEOUT_S", 1.5)
    monkeypatch.setattr(connection, "CHECK_EVERY_S", 0.05)
    live, body = b"GET /live HTTP/1.1\r\nHost: a\r\n\r\n", json.dumps(SMALL).encode()
    may_step = threading.Event()
    hook_steps(monkeypatch, server.engine, lambda plan: may_step.wait(60))
    idle, waiting = connect(server, live), connect(server, head(len(body)) + body)
    steady, trickling = connect(server, head(1_000_000)), connect(server, head(1_000_000))
    silent = [connect(server, data) for data in (b"", b"GET /li", head(9) + b"{")]
    sent = 0
    with contextlib.suppress(ConnectionError):
        while not select.select([trickling], [], [], 0.05)[0]:
            sent += steady.send(b" " * 1000)
            trickling.send(b" ")
    assert all(map(is_dropped, [trickling, *silent]))
    may_step.set()
    steady.sendall(body.rjust(1_000_000 - sent))
    assert steady.recv(12) == waiting.recv(12) == idle.recv(9999)[:12] == b"HTTP/1.1 200"
    idle.sendall(live)
    assert idle.recv(12) == b"HTTP/1.1 200"


def test_silent_connections_cannot_use_up_the_descriptors_or_delay_the_exit(tiny_llama, connect):
    with serving_process(tiny_llama, "--drain-timeout=600") as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (400, 400))
        lines = [connect(server) for _ in range(500)]
        lines[-1].sendall(head(9) + b"{")
        assert server.fetch(PATH, SMALL).status == 200
        assert is_dropped(lines[0]) and not select.select(lines[-1:], [], [], 0)[0]
        server.process.terminate()
        assert server.process.wait(15) == 0


def test_slow_grammars_are_counted_passed_and_given_up(server, monkeypatch):
    may_end, compiled, compile_it = threading.Event(), [], grammars._compile

    def slowly(*arguments):
        compiled.append(arguments)
        assert may_end.wait(60)
        return compile_it(*arguments)

    def send_slow(count):
        return server.send(PATH, SMALL | {"guided_regex": f"a{{{count}}}"})

    monkeypatch.setattr(grammars, "_compile", slowly)
    try:
        leavers = [send_slow(count) for count in range(1, 25)]
        wait_until(lambda: server.metric("requests_waiting") == 24)
        wait_until(lambda: len(compiled) == grammars._THREADS)
        assert server.fetch(PATH, SMALL).status == 200
        stayer = send_slow(25)
        wait_until(lambda: server.metric("requests_waiting") == 25)
        began = time.perf_counter()
        assert server.fetch(PATH, SMALL).status == 429
        for leaver in leavers:
            leaver.close()
        wait_until(lambda: server.metric("requests_waiting") == 1)
        held_s = time.perf_counter() - began
    finally:
        may_end.set()
    with contextlib.closing(stayer):
        assert json.load(stayer.getresponse())["timings"]["queue_s"] > held_s
    assert len(compiled) == grammars._THREADS + 1


@pytest.fixture
def slow_grammars(server, monkeypatch):
    """Connected clients send grammars that each compile only once `may_end` is released."""
    may_end, compile_it, lines = threading.Semaphore(0), grammars._compile, []

    def slowly(tokenizer, lark, client_grammar):
        assert "slow" not in lark or may_end.acquire(timeout=60)
        return compile_it(tokenizer, lark, client_grammar)

    def send(count, **fields):
        for _ in range(count):
            lines.append(server.send(PATH, SMALL | fields | {"guided_regex": f"slow{uuid4()}"}))
        waiting = server.service._preparer.guidance().compiler._waiting
        wait_until(lambda: server.metric("requests_waiting") == len(lines))
        wait_until(lambda: len(waiting) == max(0, len(lines) - grammars._THREADS))

    monkeypatch.setattr(grammars, "_compile", slowly)
    yield SimpleNamespace(send=send, may_end=may_end)
    may_end.release(len(lines))
    for line in lines:
        with contextlib.closing(line):
            assert line.getresponse().status == 200


def test_slow_grammars_of_connected_clients_keep_nobody_waiting(server, slow_grammars):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    chat = {"messages": [{"role": "user", "content": "a"}], "tools": [tool], "max_tokens": 1}
    grammar, large = {"guided_regex": "quick+"}, {"padding": "a" * 200_000}

    def assert_all_are_answered():
        assert server.fetch("/v1/chat/completions", chat).status == 200
        for fields in (grammar, large, grammar | large):
            assert server.fetch(PATH, SMALL | fields).status == 200

    slow_grammars.send(4)
    assert_all_are_answered()  # their grammars are compiled beside the slow ones
    slow_grammars.send(10)
    slow_grammars.send(6, **large)
    assert_all_are_answered()  # every compiling thread is taken, but they need none


def test_a_new_grammar_passes_a_backlog_of_slow_ones(server, slow_grammars):
    slow_grammars.send(20)
    waiting = server.service._preparer.guidance().compiler._waiting
    with contextlib.closing(server.send(PATH, SMALL | {"guided_regex": "new+"})) as newcomer:
        wait_until(lambda: len(waiting) == 21 - grammars._THREADS)
        slow_grammars.may_end.release(2)
        assert newcomer.getresponse().status == 200


@pytest.mark.parametrize("size", ["lots", "512"])
def test_a_budget_that_is_no_size_or_lacks_its_unit_is_refused(tiny_llama, size):
    assert_short_error(
        firstword("serve", tiny_llama, "--port=0", f"--request-memory={size}"), "512MiB"
    )


def test_a_long_reply_is_sent_in_parts_and_says_the_same(server, monkeypatch):
    body = LARGE | {"n": 4, "max_tokens": 20, "seed": 1, "echo": True}
    whole = server.fetch(PATH, body)
    monkeypatch.setattr(delivery, "_PART_CHARS", 1000)
    in_parts = server.fetch(PATH, body)
    assert int(whole.headers["Content-Length"]) == len(whole.text)
    assert in_parts.headers["Transfer-Encoding"] == "chunked"
    assert json.loads(in_parts.text)["choices"] == json.loads(whole.text)["choices"]


def test_the_items_of_a_reply_are_made_only_as_they_are_written():
    made = []
    body = {"a": [], "b": [lambda: made.append(1) or {"c": [lambda: "é"]}] * 3, "d": None}
    parts = to_json_parts(body, least_chars=1)
    first = next(parts)
    assert len(made) == 1
    plain = {"a": [], "b": [{"c": ["é"]}] * 3, "d": None}
    assert first + "".join(parts) == to_json(body) == to_json(plain)
