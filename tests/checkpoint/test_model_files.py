import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from firstword import LLM, ModelError
from support.checkpoints import SMOL, copy_of, edit_json, save_tiny
from support.logits import assert_same_bits, mean_kl, our_logits, random_tokens, their_logits
from support.peak_memory import traced_bytes

pytestmark = pytest.mark.slow

TOKENS = random_tokens(10)
DOWN = "model.layers.1.mlp.down_proj.weight"
INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return copy_of(tiny_llama, tmp_path)


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


def assert_refused(model, *words, **options):
    with pytest.raises(ModelError) as caught:
        LLM(model, **options)
    assert all(word in str(caught.value) for word in words), caught.value


def test_tied_embeddings_with_and_without_a_stored_head(tmp_path):
    save_tiny("llama", tmp_path, tie_word_embeddings=True)
    expected = our_logits(tmp_path, TOKENS)
    table = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]
    edit_tensors(tmp_path, {"lm_head.weight": table})
    assert_same_bits(our_logits(tmp_path, TOKENS), expected)
    edit_tensors(tmp_path, {"model.embed_tokens.weight": None})
    assert_same_bits(our_logits(tmp_path, TOKENS), expected)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_stored_head_that_differs_is_used_though_the_config_ties_it(tmp_path, family):
    save_tiny(family, tmp_path, tie_word_embeddings=True)
    tensors, tied = load_file(tmp_path / "model.safetensors"), our_logits(tmp_path, TOKENS)
    table = next(x for name, x in tensors.items() if "embed_tokens" in name or "wte" in name)
    edit_tensors(tmp_path, {"lm_head.weight": table})
    assert_same_bits(our_logits(tmp_path, TOKENS), tied)
    table[-1] *= -3  # as when only a new token's row was trained
    edit_tensors(tmp_path, {"lm_head.weight": table})
    ours, theirs = our_logits(tmp_path, TOKENS, weights="full"), their_logits(tmp_path, TOKENS)
    assert mean_kl(theirs, ours) < 1e-5 < 1e-2 < mean_kl(theirs, tied)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("lm_head.weight", None, "lacks"),
        (DOWN, None, "lacks"),
        (DOWN, np.zeros((150, 78), np.float32), "[150, 78], but the config needs [78, 150]"),
        (DOWN, np.zeros((78, 150), np.int8), "I8"),
        (DOWN, np.full((78, 150), np.nan, np.float32), "NaN"),
        ("model.norm.weight", np.full(78, np.inf, np.float32), "infinite"),
        ("model.layers.2.mlp.down_proj.weight", np.zeros(1, np.float32), "no place"),
    ],
)
@pytest.mark.parametrize("weights", ["full", "q8", "q4"])
def test_wrong_tensors_are_named(folder, name, value, words, weights):
    edit_tensors(folder, {name: value})
    assert_refused(folder, name, words, weights=weights)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:5], "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: LFS, "git lfs pull"),
        (lambda data: b"\n<!DOCTYPE html><html>Sign in</html>", "HTML"),
        (lambda data: b"PK\3\4" + data, "not a safetensors"),
        (lambda data: data.replace(b"[78,150]", b"[78,999]"), "damaged"),
        (lambda data: data.replace(b"data_offsets", b"data_offsetz"), "damaged"),
    ],
)
def test_damaged_weights(folder, damage, cause):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(folder, "model.safetensors", cause)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "generation_config.json"])
@pytest.mark.parametrize("content", [b"", LFS, b"{", b"[]", b"\xff\x01\x02"])
def test_damaged_json(folder, name, content):
    (folder / name).write_bytes(content)
    assert_refused(folder, name)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_missing_files(folder, name):
    (folder / name).unlink()
    assert_refused(folder, f"has no {name}")


@pytest.fixture
def sharded(folder):
    """The tiny model in two shards, of which the second holds DOWN."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shard_of = {name: SHARDS[".layers.1." in name] for name in tensors}
    for shard in SHARDS:
        save_file({k: v for k, v in tensors.items() if shard_of[k] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": shard_of}))
    return folder


def test_the_index_decides_between_two_copies_of_a_tensor(tiny_llama, sharded):
    first, second = (load_file(sharded / shard) for shard in SHARDS)
    save_file(first | {DOWN: -second[DOWN]}, sharded / SHARDS[0])
    save_file(second | {"lm_head.weight": -first["lm_head.weight"]}, sharded / SHARDS[1])
    assert_same_bits(our_logits(sharded, TOKENS), our_logits(tiny_llama, TOKENS))
    shard_of = json.loads((sharded / INDEX).read_text())["weight_map"]
    edit_json(sharded / INDEX, weight_map={k: v for k, v in shard_of.items() if k != DOWN})
    assert_refused(sharded, DOWN, "is also in")
    (sharded / INDEX).unlink()
    assert_refused(sharded, f"need {INDEX}")


def test_what_tools_and_systems_leave_in_a_folder_is_passed_over(tiny_llama, sharded, caplog):
    for name in (
        *(f"._{name}" for name in (*SHARDS, "config.json", "model.safetensors", "model.gguf")),
        *(".DS_Store", "Thumbs.db", "consolidated.safetensors", "model-00001-of-00003.safetensors"),
        *("adapter_config.json", "adapter_model.safetensors", "optimizer.safetensors"),
        *("optimizer.pt", "training_args.bin", "pytorch_model.bin.index.json", "model-Q4_0.gguf"),
        *("original/model.safetensors", "checkpoint-500/model.safetensors"),
    ):
        (sharded / name).parent.mkdir(exist_ok=True)
        (sharded / name).write_bytes(b"\0\5\x16\7")
    assert_same_bits(our_logits(sharded, TOKENS), our_logits(tiny_llama, TOKENS))
    assert "adapter, which is not applied" in caplog.text
    shutil.copy(tiny_llama / "model.safetensors", sharded)
    LLM(sharded).close()
    assert "both model.safetensors and shards" in caplog.text


def test_weights_that_are_not_a_whole_transformers_model_get_their_own_remedy(folder):
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    assert_refused(folder, "Consolidated weights")
    (folder / "config.json").rename(folder / "adapter_config.json")
    assert_refused(folder, "is a LoRA adapter", "--lora")


def test_shards_that_are_missing_or_outside(tmp_path):
    save_tiny("llama", tmp_path, shard_size="100KB")
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.unlink()
    assert_refused(tmp_path, shard.name)
    for name in ("../x.safetensors", "/x.safetensors"):
        edit_json(tmp_path / INDEX, weight_map={DOWN: name})
        assert_refused(tmp_path, "outside")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mamba"}, ["'mamba'", "gpt2", "llama"]),
        ({"rope_parameters": {"rope_type": "fancy"}}, ["'fancy'", "yarn"]),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, ["'dynamic'"]),
        ({"quantization_config": {"quant_method": "awq"}}, ["awq"]),
        ({"hidden_size": "wide"}, ["hidden_size"]),
        ({"num_hidden_layers": 10**9}, ["num_hidden_layers"]),
        ({"num_key_value_heads": 4}, ["num_key_value_heads"]),
        ({"hidden_act": "mish"}, ["mish"]),
        ({"hidden_size": 1 << 20, "intermediate_size": 1 << 20}, ["GiB of memory", "available"]),
    ],
    ids=str,
)
def test_configs_that_cannot_run(folder, changes, words):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, *words)


@pytest.mark.parametrize("name", ["./nowhere", "nobody/nothing", "", "a b/c/d", __file__])
def test_unknown_models(name):
    with pytest.raises(ModelError, match=re.escape(name) or "folder"):
        LLM(name)


def test_files_as_people_save_them(tiny_llama, folder, tmp_path):
    for name, encoding in (("config.json", "utf-8-sig"), ("tokenizer.json", "utf-16")):
        text = json.dumps(json.loads((folder / name).read_text()), indent=1)
        (folder / name).write_text(text, encoding=encoding, newline="\r\n")
    link = tmp_path / "mon modèle"
    link.symlink_to(folder)
    assert_same_bits(our_logits(link, TOKENS), our_logits(tiny_llama, TOKENS))


def test_loading_holds_no_second_copy(tmp_path):
    _, peak_bytes = traced_bytes(lambda: LLM(SMOL, cache_dir=tmp_path).close())
    assert peak_bytes < 30e6  # the embedding table alone is 57 MB
