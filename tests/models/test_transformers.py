"""Correct means equal to transformers in fp32."""

import functools

import numpy as np
import pytest
import torch
import transformers

from firstword import LLM, SamplingParams
from firstword.graph.ops import attention
from support.checkpoints import GPT2, GRANITES, SMOL, edit_json, save_tiny
from support.logits import (
    FOREIGN_TEXT,
    log_softmax,
    mean_kl,
    our_logits,
    random_tokens,
    their_logits,
    their_model,
)

pytestmark = pytest.mark.slow

PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "Once upon a time, in 1492,"]


def foreign_tokens(model, count):
    return transformers.AutoTokenizer.from_pretrained(model)(FOREIGN_TEXT).input_ids[:count]


def assert_matches(folder, **options):
    tokens = random_tokens(330)
    ours = our_logits(folder, tokens, sizes=(200, 1, 1, 1, 1), weights="full", **options)
    theirs = their_logits(folder, tokens)
    assert mean_kl(theirs, ours) < 1e-5
    np.testing.assert_allclose(ours, theirs, atol=0.03)  # the cache holds f16


@pytest.mark.parametrize("model", GRANITES)
def test_real_granites(model):
    tokens = foreign_tokens(model, 150)
    ours = our_logits(model, tokens, weights="full", kv_memory="512tokens")
    assert mean_kl(their_logits(model, tokens), ours) < 1e-4
    their_model.cache_clear()  # the larger one takes 5 GB


@pytest.fixture(scope="module")
def text_and_logits():
    """Gives the first tokens of a text, and the logits that transformers computes for them.

    Attention is causal, so one pass over a model's longest text serves every shorter one.
    """

    @functools.cache
    def longest(model):
        tokens = foreign_tokens(model, 1024 if model == SMOL else 600)
        return tokens, their_logits(model, tokens)

    def text_and_logits(model, count):
        tokens, logits = longest(model)
        assert count <= len(tokens)
        return tokens[:count], logits[:count]

    return text_and_logits


@pytest.mark.parametrize("model", [GPT2, SMOL])
class TestRealModels:
    def test_logits(self, model, text_and_logits):
        tokens, theirs = text_and_logits(model, 600)
        assert mean_kl(theirs, our_logits(model, tokens, weights="full")) < 1e-4

    def test_64_greedy_tokens(self, model):
        """If each token is transformers' likeliest after those before it, the answers are equal."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        long = tokenizer.decode(foreign_tokens(model, 1100 if model == SMOL else 900))
        with LLM(model, weights="full") as llm:
            params = SamplingParams(temperature=0, max_tokens=64, min_tokens=64)
            results = llm.generate([*PROMPTS, long], params)
        reference = their_model(model)
        for prompt, result in zip([*PROMPTS, long], results, strict=True):
            assert result.prompt_token_ids == tokenizer(prompt).input_ids
            ids = torch.tensor([result.prompt_token_ids + result.token_ids[:-1]])
            with torch.no_grad():
                theirs = reference(ids, logits_to_keep=64).logits[0]
            theirs[:, reference.generation_config.eos_token_id] = -torch.inf  # as min_tokens does
            assert len(result.token_ids) == 64 and result.token_ids == theirs.argmax(1).tolist()
            assert result.text == tokenizer.decode(result.token_ids, skip_special_tokens=True)


def test_q8_stays_close(text_and_logits):
    tokens, theirs = text_and_logits(SMOL, 1024)
    assert mean_kl(theirs, our_logits(SMOL, tokens, weights="q8")) < 0.008


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"weights": "q4"}, 0.115),  # half of what GGUF's Q4_0 loses
        ({"weights": "full", "kv_cache": "q8"}, 0.001),
        ({"weights": "full", "kv_cache": "q8/turbo4"}, 0.01),
        ({"weights": "full", "kv_cache": "turbo4"}, 0.06),
    ],
    ids=str,
)
def test_smaller_formats_stay_close(text_and_logits, options, most):
    tokens, theirs = text_and_logits(SMOL, 512)
    assert 0 < mean_kl(theirs, our_logits(SMOL, tokens, **options)) < most


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_tiny_families(tiny, backend):
    assert_matches(tiny, backend=backend)


def test_the_f16_cache_is_all_that_differs(tiny, monkeypatch):
    """Its rounding can also tip a near tie between two experts. These checkpoints have none."""
    monkeypatch.setattr(attention, "_as_half", lambda x: x)
    tokens = random_tokens(330)
    ours = our_logits(tiny, tokens, weights="full", backend="reference")
    np.testing.assert_allclose(ours, their_logits(tiny, tokens), atol=3e-4)


def test_log_probabilities(tiny):
    prompt = random_tokens(300)
    with LLM(tiny, weights="full") as llm:
        params = SamplingParams(max_tokens=5, logprobs=3, prompt_logprobs=0, top_k=2, seed=1)
        [result] = llm.generate(prompt, params)
    tokens = prompt + result.token_ids
    theirs = log_softmax(their_logits(tiny, tokens))
    first, *rest = result.prompt_logprobs + result.logprobs
    assert first is None
    assert [entry.token_id for entry in rest] == tokens[1:]
    expected = theirs[np.arange(len(rest)), tokens[1:]]
    np.testing.assert_allclose([entry.logprob for entry in rest], expected, atol=0.03)
    assert [token for token, _ in rest[-1].top] == np.argsort(-theirs[-2])[:3].tolist()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"dtype": "bfloat16", "shard_size": "60KB"}),
        ("llama", {"dtype": "float16", "tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
        ("llama", {"head_dim": 128, "num_key_value_heads": 6, "hidden_act": "gelu"}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 33}),
        ("phi3", {"sliding_window": 300}),
        ("gemma3_text", {"query_pre_attn_scalar": 13, "final_logit_softcapping": 2.0}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [1]}),
        ("gpt_oss", {"swiglu_limit": 1.5, "num_experts_per_tok": 7}),
        ("lfm2", {"conv_bias": True, "block_auto_adjust_ff_dim": False}),
        ("lfm3", {"use_attention_gate": False, "use_sandwich_norm": False}),
        ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}),
        (
            "granitemoehybrid",
            # With all experts chosen, the f16 cache cannot tip a tie between two.
            {"mamba_n_groups": 2, "mamba_proj_bias": True, "mamba_conv_bias": False}
            | {"num_experts_per_tok": 7},
        ),
        (
            "deepseek_v3",
            {"rope_interleave": False, "attention_bias": True, "first_k_dense_replace": 2},
        ),
        ("qwen3_next", {"norm_topk_prob": False, "mlp_only_layers": [1]}),
        ("gemma4_unified_text", {"num_hidden_layers": 2, "layer_types": None}),
        ("gpt2", {"dtype": "bfloat16", "tie_word_embeddings": False, "n_inner": 50}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}),
    ],
    ids=str,
)
def test_variations(tmp_path, family, settings):
    assert_matches(save_tiny(family, tmp_path, **settings))


SHORT = {"factor": 8.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("kind", "scaling"),
    [
        ("linear", {"factor": 4.0}),
        ("llama3", SHORT | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}),
        ("yarn", SHORT),
        ("yarn", SHORT | {"beta_fast": 8, "beta_slow": 2, "truncate": False}),
        ("yarn", SHORT | {"mscale": 1.0, "mscale_all_dim": 0.5}),
        ("yarn", SHORT | {"attention_factor": 0.9}),
    ],
)
def test_rope_scalings_in_every_spelling(tmp_path, kind, scaling):
    parameters = {"rope_type": kind, "rope_theta": 5000.0} | scaling
    save_tiny("llama", tmp_path, rope_parameters=parameters)
    assert_matches(tmp_path)
    tokens = random_tokens(40)
    expected = our_logits(tmp_path, tokens)
    for key in ("type", "rope_type"):
        older = {"rope_theta": 5000.0, "rope_scaling": {key: kind} | scaling}
        edit_json(tmp_path / "config.json", drop=["rope_parameters"], **older)
        np.testing.assert_array_equal(our_logits(tmp_path, tokens), expected)
    edit_json(tmp_path / "config.json", drop=["rope_scaling"])
    assert mean_kl(expected, our_logits(tmp_path, tokens)) > 1e-3
