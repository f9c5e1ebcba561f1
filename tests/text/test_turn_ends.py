"""An answer ends where the chat template ends the assistant's turn."""

import re

import pytest

from firstword import LLM, SamplingParams
from firstword.text.template import ChatTemplate
from firstword.text.tokenizer import Tokenizer
from firstword.text.turn_ends import find_turn_ends
from support.acting import saying
from support.checkpoints import copy_of, edit_json, tiny_tokenizer
from support.gguf_files import convert

THOUGHT = "{% if m.thinking %}<|start|>analysis{{ m.thinking }}<|end|>{% endif %}"
CALL = "{% for c in m.tool_calls or [] %}<|start|>{{ c.function.name }}<|call|>{% endfor %}"


def each_message(body, after=""):
    return f"{{% for m in messages %}}{body}{{% endfor %}}{after}"


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    ("source", "ends"),
    [
        (each_message("<|im_start|>{{ m.role }}\n{{ m.content }} <|im_end|>\n"), "<|im_end|>"),
        (each_message("<|user|>{{ m.content }}<|end|>\n", "{{ eos_token }}"), "<|end|>"),
        (each_message("<answer>{{ m.content }}</answer><|eos|>"), "<|eos|>"),
        (each_message("<answer>{{ m.content }}</answer>"), "</answer>"),
        # As in GLM, the next role's token ends the turn.
        (
            each_message(
                "{{ {'user': '<|user|>', 'tool': '<|observation|>'}.get(m.role, '<|assistant|>') }}"
                "\n{{ m.content }}"
            ),
            "<|user|> <|observation|>",
        ),
        # As in gpt-oss, <|end|> closes a message in the middle of an answer.
        (
            each_message(
                THOUGHT + "<|start|>{{ m.content }}"
                "{{ '<|return|>' if loop.last and not m.tool_calls else '<|end|>' }}" + CALL
            ),
            "<|return|> <|call|>",
        ),
        (each_message(THOUGHT + "<|start|>{{ m.content }}<|end|>"), ""),
        (each_message("<|start|>{{ m.content }}<|end|>" + CALL), "<|call|>"),
        (each_message("### {{ m.role }}: {{ m.content }}\n\n"), ""),
        ("{{ raise_exception('No') }}", ""),
    ],
)
def test_the_ends_that_a_template_shows(source, ends, special):
    backend = tiny_tokenizer()
    add = backend.add_special_tokens if special else backend.add_tokens
    add(re.findall(r"<\|\w+\|>", source))
    backend.add_tokens(["<answer>", "</answer>", "\n", "<|eom_id|>"])
    tokenizer = Tokenizer(backend, {"eos_token": "</s>"})
    found = find_turn_ends(ChatTemplate(source, "test"), tokenizer)
    assert {tokenizer.added[token] for token in found.ids} == set(ends.split())
    assert not found.texts


@pytest.mark.slow
def test_a_fine_tune_whose_configs_name_only_the_base_models_eos(tiny_llama, tmp_path):
    folder, template = copy_of(tiny_llama, tmp_path), each_message("{{ m.content }}<|turn|>\n")
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    (tmp_path / "t").write_text(template)
    for model, options in (
        (folder, {}),
        (convert(folder, tmp_path / "model.gguf"), {}),
        (tiny_llama, {"chat_template": tmp_path / "t"}),
    ):
        with LLM(model, **options) as llm, saying(llm._service.tokenizer, "yes<|turn|>more"):
            result = llm.chat([{"role": "user", "content": "hi"}], SamplingParams(max_tokens=20))
        assert (result.text.strip(), result.finish_reason) == ("yes", "stop")
        assert result.token_ids[-1] == 3


@pytest.mark.slow
def test_an_end_that_is_no_token_stops_a_chat_but_not_a_plain_prompt(tiny_llama, tmp_path):
    (tmp_path / "t").write_text(each_message("<|im_start|>{{ m.content }}<|im_end|>\n"))
    chat, params = [{"role": "user", "content": "hi"}], SamplingParams(max_tokens=40, stop="ore")
    with (
        LLM(tiny_llama, chat_template=tmp_path / "t") as llm,
        saying(llm._service.tokenizer, "yes<|im_end|>more"),
    ):
        texts = [result.text.strip() for result in llm.generate([chat, "hi"], params)]
    assert texts == ["yes", "yes<|im_end|>m"]
