"""The tokens that a model's own files forbid are never sampled."""

from unittest import mock

import pytest
import torch

from firstword import LLM, ModelError, SamplingParams
from firstword.speculation.drafter import DraftBudget
from support.checkpoints import VOCAB, copy_of, edit_json, tiny_tokenizer
from support.gguf_files import convert
from support.logits import random_tokens, their_model

pytestmark = pytest.mark.slow

PROMPT = random_tokens(12)
GREEDY = SamplingParams(temperature=0, max_tokens=25)
ODD = list(range(5, VOCAB, 2))


@pytest.fixture
def suppressing(tiny_llama, tmp_path):
    def save(**settings):
        folder = copy_of(tiny_llama, tmp_path)
        edit_json(folder / "generation_config.json", **settings)
        return folder

    return save


def answer(model, params=GREEDY, **options):
    with LLM(model, weights="full", **options) as llm:
        return llm.generate(PROMPT, params)[0]


def test_greedy_answers_equal_those_of_transformers(tiny_llama, suppressing):
    at_start = list(range(4, VOCAB - 9))
    folder = suppressing(suppress_tokens=[*ODD, VOCAB + 7], begin_suppress_tokens=at_start)
    expected = their_model(folder).generate(torch.tensor([PROMPT]), max_new_tokens=25)
    ours = answer(folder).token_ids
    assert ours == expected[0, len(PROMPT) :].tolist() != answer(tiny_llama).token_ids
    assert ours[0] not in at_start and set(ours) & set(at_start)


def test_neither_a_bias_nor_a_draft_brings_them_back(tiny_llama, tmp_path):
    def suppress(writer):
        writer.add_array("tokenizer.ggml.suppress_tokens", ODD)

    path = convert(tiny_llama, tmp_path / "model.gguf", edit=suppress)
    params = SamplingParams(seed=1, max_tokens=40, logit_bias={ODD[3]: 100})
    plain = answer(path, params, draft="off")
    with mock.patch.object(DraftBudget, "is_worth", lambda self, *_: self.rows_left > 0):
        drafted = answer(path, params, draft=tiny_llama)
    assert drafted.token_ids == plain.token_ids and drafted.timings.drafted_tokens > 0
    assert len(plain.token_ids) == 40 and not set(plain.token_ids) & set(ODD)


def test_a_grammar_spells_its_text_with_other_tokens(suppressing):
    banned = [tiny_tokenizer().token_to_id(piece) for piece in ("▁the", "▁t", "he")]
    folder = suppressing(suppress_tokens=banned, begin_suppress_tokens=list(range(4, VOCAB)))
    result = answer(folder, SamplingParams(choice=["a the theme"]))
    assert result.text == "a the theme" and not set(result.token_ids) & set(banned)


def test_a_list_of_something_else_is_refused(suppressing):
    with pytest.raises(ModelError, match=r"generation_config\.json.*list of token ids"):
        LLM(suppressing(suppress_tokens=["<pad>"]))
