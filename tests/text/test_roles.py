"""Any order of roles works on any template, and no text is lost.

Each template here has the habits of a real one. `benchmarks/roles.py` uses the real ones.
"""

import jinja2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from firstword import LLM, RequestError, SamplingParams
from firstword.text.prompts import Chat, PromptBuilder
from firstword.text.template import ChatTemplate
from support.acting import TOOLS, save_byte_actor
from support.chats import KINDS, chat_of, texts_of

pytestmark = pytest.mark.slow

TURN = "<{{ m.role }}>{{ m.content }}"
CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function|tojson }}{% endfor %}"
LISTED = "{{ tools|tojson if tools else '' }}"
SYSTEM = "{% set s = 1 if messages[0].role == 'system' else 0 %}"


def refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('No.') }}}}{{% endif %}}"


def each(body, messages="messages"):
    return f"{{% for m in {messages} %}}{body}{{% endfor %}}"


ALTERNATING = refuse("m.role != ['user', 'assistant'][loop.index0 % 2]")
TEMPLATES = {
    "qwen3.5": LISTED
    + refuse("not messages|selectattr('role', 'eq', 'user')|list")
    + each(refuse("m.role == 'system' and not loop.first") + TURN + CALLS),
    "gemma 2": each(ALTERNATING + TURN),
    "gemma 3": SYSTEM
    + each(ALTERNATING + "{{ messages[0].content if s and loop.first }}" + TURN, "messages[s:]"),
    "smollm3": SYSTEM
    + "{{ messages[0].content if s }}"
    + each(TURN, "messages if m.role != 'system'"),
    "mistral nemo": f"{{# [TOOL_CALLS] #}}{LISTED}{SYSTEM}"
    + each(ALTERNATING, "messages[s:] if m.role != 'tool' and not m.tool_calls")
    + each(
        "{{ messages[0].content if s and loop.last and m.role == 'user' }}"
        "{{ m.tool_calls|tojson if m.tool_calls else m.content }};",
        "messages[s:]",
    ),
    "llama 3": LISTED
    + '{# <|start_header_id|> "parameters": #}'
    + each(
        refuse("(m.tool_calls or [])|length > 1")
        + "<{{ m.role }}>{{ m.tool_calls|tojson if m.tool_calls else m.content }}"
    ),
    "no empty turns, and the user's last": refuse("messages[-1].role == 'assistant'")
    + each(refuse("m.role == 'assistant' and not m.content") + TURN),
}
USER = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def prompt_of(tmp_path_factory):
    with LLM(save_byte_actor(tmp_path_factory.mktemp("actor"))) as llm:
        tokenizer, builders = llm._service.tokenizer, {}

    def prompt_of(template, chat, context=16384, truncate=False, **settings):
        if (template, context) not in builders:
            made = PromptBuilder(tokenizer, ChatTemplate(template, "a test"), 320, context)
            builders[template, context] = made
        params = SamplingParams(**settings)
        return tokenizer.decode(builders[template, context].encode(Chat(chat, truncate), params)[0])

    return prompt_of


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=60)
@given(kinds=st.lists(st.sampled_from(KINDS), min_size=1, max_size=7), has_tools=st.booleans())
def test_any_order_is_taken_and_no_text_is_lost(prompt_of, name, kinds, has_tools):
    chat = chat_of(kinds)
    prompt = prompt_of(TEMPLATES[name] + "<answer>", chat, tools=TOOLS * has_tools)
    assert [text for text in texts_of(chat) if text not in prompt] == []


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=30)
@given(kinds=st.lists(st.sampled_from(["system", "user", "assistant"]), min_size=1, max_size=4))
def test_a_chat_that_renders_whole_keeps_its_prompt(prompt_of, name, kinds):
    chat = chat_of(kinds)
    try:
        [theirs], _ = render_jinja_template([chat], chat_template=TEMPLATES[name])
    except jinja2.TemplateError:  # the template refuses this order
        return
    if all(text in theirs for text in texts_of(chat)):
        assert prompt_of(TEMPLATES[name], chat) == theirs


def test_a_late_system_message_keeps_its_place(prompt_of):
    chat = chat_of(["system", "developer", "user", "assistant", "system", "user"])
    expected = "<system>text0.\n\ntext1.<user>text2.<assistant>text3.<user>text4.<user>text5."
    assert prompt_of(TEMPLATES["qwen3.5"], chat) == expected


def test_parts_are_joined_and_those_that_clients_replay_are_understood(prompt_of):
    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    replayed = [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "So."}]},
        {"type": "output_text", "text": "Yes"},
        {"type": "tool_use", "id": "1", "name": "now", "input": {}},
    ]
    chat = [
        {"role": "user", "content": parts("Read the file", "notes.txt", " now", "", "\ud83d")},
        {"role": "assistant", "content": replayed},
    ]
    prompt = prompt_of(each("({{ m.reasoning_content }}){{ m.content }}"), chat)
    assert prompt == "()Read the file\nnotes.txt now\n\ufffd(Hm.\nSo.)Yes"


def test_the_model_gets_a_turn_after_text_a_call_and_its_result(prompt_of):
    """Gemma 4's template goes on in the turn of a call, even where it has closed that turn."""
    template = (
        "{# <|tool_call> #}"
        + LISTED
        + each("{{ m.tool_calls|tojson if m.tool_calls }}{{ m.content }}")
        + "{{ '<turn|>\n' if messages[-1].role != 'tool' or messages[-2].content }}"
        "{{ '<|turn>model\n' if add_generation_prompt and messages[-1].role != 'tool' }}"
    )
    assert prompt_of(template, chat_of(["user", "text and call", "tool"])).endswith("model\n")
    assert prompt_of(template, chat_of(["user", "call", "tool"])).endswith("text2.")


@pytest.mark.parametrize(
    ("effort", "level"), [("high", "xhigh"), ("max", "xhigh"), ("low", "low"), ("none", "low")]
)
def test_an_effort_becomes_the_nearest_level_that_the_template_takes(prompt_of, effort, level):
    template = refuse("reasoning_effort|default('low') not in ['xhigh', 'medium', 'low']")
    template += "{{ reasoning_effort }} {{ enable_thinking }}"
    assert prompt_of(template, [USER], reasoning_effort=effort) == f"{level} {effort != 'none'}"


def test_truncation_drops_the_oldest_turns(prompt_of):
    def kept(kinds, context):
        template = each("{{ m.content }}" + "{{ m.tool_calls[0].function.name if m.tool_calls }}")
        return prompt_of(template, chat_of(kinds), context, truncate=True, max_tokens=1)

    chat = ["system", "user", "assistant", "user", "assistant", "user"]
    assert kept(chat, 37) == "text0.text1.text2.text3.text4.text5."
    assert kept(chat, 36) == "text0.text3.text4.text5."
    assert kept(chat, 12) == "text0.text5."
    assert kept(["user", "call", "tool", "call", "tool"], 24) == "text0.call3_0text4."
    with pytest.raises(RequestError, match="This model's maximum context length is 11 "):
        kept(chat, 11)
