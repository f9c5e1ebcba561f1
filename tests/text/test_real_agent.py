"""What agents and editors ask of a real model, Granite 4.0 350M."""

import pytest
import transformers

from firstword import LLM, SamplingParams
from support.checkpoints import GRANITES
from support.tool_tasks import TASKS, run_tasks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def llm():
    with LLM(GRANITES[0], max_context=2048) as granite:
        yield granite


def test_the_grammar_changes_no_valid_answer_and_every_call_fits(llm):
    outcomes = run_tasks(llm, TASKS, max_tokens=120)
    valid = [each for each in outcomes if each.free_calls is not None]
    assert len(outcomes) >= 60 and sum(bool(each.free_calls) for each in valid) >= 35
    assert [each for each in valid if not each.is_unchanged] == []
    assert [each for each in valid if each.served_calls != each.free_calls] == []
    assert [each for each in outcomes if each.served_calls is None] == []


def test_filling_in_the_middle(llm):
    prefix, suffix = "def add(a, b):\n    return ", "\n\nprint(add(1, 2))\n"
    [result] = llm.generate(prefix, SamplingParams(suffix=suffix, temperature=0, max_tokens=30))
    theirs = transformers.AutoTokenizer.from_pretrained(GRANITES[0])
    spelled = f"<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>"
    assert result.prompt_token_ids == theirs(spelled).input_ids
    assert "a + b" in result.text and result.finish_reason == "stop"


def test_an_answer_that_is_continued_goes_on_as_it_would_have(llm):
    chat = [{"role": "user", "content": "Name the planets."}]
    whole, start = (llm.chat(chat, SamplingParams(temperature=0, max_tokens=n)) for n in (12, 4))
    chat.append({"role": "assistant", "content": start.text})
    rest = llm.chat(chat, SamplingParams(temperature=0, max_tokens=8, continue_final_message=True))
    theirs = transformers.AutoTokenizer.from_pretrained(GRANITES[0])
    expected = theirs.apply_chat_template(chat, continue_final_message=True)["input_ids"]
    assert rest.prompt_token_ids == expected
    assert start.text + rest.text == whole.text
