import contextlib
from types import SimpleNamespace

import anthropic
import pytest

from support.acting import MARKERS, save_byte_actor, saying
from support.serving import serving

FIM_MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
TEMPLATE = (
    "{% if tools %}tools: {{ tools|tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function|tojson }}</tool_call>"
    "{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    """Serves a scripted model with one token a byte, which knows tools, thinking and infill."""
    folder = tmp_path_factory.mktemp("stage")
    (folder / "template").write_text(TEMPLATE)
    model = save_byte_actor(folder / "model", [*MARKERS, *FIM_MARKERS])
    with serving(model, chat_template=folder / "template", max_context=2048) as endpoint:
        endpoint.anthropic = anthropic.Anthropic(base_url=endpoint.url, api_key="-", max_retries=0)
        yield endpoint


@pytest.fixture
def say(stage):
    """Sets the text of the stage's answers, until it is called again."""
    with contextlib.ExitStack() as script:

        def say(text):
            script.close()
            script.enter_context(saying(stage.service.tokenizer, text))

        yield say


@pytest.fixture
def prepared(stage, monkeypatch):
    """Lists the `text` and the `params` of each prompt that the stage prepares."""
    seen, prepare, tokenizer = [], stage.service.prepare, stage.service.tokenizer

    def watching(*arguments):
        requests = prepare(*arguments)
        for request in requests:
            text = b"".join(map(tokenizer.token_bytes, request.tokens)).decode()
            seen.append(SimpleNamespace(text=text, params=request.params))
        return requests

    monkeypatch.setattr(stage.service, "prepare", watching)
    return seen
