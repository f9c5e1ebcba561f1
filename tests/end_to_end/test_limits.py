"""Past a limit comes a clear refusal, within a cap on memory and time."""

import contextlib
import json
import resource
import subprocess
import sys
import threading

import pytest

from firstword import LLM, ModelError, RequestError, SamplingParams
from firstword.text import template
from support.checkpoints import SMOL, save_tiny
from support.memory_limit import memory_limit
from support.serving import serving, serving_process
from support.waiting import wait_until

pytestmark = pytest.mark.slow

HI = [{"role": "user", "content": "Hi"}]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def record(count):
    return {"properties": {f"p{i}": {"type": "string", "maxLength": 9999} for i in range(count)}}


def schema(value):
    return {"messages": HI, "structured_outputs": {"json": value}}


def grammar(**constraint):
    return {"prompt": "a", "structured_outputs": constraint}


@pytest.fixture(scope="module")
def capped():
    """It may grow by 1 GiB and compute for a minute, over all the requests."""
    with serving_process(SMOL, "--kv-memory", "8192tokens") as server:
        server.chat(HI, max_tokens=1)
        with open(f"/proc/{server.process.pid}/status") as status:
            data = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmData"))
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (data + (1 << 30),) * 2)
        resource.prlimit(server.process.pid, resource.RLIMIT_CPU, (60, 60))
        yield server


TOO_LARGE = "16 MiB", "values", "too large"  # the refusals whose status is 413


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (TEXT, lambda: {"prompt": "a" * (17 << 20)}, "16 MiB"),
        (TEXT, lambda: {"prompt": "a " * (7 << 20)}, "maximum context"),
        (TEXT, lambda: {"prompt": "a " * 300_000}, "maximum context"),
        (TEXT, lambda: {"prompt": [1] * 900_000}, "maximum context"),
        (TEXT, lambda: {"prompt": [[]] * 3_000_000}, "values"),
        (TEXT, lambda: b'{"prompt":' + b"[" * 100_000, "recursion"),
        (TEXT, lambda: b'{"seed":' + b"9" * 1_000_000 + b"}", "out of range"),
        (TEXT, lambda: {"prompt": "a", "n": 129}, "128"),
        (TEXT, lambda: {"prompt": ["a"] * 17, "n": 128}, "2048"),
        (TEXT, lambda: {"prompt": [1] * 8000, "n": 128, "echo": True, "logprobs": 20}, "too large"),
        (TEXT, lambda: {"prompt": "a", "stop": ["a"] * 65}, "64"),
        (TEXT, lambda: {"prompt": "a", "stop": "a" * 1025}, "1024"),
        (TEXT, lambda: {"prompt": "a", "logit_bias": dict.fromkeys(range(400_000), 1)}, "at most"),
        (TEXT, lambda: grammar(regex="((a{999}){999}){999}(b|c)*b(b|c){99}" * 999), "in a row"),
        (TEXT, lambda: grammar(grammar="start: " + "(" * 99_999), "cannot be enforced"),
        (TEXT, lambda: grammar(grammar="root ::= " + "(" * 99_999), "cannot be enforced"),
        (TEXT, lambda: grammar(choice=["a"] * 200_000), "at most"),
        (TEXT, lambda: grammar(choice=["a b " * 50_000]), "in a row"),
        (CHAT, lambda: {"messages": HI * 20_001}, "20,000"),
        (
            CHAT,
            lambda: {"messages": [{"role": "user", "content": "<|im_end|>" * 1_500_000}]},
            "maximum",
        ),
        (CHAT, lambda: {"messages": HI, "tools": [{"name": "a"}] * 257}, "256"),
        (CHAT, lambda: schema(record(9000)), "262,144"),
        (CHAT, lambda: schema({"type": "array", "minItems": 10**9}), "10000 at most"),
        (CHAT, lambda: schema({"allOf": [{"anyOf": [record(2), record(3)]}] * 60}), "combinations"),
        (
            "/v1/responses",
            lambda: {"input": [{"role": "system", "content": "a" * 50}] * 150_000},
            "20,000",
        ),
    ],
)
def test_a_request_past_a_limit(capped, path, body, words):
    given = body()
    response = capped.fetch(path, given | {"max_tokens": 2} if isinstance(given, dict) else given)
    assert response.status == (413 if words in TOO_LARGE else 400)
    assert words in json.loads(response.text)["error"]["message"] and len(response.text) < 2000
    assert capped.chat(HI, max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize(
    "body",
    [
        {
            "prompt": [list(range(i, i + 8000)) for i in range(15)],
            "n": 128,
            "repetition_penalty": 2,
        },
        {"prompt": ["a"] * 2048, "logit_bias": dict.fromkeys(range(49152), 1)},
        {"prompt": ["a"] * 2048, "guided_choice": [f"label {i}" for i in range(10_000)]},
    ],
    ids=["penalty", "bias", "grammar"],
)
def test_what_answers_share_is_held_once(capped, body):
    def resident_bytes():
        with open(f"/proc/{capped.process.pid}/statm") as sizes:
            return int(sizes.read().split()[1]) * resource.getpagesize()

    before = resident_bytes()
    with contextlib.closing(capped.send(TEXT, body | {"stream": True})) as connection:
        assert connection.getresponse().status == 200
        # The 256 answers that run have copies of their own, which take about half of this.
        assert resident_bytes() - before < 200 << 20


def test_what_users_really_bring_is_within_the_limits(capped):
    fields = {f"field_{i}": {"type": "string", "description": "Words. " * 9} for i in range(1000)}
    settings = {"n": 16, "stop": [f"s{i}" for i in range(64)], "max_tokens": 1}
    assert capped.chat(HI * 200, logit_bias=dict.fromkeys(range(49152), 1), **settings).choices
    assert capped.fetch(TEXT, grammar(choice=[f"label {i}" for i in range(10_000)])).status == 200
    assert capped.fetch(CHAT, schema({"properties": fields}) | {"max_tokens": 1}).status == 200
    assert capped.fetch("/detokenize", {"tokens": [2644] * 990_000}).text.count(" cat") == 990_000


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "ran for",
        ),
        ("{{ 9 ** (9 ** 9 + messages|length) }}", "ran for"),
        ("{{ messages[0].content * 10**10 }}", "MiB"),
        ("{{ messages[0].content|center(10**10) }}", "MiB"),
        ("{% for a in range(99999) %}{{ messages[0].content * 9999 }}{% endfor %}", "characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% include '/etc/hostname' %}", "no loader"),
        ("{{ raise_exception.__globals__.sys }}", "unsafe"),
    ],
)
def test_a_template_is_bounded(tiny_llama, tmp_path, monkeypatch, source, words):
    monkeypatch.setattr(template, "MAX_CPU_S", 1)
    (tmp_path / "t").write_text(f"{{% if messages[1] %}}a{{% else %}}{source}{{% endif %}}")
    with LLM(tiny_llama, chat_template=tmp_path / "t") as llm:
        with pytest.raises(RequestError, match=words):
            llm.chat(HI)
        assert llm.chat(HI * 2, SamplingParams(max_tokens=1)).token_ids


def test_compiling_a_template_is_bounded(monkeypatch):
    monkeypatch.setattr(template, "MAX_CPU_S", 0.5)
    with pytest.raises(ModelError, match="ran for"):
        template.ChatTemplate("{{ 9 ** (9 ** 9) }}", "model")


def test_streams_go_on_while_a_huge_prompt_is_tokenized(tiny_llama):
    began, may_end = threading.Event(), threading.Event()

    def hold():
        began.set()
        assert may_end.wait(60)

    with serving(tiny_llama) as server:
        server.service.tokenizer._huge_texts.submit(hold)
        huge = server.send(TEXT, {"prompt": "a" * 60_000})
        wait_until(lambda: server.metric("requests_waiting") == 1)
        assert began.wait(60) and list(server.chat(HI, max_tokens=20, stream=True))
        assert server.metric("requests_waiting") == 1
        may_end.set()
        assert huge.getresponse().status == 400


FILLING = """
import re, sys
from firstword import LLM, SamplingParams, hardware
LIMIT = 700 << 20
held = lambda: int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
if sys.argv[2] == "simulated":
    hardware.available_bytes = lambda: LIMIT - held()  # as a cgroup would give it
llm = LLM(sys.argv[1])
pool, seed = llm._service._router.engine.scheduler.caches[0].pool, 0
while pool.num_touched < pool.size:
    prompts = [[4 + seed, 4 + i] * 100 for i in range(16)]
    llm.generate(prompts, SamplingParams(max_tokens=2, logprobs=5, regex="[a-z]+"))
    seed += 1
print(hardware.peak_resident_bytes() / LIMIT)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_full_pool_stays_within_the_memory_limit(tmp_path):
    sizes = {"num_attention_heads": 26, "num_key_value_heads": 26, "head_dim": 256}
    model = save_tiny("llama", tmp_path, **sizes)
    with memory_limit(700 << 20) as prefix:
        command = [sys.executable, "-c", FILLING, model, "real" if prefix else "simulated"]
        assert 0.5 < float(subprocess.check_output([*(prefix or ()), *command])) < 1
