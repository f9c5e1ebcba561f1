"""An encoder's files give the same vectors in every form, or an error that names the cause."""

import json

import gguf
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

from firstword import LLM, ModelError, OptionError
from support.checkpoints import copy_of, edit_json
from support.encoders import (
    MINI,
    assert_same_vectors,
    local,
    our_scores,
    our_vectors,
    save_embedder,
    save_reranker,
    word_pieces,
)

ARCHITECTURES = {"bert": "bert", "nomic_bert": "nomic-bert", "modernbert": "modern-bert"}


def as_gguf(folder, path, pooling):
    """benchmarks/gguf_encoders.py puts such models through llama.cpp's own converter."""
    config = json.loads((folder / "config.json").read_text())
    architecture, layers = ARCHITECTURES[config["model_type"]], config["num_hidden_layers"]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config.get("layer_norm_eps") or config["norm_eps"])
    writer.add_causal_attention(False)
    if pooling:
        writer.add_pooling_type(gguf.PoolingType[pooling])
    if "local_attention" in config:
        writer.add_sliding_window(config["local_attention"])
    marked = [x if x[0] == "[" else x[2:] if x[0] == "#" else f"▁{x}" for x in word_pieces()]
    writer.add_tokenizer_model("bert")
    writer.add_token_list(marked)
    writer.add_token_types([3 if token[0] == "[" else 1 for token in marked])
    writer.add_unk_token_id(0)
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, layers)
    for name, values in load_file(folder / "model.safetensors").items():
        name = name.removeprefix("bert.").removeprefix("model.")
        name = name.replace("classifier.", "classifier.out_proj.")
        if not name.startswith("pooler."):
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("family", "pooling"), [("bert", "CLS"), ("nomic_bert", "MEAN"), ("modernbert", "CLS")]
)
def test_a_gguf_file_gives_the_vectors_of_its_original(embedder_of, tmp_path, family, pooling):
    path = as_gguf(embedder_of(family), tmp_path / "model.gguf", pooling)
    assert_same_vectors(our_vectors(path, max_context=300), our_vectors(embedder_of(family)))


def test_a_gguf_reranker_needs_its_whole_head(tmp_path):
    modern = save_reranker("modernbert", tmp_path / "modern", classifier_pooling="mean")
    path = as_gguf(modern, tmp_path / "modern.gguf", None)
    assert_allclose(our_scores(path, "the", max_context=300), our_scores(modern, "the"), atol=1e-5)
    path = as_gguf(save_reranker("bert", tmp_path / "bert"), tmp_path / "bert.gguf", None)
    with pytest.raises(ModelError, match="lacks a layer of its reranking head"):
        LLM(path)


def test_a_list_of_tokens_does_for_a_tokenizer(tmp_path):
    model = copy_of(local(MINI), tmp_path)
    (model / "tokenizer.json").unlink()
    text = (model / "vocab.txt").read_bytes()
    (model / "vocab.txt").write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    assert_array_equal(our_vectors(model, weights="q8"), our_vectors(MINI, weights="q8"))


def modules(*kinds):
    folders = {"Transformer": "", "Pooling": "1_Pooling", "Outside": "../other"}
    return [{"type": f"x.{kind}", "path": folders.get(kind, kind)} for kind in kinds]


@pytest.mark.parametrize(
    ("filename", "change", "message"),
    [
        ("modules.json", {"a": 1}, "must list modules"),
        ("modules.json", modules("Transformer", "Outside"), "outside the model's folder"),
        ("modules.json", modules("Transformer", "Pooling", "LayerNorm"), "'LayerNorm'"),
        ("modules.json", modules("Transformer", "Pooling", "Normalize", "Dense"), "'Normalize'"),
        ("modules.json", modules("Transformer", "SpladePooling"), "'SpladePooling'"),
        ("modules.json", modules("Transformer", "Pooling", "Dense"), "no Dense/config.json"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "'weightedmean'"),
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "max"]}, "is not supported"),
        ("config_sentence_transformers.json", {"prompts": ["a"]}, "prompts must map"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "no prompt has"),
        ("sentence_bert_config.json", {"max_seq_length": -3}, "max_seq_length is -3"),
        ("config.json", {"position_embedding_type": "alibi"}, "'alibi' is not supported"),
        ("config.json", {"num_hidden_layers": 1}, "has no place for"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(embedder_of, tmp_path, filename, change, message):
    model = copy_of(embedder_of("bert"), tmp_path)
    if filename == "modules.json":
        (model / filename).write_text(json.dumps(change))
    else:
        edit_json(model / filename, **change)
    with pytest.raises(ModelError, match=message):
        LLM(model)


def test_a_dense_layer_must_fit_and_a_classifier_is_no_reranker(tmp_path):
    model = save_embedder("bert", tmp_path, dense=[{"in_features": 70, "out_features": 8}])
    with pytest.raises(ModelError, match="takes 70 numbers, but would get 72"):
        LLM(model)
    model = save_reranker("bert", tmp_path / "classifier")
    edit_json(model / "config.json", id2label={"0": "good", "1": "bad"})
    with pytest.raises(ModelError, match="a classifier with 2 labels"):
        LLM(model)


def test_the_fingerprint_tells_apart_whatever_changes_the_vectors(embedder_of, tmp_path):
    def fingerprint(model, **options):
        with LLM(model, **options) as llm:
            return llm.fingerprint

    original, model = embedder_of("bert"), copy_of(embedder_of("bert"), tmp_path)
    usual = fingerprint(original)
    assert usual == fingerprint(model, threads=1, kv_cache="q8", max_context=40)
    edit_json(model / "1_Pooling/config.json", pooling_mode="mean")
    assert len({usual, fingerprint(model), fingerprint(original, weights="full")}) == 3


def test_options_that_an_encoder_cannot_follow_are_refused(embedder_of):
    with pytest.raises(OptionError, match="runs in one process"):
        LLM(embedder_of("bert"), tensor_parallel=2)
    with pytest.raises(OptionError, match="the model's limit is 302"):
        LLM(embedder_of("bert"), max_context=400)
