from pathlib import Path

import gguf
import numpy as np
import pytest
import transformers
from huggingface_hub import try_to_load_from_cache

from firstword import LLM, ModelError, SamplingParams
from firstword.checkpoint.gguf.blocks import KEPT
from firstword.checkpoint.gguf.families import FAMILIES
from firstword.checkpoint.gguf.settings import GGUFContents
from firstword.checkpoint.locate import locate
from firstword.checkpoint.settings import Settings
from firstword.config import EngineOptions
from firstword.devices.cpu.isa import runnable_isas
from firstword.models import build_model
from firstword.worker.weights import WeightLoader
from support.checkpoints import SMOL, save_tiny
from support.gguf_files import Type, convert, random_blocks
from support.logits import (
    FOREIGN_TEXT,
    assert_same_bits,
    mean_kl,
    our_logits,
    random_tokens,
    their_logits,
    their_model,
)

pytestmark = pytest.mark.slow

TOKENS = random_tokens(60)
DECODABLE = [kind.name.lower() for kind in gguf.quants._type_traits if kind != Type.BF16]
GROWTH = {"q6_k": 1.01, "q3_k": 1.06, "iq4_xs": 1.03, "nvfp4": 1.06}
WIDENED_BITS = {kind: 4.75 for kind in DECODABLE if kind.startswith(("iq1", "iq2", "iq3"))}
WIDENED_BITS |= {"tq1_0": 2.625, "tq2_0": 2.625}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for blocks of 256."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
    return save_tiny("llama", tmp_path_factory.mktemp("wide"), num_hidden_layers=1, **sizes)


def as_type(kind):
    return lambda name, values: (gguf.quantize(values, kind), kind)


def loaded_matrices(path, **options):
    options = EngineOptions.resolve(options)
    checkpoint = locate(str(path), options)
    model = build_model(Settings(checkpoint.config(), "test"))
    weights = WeightLoader(checkpoint, model, options, lambda _: TOKENS * 2).load()
    return {matrix.name: packed for matrix, packed in weights.matrices.items()}


@pytest.mark.parametrize("kind", DECODABLE)
def test_every_type_gives_the_weights_of_ggufs_own_dequantizer(wide, tmp_path, kind, caplog):
    blocks, raw_type = {}, Type[kind.upper()]

    def encode(name, values):
        blocks[name] = random_blocks(kind, *values.shape)
        return blocks[name], raw_type

    path = convert(wide, tmp_path / "model.gguf", encode)
    ours, exact = loaded_matrices(path), loaded_matrices(path, weights="full")
    for name, stored in (
        ("model.layers.0.mlp.down_proj.weight", "blk.0.ffn_down.weight"),
        ("lm_head.weight", "output.weight"),
    ):
        expected = gguf.dequantize(blocks[stored], raw_type)
        np.testing.assert_array_equal(exact[name].to_floats(), expected)
        np.testing.assert_array_equal(ours[name].to_floats(), expected)
        row_bytes = ours[name].panels[0].nbytes / 16
        if kind in WIDENED_BITS:
            assert 8 * row_bytes == WIDENED_BITS[kind] * expected.shape[1]
        else:
            assert row_bytes <= GROWTH.get(kind, 1) * blocks[stored][0].nbytes
    assert (f"its {kind.upper()} tensors are widened" in caplog.text) == (kind in WIDENED_BITS)


def test_a_float_file_gives_the_logits_of_its_original(tiny, tmp_path):
    ours = our_logits(convert(tiny, tmp_path / "model.gguf"), TOKENS)
    assert mean_kl(their_logits(tiny, TOKENS), ours) < 1e-5


@pytest.mark.parametrize(
    "family",
    ["llama", "qwen2", "gemma4_text experts", "qwen3_5_text", "gpt_oss", "granitemoehybrid"],
)
def test_fused_queries_keys_and_values(tiny_of, tmp_path, family):
    files = [convert(tiny_of(family), tmp_path / f"{x}.gguf", fuse_qkv=x) for x in (False, True)]
    assert any("attn_qkv" in tensor.name for tensor in gguf.GGUFReader(files[1]).tensors)
    assert_same_bits(*(our_logits(file, TOKENS) for file in files))


def test_gpt_oss_files_need_not_say_that_yarn_is_unrounded(tiny_of, tmp_path):
    def edit(writer):
        del writer.kv_data[0]["gpt-oss.rope.scaling.yarn_truncate"]

    whole = convert(tiny_of("gpt_oss"), tmp_path / "whole.gguf")
    silent = convert(tiny_of("gpt_oss"), tmp_path / "silent.gguf", edit=edit)
    assert_same_bits(our_logits(silent, TOKENS), our_logits(whole, TOKENS))


def test_mistral_keeps_its_yarn_gain_without_growing_queries(tmp_path):
    scaling = {
        "rope_type": "yarn",
        "rope_theta": 5000.0,
        "factor": 8.0,
        "llama_4_scaling_beta": 0.0,
    }
    scaling |= {"original_max_position_embeddings": 128, "mscale": 1.0, "mscale_all_dim": 1.0}
    save_tiny("ministral3", tmp_path, rope_parameters=scaling)
    ours = our_logits(convert(tmp_path, tmp_path / "model.gguf"), TOKENS)
    assert mean_kl(their_logits(tmp_path, TOKENS), ours) < 1e-5


@pytest.mark.parametrize(
    ("stored", "groups"),
    [
        ({"expert_count": 256}, (8, 4)),
        ({"expert_count": 256, "expert_group_count": 1}, (1, 1)),
        ({"expert_count": 384}, (1, 1)),
    ],
)
def test_older_deepseek_v3_files_get_their_groups_of_experts(stored, groups):
    settings = {"block_count": 1, "embedding_length": 7168, "rope.dimension_count": 64}
    settings |= {f"attention.{key}": 128 for key in ("key_length", "value_length", "kv_lora_rank")}
    config = FAMILIES["deepseek2"].configure(GGUFContents(settings | stored, {}))
    assert (config["n_group"], config["topk_group"]) == groups


def test_experts_that_are_not_scored_by_sigmoids_are_refused(tiny_of, tmp_path):
    def edit(writer):
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SOFTMAX)

    file = convert(tiny_of("deepseek_v3"), tmp_path / "model.gguf", edit=edit)
    with pytest.raises(ModelError, match="only sigmoid"):
        LLM(file)


@pytest.mark.parametrize("positions", ["rope", "nope"])
def test_a_granite_4_of_attention_alone_is_declared_as_granite(tmp_path, positions):
    settings = {"layer_types": ["full_attention"] * 3, "position_embedding_type": positions}
    save_tiny("granitemoehybrid", tmp_path, num_local_experts=0, **settings)
    ours = our_logits(convert(tmp_path, tmp_path / "model.gguf", family="granite"), TOKENS)
    assert mean_kl(their_logits(tmp_path, TOKENS), ours) < 1e-5


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16], ids=lambda kind: kind.name)
def test_half_floats_and_biases(tmp_path, kind):
    dtype = {Type.F16: "float16", Type.BF16: "bfloat16"}[kind]
    save_tiny(
        "llama", tmp_path, dtype, attention_bias=True, mlp_bias=True, tie_word_embeddings=True
    )
    path = convert(tmp_path, tmp_path / "model.gguf", as_type(kind))
    for weights in ("full", "q8"):
        ours = our_logits(path, TOKENS, weights=weights)
        assert_same_bits(ours, our_logits(tmp_path, TOKENS, weights=weights))


@pytest.mark.parametrize("kind", ["linear", "yarn", "llama3"])
def test_rope_scalings(tmp_path, kind):
    scaling = {"rope_type": kind, "rope_theta": 5000.0, "factor": 8.0}
    scaling |= {} if kind == "linear" else {"original_max_position_embeddings": 128}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
    save_tiny("llama", tmp_path, rope_parameters=scaling)

    def edit(writer):
        if kind == "llama3":
            scaled = their_model(tmp_path).model.rotary_emb.inv_freq.numpy()
            divisors = 5000.0 ** -(np.arange(10) / 10) / scaled
            return writer.add_tensor("rope_freqs.weight", divisors.astype(np.float32))
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(8.0)
        writer.add_rope_scaling_orig_ctx_len(128)

    ours = our_logits(convert(tmp_path, tmp_path / "model.gguf", edit=edit), TOKENS)
    assert mean_kl(their_logits(tmp_path, TOKENS), ours) < 1e-5


def test_a_real_model_gives_the_tokens_and_logits_of_its_original(smol, tmp_path):
    folder = Path(try_to_load_from_cache(SMOL, "config.json")).parent
    path = convert(folder, tmp_path / "smol.gguf", as_type(Type.Q8_0))
    text = FOREIGN_TEXT + " Größe 12345 世界 🦊\t\r\n  I'M <|im_end|> x "
    expected = transformers.AutoTokenizer.from_pretrained(SMOL)(text).input_ids
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(path) as llm:
        assert llm._service.tokenizer.encode(text) == expected
        ours, original = (m.chat(chat, SamplingParams(temperature=0)) for m in (llm, smol))
    assert ours.prompt_token_ids == original.prompt_token_ids
    assert "Paris" in ours.text and ours.finish_reason == "stop"
    tokens = expected[:512]
    assert mean_kl(their_logits(SMOL, tokens), our_logits(path, tokens)) < 0.008


def test_sentencepiece_equals_its_original(tiny_llama, tmp_path):
    with LLM(convert(tiny_llama, tmp_path / "m.gguf")) as ours, LLM(tiny_llama) as original:
        for text in ("the theme  thé\n世界", "<s>", "t"):
            assert ours._service.tokenizer.encode(text) == original._service.tokenizer.encode(text)


@pytest.mark.parametrize("first", [0, 6])
def test_mixed_types_keep_their_bits_and_can_be_made_smaller(wide, tmp_path, monkeypatch, first):
    kinds = iter([kind for kind in KEPT if kind in DECODABLE][first:])

    def encode(name, values):
        kind = next(kinds)
        return random_blocks(kind, *values.shape), Type[kind.upper()]

    path = convert(wide, tmp_path / "model.gguf", encode)
    expected = our_logits(path, TOKENS, threads=1)
    for name in runnable_isas():
        monkeypatch.setenv("FIRSTWORD_ISA", name)
        assert_same_bits(our_logits(path, TOKENS, (1, 7, 3), threads=5), expected)
    smaller = loaded_matrices(path, weights="q4")
    in_layers = [matrix for name, matrix in smaller.items() if "layers" in name]
    assert all(8 * m.panels.nbytes <= 5 * m.rows * m.columns for m in in_layers)


def test_split_files_and_choosing_by_quant(tiny_llama, tmp_path):
    expected = our_logits(convert(tiny_llama, tmp_path / "tiny-F32.gguf"), TOKENS)
    assert_same_bits(our_logits(tmp_path, TOKENS), expected)  # the folder's only model
    convert(tiny_llama, tmp_path / "tiny-Q9_K.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("*-of-*"))
    for model in (first, third, f"{tmp_path}:q9_k", f"{tmp_path}:F32"):
        assert_same_bits(our_logits(model, TOKENS), expected)
    with pytest.raises(ModelError, match="F32, Q9_K"):
        LLM(f"{tmp_path}:K_M")
    second.unlink()
    with pytest.raises(ModelError, match=second.name):
        LLM(first)
    with pytest.raises(ModelError, match="several parts"):
        LLM(first.rename(tmp_path / "renamed.gguf"))


def retyped(data, kind):
    at = data.index(b"output_norm.weight") + len("output_norm.weight") + 4 + 8
    return data[:at] + kind.to_bytes(4, "little") + data[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:10], "cut short"),
        (lambda data: data[:2000], "cut short"),
        (lambda data: data[:-100], "cut short"),
        (lambda data: b"ggjt" + data[4:], "not a GGUF file"),
        (lambda data: b"<html>", "HTML"),
        (lambda data: data[:4] + b"\x09" + data[5:], "version 9"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "damaged"),
        (lambda data: retyped(data, 999), "unknown type 999"),
        (lambda data: retyped(data, Type.I32), "I32"),
        (lambda data: data.replace(b"llama", b"mamba", 1), "'mamba'"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"), "lacks"),
        (lambda data: data.replace(b"ggml.scores", b"ggml.scorez"), "tokenizer"),
    ],
)
def test_bad_files_are_refused_by_name(tiny_llama, tmp_path, damage, cause):
    path = convert(tiny_llama, tmp_path / "model.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=cause) as caught:
        LLM(path)
    assert "model.gguf" in str(caught.value)


def test_random_damage_to_the_header_loads_or_is_refused(tiny_llama, tmp_path):
    path = convert(tiny_llama, tmp_path / "model.gguf")
    data, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    end = gguf.GGUFReader(path).data_offset
    for at in [*rng.integers(0, 700, 150), *rng.integers(end - 1700, end, 150)]:
        path.write_bytes(data[:at] + rng.bytes(1) + data[at + 1 :])
        try:
            LLM(path, max_context=64, kv_memory="64tokens").close()
        except ModelError:
            refused += 1
    assert refused > 100
