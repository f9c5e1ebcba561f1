"""Filling in the middle: `suffix` on completions, and /infill as llama.vim calls it."""

import json

import pytest

from support.serving import serving

GAP = "<|fim_prefix|>if a:\n  b<|fim_suffix|>\nc<|fim_middle|>"
PLAIN = {"input_prefix": "if a:\n", "prompt": "  b", "input_suffix": "\nc"}
EDITOR = PLAIN | {
    "input_extra": [{"filename": "x.py", "text": "x = 1\n", "time": [1, 2]}],
    "id_slot": 0,
    "n_predict": 128,
    "n_cmpl": 3,
    "n_indent": 2,
    "stop": [],
    "top_k": 40,
    "top_p": 0.9,
    "stream": False,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60_000,
}
LINES = "()\n  one line\n  and another\nelse:\n  d"


@pytest.fixture(params=["whole", "streamed"])
def infill(request, stage):
    def infill(body):
        response = stage.fetch("/infill", body | {"stream": request.param == "streamed"})
        assert response.status == 200, response.text
        chunks = [json.loads(c.removeprefix("data: ")) for c in response.text.split("\n\n") if c]
        assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
        return chunks[-1] | {"content": "".join(chunk["content"] for chunk in chunks)}

    return infill


def test_a_suffix_on_completions(stage, say, prepared):
    say("()<|file_sep|>more")
    assert stage.complete("if a:\n  b", suffix="\nc").choices[0].text == "()"
    stage.complete("if a:", suffix="", max_tokens=1)
    assert [each.text for each in prepared] == [GAP, "if a:"]


@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({}, LINES, "eos"),
        ({"n_predict": 4}, "()\n ", "limit"),
        ({"stop": ["line"]}, "()\n  one ", "word"),
        ({"n_indent": 2}, "()\n  one line\n  and another\n", "limit"),
        ({"t_max_predict_ms": 1e-6}, "()\n", "limit"),
    ],
)
def test_how_an_answer_ends(infill, say, prepared, fields, content, stop_type):
    say(LINES)
    reply = infill(PLAIN | fields)
    assert (reply["content"], reply["stop_type"], prepared[0].text) == (content, stop_type, GAP)
    assert reply["stopping_word"] == ("line" if stop_type == "word" else "")


def test_an_editor_warms_the_cache_and_then_asks(stage, say):
    say("()")
    files = {"input_extra": [{"filename": "warm.py", "text": "x = 1\n" * 30}]}
    blank = {"input_prefix": "", "input_suffix": "", "prompt": "", "temperature": 0.0}
    warm_up = EDITOR | files | blank | {"n_predict": 0, "samplers": [], "response_fields": [""]}
    assert json.loads(stage.fetch("/infill", warm_up).text) == {}
    wanted = ["content", "timings/cache_n", "timings/prompt_per_second", "truncated"]
    reply = json.loads(stage.fetch("/infill", EDITOR | files | {"response_fields": wanted}).text)
    assert list(reply) == wanted and reply["content"] == "()" and reply["timings/cache_n"] > 180


def test_the_oldest_files_make_room(infill, say, prepared):
    say("()")
    reply = infill(EDITOR | {"input_extra": [{"text": letter * 1200} for letter in "xyz"]})
    assert reply["truncated"] and "zzz" in prepared[0].text and "xxx" not in prepared[0].text


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"input_suffix": None}, "input_suffix"),
        ({"input_extra": [{"filename": "a"}]}, "input_extra"),
        ({"n_predict": -7}, "n_predict"),
        ({"mirostat": 2}, "mirostat"),
        ({"input_prefix": "a" * 3000}, "context"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_get_400(stage, change, named):
    error = json.loads(stage.fetch("/infill", EDITOR | change).text)["error"]
    assert error["code"] == 400 and named in error["message"]


def test_a_model_without_markers_says_so(tiny_llama):
    with serving(tiny_llama) as server:
        response = server.fetch("/infill", EDITOR)
    assert response.status == 400 and "cannot fill in the middle" in response.text
