"""Budgets for reasoning, answers that a client has begun, and filling in the middle."""

import json

import pytest

from firstword import LLM, RequestError, SamplingParams
from firstword.text.infill import Infill
from support.acting import ALL_MARKERS, TOOLS, save_byte_actor, saying
from support.logits import drawn_logits

pytestmark = pytest.mark.slow

HI = {"role": "user", "content": "Hi"}
CHAT = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content|trim }};{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt }}"
)
ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
# A template, what the model writes to open its thought, and what comes between that and content.
THINKERS = {
    "chosen": ("{# <think> <tool_call> #}" + CHAT, "<think>", "\n</think>"),
    "opened": (CHAT + "{{ '<think>\n' if add_generation_prompt }}", "", "\n</think>"),
    "mistral": ("{# [THINK] #}" + CHAT, "[THINK]", "[/THINK]"),
    "harmony": (f"{{# {ANALYSIS} #}}" + CHAT, ANALYSIS, NEXT + FINAL),
}
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>", "<|repo_name|>"]


@pytest.fixture(scope="module", params=[ALL_MARKERS, ()], ids=["control tokens", "plain text"])
def actor(request, tmp_path_factory):
    return save_byte_actor(tmp_path_factory.mktemp("actor"), request.param)


def open_llm(actor, template, **options):
    (actor / "given.jinja").write_text(template)
    return LLM(actor, chat_template=actor / "given.jinja", threads=1, **options)


def act(llm, text, chat=(HI,), **settings):
    with saying(llm._service.tokenizer, text):
        return llm.chat(list(chat), SamplingParams(**{"max_tokens": 200, "seed": 0} | settings))


def prompt_of(llm, result):
    return llm._service.tokenizer.decode(result.prompt_token_ids)


@pytest.mark.parametrize("name", THINKERS)
def test_a_thought_is_closed_when_its_budget_is_used(actor, name):
    template, opener, closer = THINKERS[name]
    with open_llm(actor, template) as llm:
        # The model wants to go on thinking at just the tokens where the closer is forced.
        forced = closer.removesuffix(FINAL)
        filler = "x" * len(llm._service.tokenizer.encode(forced, add_special_tokens=False))
        text = f"{opener}12345{filler}{closer.removeprefix(forced)}yes"
        for constraint in {}, {"choice": ["yes", "no"]}, {"tools": TOOLS}:
            result = act(llm, text, reasoning_budget=5, **constraint)
            assert (result.reasoning, result.text, result.finish_reason) == ("12345", "yes", "stop")
        for effort, max_tokens in ("low", 200), ("medium", 100):
            result = act(llm, opener + "y" * 200, reasoning_effort=effort, max_tokens=max_tokens)
            assert result.reasoning == "y" * 50
        assert act(llm, opener + "😀" * 9, reasoning_budget=5, max_tokens=60).reasoning == "😀😀"
        assert act(llm, opener + "x" * 9, reasoning_budget=0, max_tokens=60).reasoning == ""
        result = act(llm, f"{opener}12{closer}yes", reasoning_budget=60)
        assert (result.reasoning, result.text) == ("12", "yes")


def test_a_budget_changes_no_logits_and_is_the_same_with_drafts(actor):
    def answer(llm, **settings):
        with drawn_logits() as logits:
            params = SamplingParams(max_tokens=40, seed=1, ignore_eos=True, **settings)
            return llm.chat([HI], params).token_ids, dict(logits)

    with open_llm(actor, THINKERS["opened"][0], draft="off") as llm:
        assert answer(llm, reasoning_budget=99) == answer(llm)
        closed = answer(llm, reasoning_budget=9)
        assert "</think>" in llm._service.tokenizer.decode(closed[0])
    with open_llm(actor, THINKERS["opened"][0], draft=actor) as llm:
        assert answer(llm, reasoning_budget=9) == closed


@pytest.mark.parametrize("name", THINKERS)
def test_content_and_reasoning_can_be_continued(actor, name):
    template, opener, closer = THINKERS[name]

    def continued(text, settings=None, **message):
        chat = [HI, {"role": "assistant", **message}]
        return act(llm, text, chat, continue_final_message=True, **settings or {})

    with open_llm(actor, template) as llm:
        result = continued(" is 4.", content="It </s> ")
        assert prompt_of(llm, result) == "<user>Hi;<assistant>It </s>"
        assert (result.reasoning, result.text) == ("", " is 4.")
        assert 2 not in result.prompt_token_ids
        for message in {"reasoning_content": "Let"}, {"content": f"{opener or '<think>'}Let"}:
            result = continued(f" me see.{closer}4", **message)
            assert prompt_of(llm, result).replace("\n", "").endswith(f"{opener or '<think>'}Let")
            assert (result.reasoning, result.text) == (" me see.", "4")
        schema = {"properties": {"a": {"const": 1}}, "required": ["a"], "type": "object"}
        result = continued('": 1}', {"schema": schema}, content='{"a')
        assert json.loads('{"a' + result.text) == {"a": 1}
        with pytest.raises(RequestError, match="cannot be continued"):
            continued("", {"schema": schema}, content="Sure")
        with pytest.raises(RequestError, match="cannot be continued"):
            continued("", tool_calls=[{"function": {"name": "now"}}])
        with pytest.raises(RequestError, match="needs chat messages"):
            llm.generate("Hi", SamplingParams(continue_final_message=True))


def test_what_ended_an_answer(actor):
    with open_llm(actor, CHAT) as llm:
        result = act(llm, "one two three", stop=["three", " tw"])
        assert (result.text, result.stop_string) == ("one", " tw")
        result = act(llm, "one two", stop_token_ids=llm._service.tokenizer.encode("w"))
        assert (result.text, result.stop_string, result.finish_reason) == ("one t", None, "stop")
        with pytest.raises(RequestError, match="stop_token_ids"):
            act(llm, "", stop_token_ids=[320])


@pytest.mark.parametrize("control", [True, False])
def test_filling_in_the_middle(tmp_path, control):
    with LLM(save_byte_actor(tmp_path, FIM, control), threads=1) as llm:
        tokenizer = llm._service.tokenizer
        with saying(tokenizer, "b<|file_sep|>more"):
            [result] = llm.generate("a<|fim_middle|>", SamplingParams(suffix="c"))
        assert (
            prompt_of(llm, result) == "<|fim_prefix|>a<|fim_middle|><|fim_suffix|>c<|fim_middle|>"
        )
        assert result.prompt_token_ids.count(tokenizer.id_of_text("<|fim_middle|>")) == 1
        assert (result.text, result.finish_reason) == ("b", "stop")
        [result] = llm.generate(Infill("a", "c", [("x.py", "X")]), SamplingParams(max_tokens=0))
        context = "<|repo_name|>project\n<|file_sep|>x.py\nX<|file_sep|>current\n<|fim_prefix|>a"
        assert prompt_of(llm, result).startswith(context)
        with pytest.raises(RequestError, match="suffix needs a prompt of text"):
            llm.generate([5, 6], SamplingParams(suffix="c"))


def test_a_model_without_markers_cannot_fill_in(actor):
    with LLM(actor, threads=1) as llm, pytest.raises(RequestError, match="cannot fill in") as error:
        llm.generate("a", SamplingParams(suffix="c"))
    assert error.value.param == "suffix"
