"""Vectors and rerank scores equal those of sentence-transformers."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

from firstword import LLM, SamplingParams
from firstword.checkpoint.pipeline import QWEN3_RERANKER_FRAME
from support.checkpoints import copy_of, edit_json
from support.encoders import (
    EMBEDDERS,
    ENCODERS,
    RERANKER,
    TEXTS,
    assert_same_vectors,
    cosines,
    local,
    our_scores,
    our_vectors,
    save_embedder,
    save_reranker,
    save_transformer,
    scores_in_order,
    their_scores,
    their_vectors,
)

QUERY = "Which city is the capital of Japan?"


@pytest.mark.slow
@pytest.mark.parametrize("model", EMBEDDERS)
def test_a_real_embedding_model(model):
    expected = their_vectors(local(model))
    assert_same_vectors(our_vectors(model), expected)
    assert cosines(our_vectors(model, weights="auto"), expected).mean() > 0.999


@pytest.mark.slow
def test_the_real_reranker():
    documents = [*TEXTS, "Tokyo is the capital of Japan.", "Kyoto was once the capital."]
    expected = their_scores(local(RERANKER), QUERY, documents)
    assert_allclose(our_scores(RERANKER, QUERY, documents), expected, atol=5e-3)
    with LLM(RERANKER) as llm:
        assert cosines(scores_in_order(llm.rerank(QUERY, documents)), expected) > 0.999
        assert [each.index for each in llm.rerank(QUERY, documents, top_n=2)] == [6, 7]


@pytest.mark.parametrize("family", ENCODERS)
def test_a_tiny_embedding_model(embedder_of, family):
    model = embedder_of(family)
    expected = their_vectors(model)
    assert_same_vectors(our_vectors(model), expected)
    assert_same_vectors(our_vectors(model, backend="reference"), expected)
    assert cosines(our_vectors(model, weights="q4"), expected).mean() > 0.9


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in ENCODERS if family != "gemma3_text"),
        ("modernbert", {"classifier_pooling": "mean", "classifier_bias": True, "norm_bias": True}),
    ],
)
def test_a_tiny_reranker(tmp_path, family, settings):
    model = save_reranker(family, tmp_path, **settings)
    documents = [text or "x" for text in TEXTS]
    expected = their_scores(model, QUERY, documents)
    assert_allclose(our_scores(model, QUERY, documents), expected, atol=2e-3)


@pytest.mark.parametrize("pooling", ["mean", "cls"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_dense_layers_and_prompts(tmp_path, pooling, include_prompt):
    model = save_embedder(
        "bert",
        tmp_path,
        pooling=pooling,
        dense=[
            {"in_features": 72, "out_features": 50},
            {"in_features": 50, "out_features": 21, "bias": False, "activation_function": None},
        ],
        include_prompt=include_prompt,
        prompts={"query": "find the text: ", "document": "a text: "},
        default_prompt_name="document",
    )
    for name in (None, "query"):
        expected = their_vectors(model, prompt_name=name)
        assert_same_vectors(our_vectors(model, prompt_name=name), expected)


@pytest.mark.parametrize(
    ("family", "filename", "change"),
    [
        ("qwen3", "config.json", {"is_causal": False}),
        ("bert", "config_sentence_transformers.json", {"truncate_dim": 16}),
        ("bert", "tokenizer_config.json", {"truncation_side": "left"}),
        (
            "bert",
            "tokenizer_config.json",
            {"tokenizer_class": "BertTokenizer", "do_lower_case": False},
        ),
        ("bert", "sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 9}}}),
    ],
)
def test_a_saved_setting_is_followed(embedder_of, tmp_path, family, filename, change):
    model = copy_of(embedder_of(family), tmp_path)
    edit_json(model / filename, **change)
    ours = our_vectors(model)
    assert cosines(ours, their_vectors(model)).min() > 0.99999
    assert not np.array_equal(ours, our_vectors(embedder_of(family)))


def test_a_prompt_of_the_very_name_wins_over_an_alias(embedder_of, tmp_path):
    model = copy_of(embedder_of("bert"), tmp_path)
    edit_json(model / "config_sentence_transformers.json", prompts={"query": "q ", "passage": "p "})
    for name, prefix in {"passage": "p ", "search_query": "q ", "document": ""}.items():
        assert_array_equal(our_vectors(model, ["on"], name), our_vectors(model, [prefix + "on"]))


def test_an_embedding_model_with_an_output_layer_generates_too(embedder_of, tmp_path):
    model = copy_of(embedder_of("qwen3"), tmp_path)
    save_transformer("qwen3", model, "AutoModelForCausalLM", tie_word_embeddings=False)
    with LLM(model, weights="full") as llm:
        [result] = llm.generate("the", SamplingParams(max_tokens=3, ignore_eos=True))
        assert len(result.token_ids) == 3
        assert_same_vectors(llm.embed(TEXTS, truncate=True), their_vectors(model))


def test_a_language_model_loads_despite_a_damaged_list_of_modules(tiny_llama, tmp_path):
    (copy_of(tiny_llama, tmp_path) / "modules.json").write_text("{")
    with LLM(tmp_path / "model") as llm:
        assert llm.generate("the", SamplingParams(max_tokens=1))[0].token_ids


def test_texts_may_go_through_the_chat_template(embedder_of, tmp_path):
    model = copy_of(embedder_of("qwen3"), tmp_path)
    template = "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}</s>{% endfor %}"
    (model / "chat_template.jinja").write_text(template)
    path = model / "sentence_bert_config.json"
    modalities = json.loads(path.read_text())["modality_config"]
    edit_json(
        path, modality_config=modalities | {"message": modalities["text"] | {"format": "flat"}}
    )
    edit_json(model / "config_sentence_transformers.json", prompts={"query": "find it"})
    for name in (None, "query"):
        expected = their_vectors(model, prompt_name=name)
        assert_same_vectors(our_vectors(model, prompt_name=name), expected)


def test_the_published_spellings(embedder_of, tmp_path):
    """Nomic's and ModernBERT's configs predate the keys that transformers saves."""
    nomic = copy_of(embedder_of("nomic_bert"), tmp_path / "nomic")
    older = {"n_embd": 72, "n_layer": 2, "n_head": 3, "n_inner": 150, "n_positions": 8192}
    older |= {"rotary_emb_base": 1000, "activation_function": "swiglu", "prenorm": False}
    older |= {"model_type": "nomic_bert", "vocab_size": 301, "layer_norm_epsilon": 1e-12}
    (nomic / "config.json").write_text(json.dumps(older | {"rotary_emb_fraction": 1.0}))
    assert_array_equal(our_vectors(nomic), our_vectors(embedder_of("nomic_bert")))

    modern = copy_of(embedder_of("modernbert"), tmp_path / "modern")
    bases = {"global_rope_theta": 80000.0, "local_rope_theta": 500.0}
    dropped = "rope_parameters", "layer_types"
    edit_json(modern / "config.json", dropped, global_attn_every_n_layers=2, **bases)
    assert_same_vectors(our_vectors(modern), their_vectors(modern))


def test_the_names_of_the_first_bert(embedder_of, tmp_path):
    model = copy_of(embedder_of("bert"), tmp_path)
    tensors = {
        "bert."
        + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for name, values in load_file(model / "model.safetensors").items()
    }
    save_file(
        tensors | {"cls.predictions.bias": np.zeros(3, np.float32)}, model / "model.safetensors"
    )
    assert_array_equal(our_vectors(model), our_vectors(embedder_of("bert")))


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """A language model that reranks by its probability of "yes" against "no"."""
    folder = tmp_path_factory.mktemp("judge") / "Qwen3-Reranker-tiny"
    save_transformer("qwen3", folder, "AutoModelForCausalLM", max_position_embeddings=900)
    saved = json.loads((folder / "tokenizer.json").read_text())
    vocab = saved["model"]["vocab"]
    vocab |= {"yes": len(vocab), "no": len(vocab) + 1}
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return folder


def test_a_judge_scores_as_its_model_card_does(judge):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(judge)
    model, documents = transformers.AutoModelForCausalLM.from_pretrained(judge), TEXTS[:5]
    before, between, after = QWEN3_RERANKER_FRAME
    expected = []
    for document in documents:
        text = before + QUERY + between + document + after
        ids = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
        with torch.no_grad():
            logits = model(ids).logits[0, -1, tokenizer.convert_tokens_to_ids(["no", "yes"])]
        expected.append(logits.softmax(0)[1].item())
    with LLM(judge, weights="full") as llm:
        scores = scores_in_order(llm.rerank(QUERY, documents))
        assert_allclose(scores, expected, atol=2e-3)
        assert llm.rerank(QUERY, []) == []
        assert (
            len(llm.generate("the", SamplingParams(max_tokens=3, ignore_eos=True))[0].token_ids)
            == 3
        )
    assert_array_equal(our_scores(judge, QUERY, documents, prefix_cache=False), scores)


def test_a_judge_saved_by_sentence_transformers(judge, tmp_path):
    from sentence_transformers import CrossEncoder

    source = copy_of(judge, tmp_path)
    (source / "chat_template.jinja").write_text(
        "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}{% endfor %}</s>the"
    )
    settings = {"prompts": {"query": "judge it"}, "default_prompt_name": "query"}
    CrossEncoder(str(source), **settings).save(str(tmp_path / "saved"), create_model_card=False)
    expected = their_scores(tmp_path / "saved", QUERY)
    assert_allclose(our_scores(tmp_path / "saved", QUERY), expected, atol=2e-3)
