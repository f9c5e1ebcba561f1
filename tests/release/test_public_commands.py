"""A script written for the release's command line still runs."""

import json
import re

import pytest

from firstword import LLM, SamplingParams
from release.options import ENGINE_OPTIONS, as_flags, every_option
from release.shapes import assert_shape
from support.commands import firstword

pytestmark = pytest.mark.slow

_SAMPLING = "raw system max-tokens temperature top-p top-k min-p seed stop json"
FLAGS = {
    "run": f"{_SAMPLING} schema input output",
    "serve": "host port api-key cors-origin max-queue drain-timeout",
    "bench": "prompt-tokens output-tokens users depth repeats profile url api-key chat rate "
    "shared-prefix requests max-ttft max-tpot plot json",
    "eval": "text window reference json",
    "plan": "context users prompt-tokens output-tokens hardware bandwidth flops memory json",
    "explain": f"{_SAMPLING} html layer head",
    "pull": "",
    "cache": "cache-dir json",
}
SAMPLING = {"max_tokens": 40, "temperature": 1.5, "top_p": 0.8, "top_k": 30, "seed": 4}


def output_of(*arguments, **settings):
    done = firstword(*arguments, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


def json_of(*arguments, **settings):
    return json.loads(output_of(*arguments, "--json", **settings))


@pytest.fixture(scope="module")
def tiny(model_named):
    return model_named("llama")


def test_version_and_help():
    assert re.fullmatch(r"firstword \d\S+\n", output_of("--version"))
    assert set(FLAGS) <= set(output_of("-h").split())


@pytest.mark.parametrize("command", FLAGS)
def test_each_command_has_its_flags(command):
    expected = {f"--{name}" for name in FLAGS[command].split()}
    if command != "cache":
        expected |= {flag.partition("=")[0] for flag in as_flags(ENGINE_OPTIONS)}
    assert expected <= set(re.findall(r"^\s+(--[a-z-]+)", output_of(command, "--help"), re.M))


def test_run_with_every_engine_option(tiny, model_named, tmp_path):
    options = every_option(tmp_path, draft=model_named("qwen2"))
    flags = [*as_flags(options | SAMPLING), "--system=Be kind.", "--stop=XX", "--stop=YY"]
    answer = json_of("run", tiny, "Hello", *flags)
    assert_shape("run", answer)
    assert any((tmp_path / "cache").iterdir())
    chat = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hello"}]
    with LLM(tiny, **options) as llm:
        assert answer["token_ids"] == llm.chat(chat, SamplingParams(**SAMPLING)).token_ids


def test_run_continues_piped_text_on_the_kernels_that_are_asked_for(tiny):
    settings = {"min_p": 0.3, "seed": 2, "stop": "q"}
    with LLM(tiny) as llm:
        [expected] = llm.generate("Once", SamplingParams(**settings))
    answer = json_of(
        "run", tiny, "-", "--raw", *as_flags(settings), stdin="Once", FIRSTWORD_ISA="scalar"
    )
    assert (answer["text"], answer["token_ids"]) == (expected.text, expected.token_ids)
    assert "FIRSTWORD_ISA" in firstword("run", tiny, "Once", FIRSTWORD_ISA="?").stderr


def test_run_prints_only_the_answer_to_stdout(tiny, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": "yes"}')
    assert output_of("run", tiny, "--schema", tmp_path / "schema.json", stdin="Well?") == '"yes"\n'


def test_run_reports_reasoning(tiny, tmp_path):
    template = every_option(tmp_path, draft="off")["chat_template"]
    flags = f"--chat-template={template}", "--reasoning-effort=high", "--max-tokens=6", "--seed=1"
    assert json_of("run", tiny, "Hello", *flags)["reasoning"]


def test_an_error_goes_to_stderr_with_status_1(tiny):
    done = firstword("run", tiny, "Hello", "--weights=q1")
    assert (done.returncode, done.stdout) == (1, "") and done.stderr.startswith("firstword: ")


def test_bench(tiny):
    sizes = "--prompt-tokens=8,16", "--output-tokens=2", "--users=1,2", "--depth=32", "--repeats=1"
    assert_shape("bench", json_of("bench", tiny, *sizes, "--profile", "--threads=1"))


def test_eval(tiny, tmp_path):
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 3)
    flags = f"--text={tmp_path / 'text.txt'}", "--window=32", f"--reference={tiny}"
    assert_shape("eval", json_of("eval", tiny, *flags, "--weights=q4", "--kv-cache=q8"))


@pytest.mark.parametrize("model", ["llama-3.1-8b", "llama-2-7b"])
def test_plan_for_named_hardware(model):
    load = {"context": 2048, "users": 3, "prompt_tokens": 100, "output_tokens": 20}
    plan = json_of("plan", model, *as_flags(load), "--hardware=h100", "--weights=f16")
    assert_shape("plan", plan)
    assert load.items() <= plan.items()


def test_plan_for_described_hardware(tiny):
    hardware = "--bandwidth=100", "--flops=2", "--memory=16GB"
    plan = json_of("plan", tiny / "config.json", *hardware)
    assert_shape("plan", plan)
    assert plan["memory_bytes"] == 16e9


def test_explain(tiny, tmp_path):
    flags = [*as_flags(SAMPLING | {"max_tokens": 3}), "--min-p=0.01", "--stop=XX", "--system=Hi"]
    page = tmp_path / "page.html"
    report = json_of("explain", tiny, "Hello", *flags, "--layer=1", "--head=2", f"--html={page}")
    assert_shape("explain", report)
    assert "<html" in page.read_text()


def test_pull_and_cache(tiny, tmp_path):
    folder = f"--cache-dir={tmp_path}"
    output_of("pull", tiny, folder)
    entries = json_of("cache", "list", folder)
    assert_shape("cache", entries)
    assert json_of("cache", "clear", entries[0]["model"], folder) == entries
    assert json_of("cache", FIRSTWORD_CACHE_DIR=str(tmp_path)) == []
