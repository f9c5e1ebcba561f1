"""A program written for the release's Python library still runs."""

import asyncio
import dataclasses
import importlib.util
import json
import logging

import pydantic
import pytest

import firstword
from firstword import (
    LLM,
    AsyncLLM,
    EngineError,
    FirstwordError,
    Logprob,
    ModelError,
    OptionError,
    Piece,
    RequestError,
    Result,
    SamplingParams,
    Timings,
    ToolCall,
)
from release.cases import sampled
from release.options import ENGINE_OPTIONS, THINKING_TEMPLATE, as_variables, every_option
from release.shapes import assert_shape
from support.commands import require

HELLO = [{"role": "user", "content": "Hello"}]
SEEDED = SamplingParams(seed=1, max_tokens=6)
DEFAULTS = {
    **dict.fromkeys(["max_tokens", "temperature", "top_k", "top_p", "min_p", "seed"]),
    **dict.fromkeys(["repetition_penalty", "logprobs", "prompt_logprobs", "cache_salt"]),
    **dict.fromkeys(["schema", "regex", "choice", "grammar"]),
    **dict.fromkeys(["reasoning_effort", "chat_template_kwargs"]),
    "min_tokens": 0,
    "n": 1,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "logit_bias": {},
    "stop": (),
    "ignore_eos": False,
    "tools": (),
    "tool_choice": "auto",
    "parallel_tool_calls": True,
}
# The fields in the order in which each constructor takes them.
FIELDS = {
    Logprob: "token_id logprob top",
    Timings: "queue_s prefill_s ttft_s tpot_s total_s drafted_tokens accepted_tokens",
    ToolCall: "index id name arguments",
    Result: "text token_ids prompt_token_ids finish_reason timings choice cached_tokens logprobs "
    "prompt_logprobs reasoning reasoning_tokens tool_calls",
}


@pytest.fixture(scope="module")
def llm(model_named):
    with LLM(model=model_named("llama")) as llm:
        yield llm


def test_exported_names():
    names = "LLM AsyncLLM EngineError FirstwordError Logprob ModelError OptionError Piece "
    names += "RequestError Result SamplingParams Timings ToolCall"
    assert set(names.split()) <= set(firstword.__all__)
    assert isinstance(firstword.__version__, str)


def test_sampling_defaults():
    for params in (SamplingParams(), SamplingParams(**DEFAULTS)):
        assert {name: getattr(params, name) for name in DEFAULTS} == DEFAULTS
    assert dataclasses.replace(SEEDED, n=2) == SamplingParams(seed=1, max_tokens=6, n=2)


@pytest.mark.parametrize("kind", FIELDS)
def test_records_are_built_by_position_and_by_keyword(kind):
    values = {name: index for index, name in enumerate(FIELDS[kind].split())}
    assert kind(*values.values()) == kind(**values)
    assert values.items() <= dataclasses.asdict(kind(**values)).items()


def test_a_piece_is_a_string():
    piece = Piece(text="a", choice=1, token_ids=[5])
    assert (piece + "b", piece.text, piece.choice, piece.token_ids) == ("ab", "a", 1, [5])
    plain = Piece("a")
    assert (plain.choice, plain.token_ids, plain.reasoning, plain.tool_calls) == (0, [], "", ())
    assert plain.logprobs is plain.prompt_token_ids is plain.prompt_logprobs is plain.result is None


def test_generate_takes_text_token_ids_and_chats(llm):
    params = dataclasses.replace(SEEDED, logprobs=2, prompt_logprobs=1)
    [result] = llm.generate(prompts="Once", params=params)
    assert_shape("library result", json.loads(json.dumps(dataclasses.asdict(result))))
    assert isinstance(result, Result) and isinstance(result.timings, Timings)
    assert isinstance(result.logprobs[0], Logprob) and result.prompt_logprobs[0] is None

    several = llm.generate(["Once", result.prompt_token_ids, HELLO], [SEEDED] * 3)
    chat = llm.chat(messages=HELLO, params=SEEDED)
    assert [r.token_ids for r in several] == [result.token_ids, result.token_ids, chat.token_ids]
    assert [r.choice for r in several] == [0, 1, 2]


def test_params_may_be_left_out(llm):
    assert 0 < len(llm.generate("Once")[0].token_ids) <= 16
    assert 0 < len(list(llm.stream("Once"))[-1].result.token_ids) <= 16
    assert llm.chat(HELLO).finish_reason in ("stop", "length")
    assert len(llm.generate("Once", SamplingParams(ignore_eos=True))[0].token_ids) == 16


def test_message_roles_and_text_parts(llm):
    def prompt_of(role, content):
        return llm.chat([{"role": role, "content": content}, *HELLO], SEEDED).prompt_token_ids

    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "kind."}]
    assert prompt_of("developer", parts) == prompt_of("system", "Be kind.")


def test_stream(llm):
    params = dataclasses.replace(SEEDED, logprobs=1, prompt_logprobs=0)
    pieces, [whole] = list(llm.stream(prompt="Once", params=params)), llm.generate("Once", params)
    assert all(isinstance(piece, Piece) for piece in pieces)
    assert "".join(pieces) == whole.text == pieces[-1].result.text
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    assert [entry for piece in pieces for entry in piece.logprobs] == whole.logprobs
    assert pieces[0].prompt_token_ids == whole.prompt_token_ids
    assert pieces[0].prompt_logprobs == whole.prompt_logprobs
    llm.stream("Once").close()


def test_async_llm(llm, model_named):
    async def answers():
        async with AsyncLLM(model=model_named("llama"), threads=1) as other:
            [generated] = await other.generate(prompts=[HELLO], params=SEEDED)
            chat = await other.chat(messages=HELLO, params=SEEDED)
            pieces = [piece async for piece in other.stream(prompt=HELLO, params=SEEDED)]
            return [generated.text, chat.text, "".join(pieces)]

    assert asyncio.run(answers()) == [llm.chat(HELLO, SEEDED).text] * 3
    with AsyncLLM(model_named("llama")) as other:
        assert asyncio.run(other.generate("Once"))[0].token_ids
    other.close()


def test_cache_salt(llm):
    def cached_tokens(salt):
        params = SamplingParams(max_tokens=1, cache_salt=salt)
        return llm.generate(list(range(10, 50)), params)[0].cached_tokens

    assert [cached_tokens(salt) for salt in "aab"] == [0, 32, 0]


def test_a_schema_is_a_class_a_mapping_or_text(llm):
    class Answer(pydantic.BaseModel):
        ok: bool

    for schema in (Answer, Answer.model_json_schema(), json.dumps(Answer.model_json_schema())):
        result = llm.chat(HELLO, SamplingParams(schema=schema, seed=1))
        assert json.loads(result.text) in ({"ok": True}, {"ok": False})


@pytest.mark.parametrize(
    "choice", ["required", "now", {"type": "function", "function": {"name": "now"}}]
)
def test_tool_calls(llm, choice):
    tools = [{"type": "function", "function": {"name": "now"}}]
    params = SamplingParams(tools=tools, tool_choice=choice, parallel_tool_calls=False, seed=1)
    pieces = list(llm.stream(HELLO, params))
    [call] = pieces[-1].result.tool_calls
    assert isinstance(call, ToolCall) and pieces[-1].result.finish_reason == "tool_calls"
    assert (call.index, call.name, json.loads(call.arguments)) == (0, "now", {}) and call.id
    assert "".join(c.arguments for piece in pieces for c in piece.tool_calls) == call.arguments


def test_reasoning(model_named, tmp_path):
    (tmp_path / "template.jinja").write_text(THINKING_TEMPLATE)
    with LLM(model_named("llama"), chat_template=tmp_path / "template.jinja") as llm:

        def ask(**settings):
            return llm.chat(HELLO, dataclasses.replace(SEEDED, **settings))

        for effort in (None, "low", "medium", "high", "xhigh", "max"):
            result = ask(reasoning_effort=effort)
            assert result.reasoning and not result.text and result.reasoning_tokens == 6
        assert "".join(piece.reasoning for piece in llm.stream(HELLO, SEEDED)) == result.reasoning
        for effort in ("none", "minimal"):
            assert not ask(reasoning_effort=effort).reasoning
        assert not ask(chat_template_kwargs={"enable_thinking": False}).reasoning


def test_errors(model_named, tmp_path):
    for kind in (OptionError, ModelError, RequestError, EngineError):
        assert issubclass(kind, FirstwordError)
    assert issubclass(OptionError, ValueError) and issubclass(RequestError, ValueError)
    error = RequestError(message="Wrong.", param="n", code="bad")
    assert (str(error), error.param, error.code) == ("Wrong.", "n", "bad")
    assert RequestError("Wrong.").param is RequestError("Wrong.").code is None

    with pytest.raises(OptionError):
        LLM(model_named("llama"), no_such_option=1)
    with pytest.raises(ModelError):
        LLM(tmp_path)
    with pytest.raises(RequestError) as raised:
        SamplingParams(top_p=2)
    assert raised.value.param == "top_p"
    closed = LLM(model_named("llama"))
    closed.close()
    with pytest.raises(EngineError):
        closed.generate("Once")


@pytest.mark.parametrize("spelling", ["keywords", "variables"])
def test_every_engine_option_at_once(spelling, model_named, tmp_path, monkeypatch):
    options = every_option(tmp_path, draft=model_named("qwen2"))
    if spelling == "variables":
        for name, value in as_variables(options).items():
            monkeypatch.setenv(name, value)
        options = {}
    with LLM(model_named("llama"), **options) as llm:
        params = SamplingParams(seed=1, ignore_eos=True)
        first, second = llm.chat(HELLO, params), llm.chat(HELLO, params)
    assert len(first.prompt_token_ids) + len(first.token_ids) == ENGINE_OPTIONS["max_context"]
    assert first.token_ids == second.token_ids and second.cached_tokens == 0
    assert first.text and not first.reasoning
    assert any((tmp_path / "cache").iterdir())


# Any text is a possible path or revision, so these options have no malformed value.
_FREE_TEXT = {"calibration", "chat_template", "cache_dir", "draft", "revision"}


@pytest.mark.parametrize("name", [name for name in ENGINE_OPTIONS if name not in _FREE_TEXT])
def test_each_variable_is_read(name, model_named, monkeypatch):
    monkeypatch.setenv(f"FIRSTWORD_{name.upper()}", "?")
    with pytest.raises(OptionError, match=f"FIRSTWORD_{name.upper()}"):
        LLM(model_named("llama"))


@pytest.mark.parametrize("name", ["calibration", "chat_template", "draft"])
def test_each_variable_that_names_a_file_is_read(name, model_named, tmp_path, monkeypatch):
    monkeypatch.setenv(f"FIRSTWORD_{name.upper()}", str(tmp_path / "missing"))
    with pytest.raises(FirstwordError, match="missing"):
        LLM(model_named("llama"), weights="q4")


def test_the_revision_variable_is_read(monkeypatch):
    monkeypatch.setenv("FIRSTWORD_REVISION", "no-such-branch")
    with pytest.raises(ModelError):
        LLM("HuggingFaceTB/SmolLM2-135M-Instruct")


def test_a_keyword_comes_before_the_negative_variable(model_named, monkeypatch):
    monkeypatch.setenv("FIRSTWORD_NO_PREFIX_CACHE", "1")
    for options, cached_tokens in (({}, 0), ({"prefix_cache": True}, 32)):
        with LLM(model_named("llama"), **options) as llm:
            results = [llm.generate(list(range(10, 50)), SEEDED)[0] for _ in range(2)]
        assert results[1].cached_tokens == cached_tokens


@pytest.mark.parametrize("size", ["64MiB", "0.1GB", "4096tokens", 50_000_000])
def test_kv_memory_units(size, llm, model_named):
    with LLM(model_named("llama"), kv_memory=size, tpot_target="20ms") as other:
        assert other.chat(HELLO, SEEDED).token_ids == llm.chat(HELLO, SEEDED).token_ids


def test_notices_go_to_the_firstword_logger(model_named, caplog):
    with caplog.at_level(logging.INFO, "firstword"):
        LLM(model_named("llama"), kv_memory="256tokens").close()  # this lowers the context limit
    assert any(record.name.partition(".")[0] == "firstword" for record in caplog.records)


def test_the_reference_backend_gives_the_same_greedy_tokens(model_named):
    """It does not promise bit-identical logits, so only tokens with a clear lead are compared."""
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=2)
    with LLM(model_named("llama"), weights="full") as llm:
        [native] = llm.generate("Once", params)
    assert all(entry.top[0][1] - entry.top[1][1] > 0.02 for entry in native.logprobs)
    with LLM(model_named("llama"), weights="full", backend="reference") as llm:
        assert llm.generate("Once", params)[0].token_ids == native.token_ids


@pytest.mark.parametrize(
    "layout",
    [
        {"tensor_parallel": 2},
        {"pipeline_parallel": 2, "hosts": ["127.0.0.1"]},
        {"replicas": 2, "prefill_replicas": 1},
    ],
    ids="+".join,
)
@pytest.mark.slow
def test_several_processes_sample_as_one_does(layout, llm, model_named):
    require(importlib.util.find_spec("mpi4py"), "mpi4py")
    with LLM(model_named("llama"), threads=1, **layout) as other:
        assert sampled(other, "tiny") == sampled(llm, "tiny")
