"""An adapter's requests give the bits that they give alone, and so do the base model's."""

from dataclasses import replace

import pytest

from firstword import LLM, SamplingParams
from firstword.devices.cpu.isa import runnable_isas
from firstword.disk_cache.cache import DiskCache
from support.adapters import save_adapter, step_logits
from support.logits import (
    assert_no_block_is_held,
    assert_same_bits,
    drawn_logits,
    engine_of,
    random_tokens,
)

# All have one prefix, which they must not share.
PROMPTS = [random_tokens(35) + random_tokens(3 * i + 1, seed=i + 1) for i in range(6)]
PARAMS = [
    SamplingParams(seed=i, max_tokens=24, ignore_eos=True, adapter=name, logprobs=2)
    for i, name in enumerate(["all", None, "some"] * 2)
]


@pytest.fixture(scope="module")
def alone(tiny_llama, tiny_adapters):
    """Each request runs on a model that has no other adapter."""
    with drawn_logits() as seen:
        for prompt, params in zip(PROMPTS, PARAMS, strict=True):
            lora = {name: tiny_adapters[name] for name in filter(None, [params.adapter])}
            with LLM(tiny_llama, lora=lora, draft="off", threads=1) as llm:
                llm.generate(prompt, params)
    return seen


def test_a_mixed_batch_with_preemption(tiny_llama, tiny_adapters, alone):
    with drawn_logits() as seen, LLM(tiny_llama, lora=tiny_adapters, kv_memory="176tokens") as llm:
        llm.generate(PROMPTS, PARAMS)
        engine = engine_of(llm)
        assert engine.scheduler.num_preemptions > 0
        assert_no_block_is_held(engine)
    assert seen == alone


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tensor_parallel", "pipeline_parallel", "prefill_replicas"])
def test_ranks(tiny_llama, tiny_adapters, alone, layout):
    options = {layout: 1 if layout == "prefill_replicas" else 2}
    with drawn_logits() as seen, LLM(tiny_llama, lora=tiny_adapters, **options) as llm:
        llm.generate(PROMPTS, PARAMS)
    assert seen == alone


def test_every_instruction_set(tiny_llama, tiny_adapters, monkeypatch):
    found = []
    for name in runnable_isas():
        monkeypatch.setenv("FIRSTWORD_ISA", name)
        with LLM(tiny_llama, lora=tiny_adapters, weights="q4", kv_cache="turbo4") as llm:
            found.append(step_logits(llm, PROMPTS[0], [2, 0, 1]))
        assert_same_bits(found[-1], found[0])


def test_kv_is_shared_only_within_an_adapter(tiny_llama, tiny_adapters, tmp_path, monkeypatch):
    monkeypatch.setattr(DiskCache, "is_quicker", lambda *_: True)
    options = {"disk_cache": "10MiB", "cache_dir": tmp_path}

    def hits(llm, adapter):
        return llm.generate(PROMPTS[0], replace(PARAMS[0], adapter=adapter))[0].cached_tokens

    with LLM(tiny_llama, lora={"a": tiny_adapters["all"]}, **options) as llm:
        assert [hits(llm, name) for name in ("a", None, "a", None)] == [0, 0, 32, 32]
    # On disk, an adapter is known by its weights and not by its name.
    with LLM(
        tiny_llama, lora={"a": tiny_adapters["some"], "b": tiny_adapters["all"]}, **options
    ) as llm:
        assert [hits(llm, name) for name in ("a", "b", None)] == [0, 32, 32]


@pytest.mark.slow
def test_experts_on_several_ranks(tiny_of, tmp_path):
    base, found = tiny_of("qwen3_moe"), []
    lora = {name: save_adapter(base, tmp_path / name, seed=len(name)) for name in ("all", "some")}
    for options in ({"threads": 1}, {"tensor_parallel": 2}):
        with LLM(base, lora=lora, **options) as llm:
            found.append(step_logits(llm, PROMPTS[0], [2, 0, 1]))
    with LLM(base, lora={"some": lora["some"]}) as llm:
        assert_same_bits(step_logits(llm, PROMPTS[0], [1])[0], found[0][0])
    assert_same_bits(*found)
