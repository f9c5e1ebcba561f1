"""The engine runs mixes of cache groups that no supported family has."""

from dataclasses import replace

import pytest

from firstword import LLM, SamplingParams, models
from firstword.models.parts import Parts
from support.checkpoints import save_tiny
from support.logits import assert_no_block_is_held, drawn_logits, engine_of, random_tokens

SHARED = random_tokens(100)
# The short ones are admitted with one block each, and then outgrow a small pool together.
PROMPTS = [[5], [6], [7]] + [SHARED + random_tokens(7 * i, seed=i + 1) for i in range(6)]
PARAMS = [
    SamplingParams(
        seed=i, max_tokens=90, ignore_eos=True, logprobs=1, prompt_logprobs=i % 2 or None
    )
    for i in range(len(PROMPTS))
]


def run(model, batched=True, rounds=1, **options):
    """Gives the last round's logits and log-probabilities, and the engine."""
    with LLM(model, **options) as llm:
        for _ in range(rounds):
            with drawn_logits() as logits:
                if batched:
                    results = llm.generate(PROMPTS, PARAMS)
                else:
                    results = [llm.generate(*pair)[0] for pair in zip(PROMPTS, PARAMS, strict=True)]
        assert_no_block_is_held(engine := engine_of(llm))
    return (dict(logits), [(r.logprobs, r.prompt_logprobs) for r in results]), engine


@pytest.mark.parametrize(
    ("windows", "kinds"),
    [
        ({1: 45, 3: 45}, ["window", "state"]),
        ({1: 45, 3: 0}, ["full", "window", "state"]),
        ({1: 45, 3: 20}, ["window", "window", "state"]),
    ],
    ids=str,
)
@pytest.mark.slow
def test_sliding_windows_and_recurrent_layers_together(windows, kinds, tmp_path, monkeypatch):
    layers = ["linear_attention", "full_attention"] * 2
    model = save_tiny("qwen3_5_text", tmp_path, num_hidden_layers=4, layer_types=layers)
    attention = Parts.attention

    def sliding(self, layer, rope, normed):
        return attention(self, layer, rope, windows[layer], normed)

    monkeypatch.setattr(Parts, "attention", sliding)
    expected, engine = run(model, batched=False, prefix_cache=False)
    assert [group.kind for group in engine.scheduler.groups] == kinds
    assert engine.counters.cached_tokens == engine.scheduler.num_preemptions == 0

    assert run(model, prefix_cache=False)[0] == expected
    for how in ({"batched": False}, {"rounds": 2}):
        got, engine = run(model, **how)
        assert got == expected
        assert engine.counters.cached_tokens >= 4 * 80
    for prefix_cache in (False, True):
        got, engine = run(model, kv_memory="256tokens", prefix_cache=prefix_cache)
        assert got == expected
        assert engine.scheduler.num_preemptions > 0


def test_a_model_without_any_cache(tiny_llama, monkeypatch):
    """It has nothing to hit or to run out of, so the same settings must simply change nothing."""

    def build(config):
        parts = Parts(config)
        decoder = parts.decoder([parts.block(i, parts.mlp(i), parts.mlp(i)) for i in parts.layers])
        return replace(decoder, unused_tensors=r".*\.self_attn\..*")

    monkeypatch.setitem(models._FAMILIES, "llama", build)
    expected, engine = run(tiny_llama, batched=False, prefix_cache=False, draft="off")
    assert engine.scheduler.groups == []
    for how in ({}, {"rounds": 2}, {"kv_memory": "256tokens"}, {"kv_memory": "1MB"}):
        assert run(tiny_llama, **how)[0] == expected
