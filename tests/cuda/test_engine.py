"""Everything above the device works on a GPU, and gives the CPU's answers."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import emulator
import pytest

from firstword import LLM, SamplingParams
from firstword.devices.cuda.driver import count_gpus
from firstword.disk_cache.cache import DiskCache
from firstword.speculation.drafter import DraftBudget
from support.adapters import save_adapter, step_logits
from support.checkpoints import VOCAB, copy_of, edit_json
from support.commands import FIRSTWORD, firstword
from support.logits import assert_no_block_is_held, assert_same_bits, engine_of, random_tokens

pytestmark = pytest.mark.slow

PROMPTS = [random_tokens(35) + random_tokens(3 * i + 1, seed=i + 1) for i in range(4)]
PARAMS = [
    SamplingParams(
        seed=i,
        temperature=0.9 if i else 0,
        max_tokens=24,
        ignore_eos=True,
        top_p=0.9,
        repetition_penalty=1.1,
        frequency_penalty=0.3,
        logprobs=2,
        prompt_logprobs=1 if i == 2 else None,
    )
    for i in range(4)
]


@pytest.fixture
def open_llm(some_gpu, cache_dir):
    usual = {"cache_dir": cache_dir, "kv_memory": "512tokens", "draft": "off", "threads": 1}
    return lambda model, **options: LLM(model, **usual | options)


@pytest.fixture
def compare(open_llm):
    """Gives the GPU's results and its engine, once they have been found equal to the CPU's."""

    def compare(model, prompts=PROMPTS, params=PARAMS, **options):
        with open_llm(model) as llm:
            expected = llm.generate(prompts, params)
        with open_llm(model, device="cuda", **options) as llm:
            results, engine = llm.generate(prompts, params), engine_of(llm)
        assert visible(results) == visible(expected)
        return results, engine

    return compare


def visible(results):
    return [(r.token_ids, r.logprobs, r.prompt_logprobs, r.finish_reason) for r in results]


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_moe_text"])
def test_batches_prefix_hits_and_preemption(compare, tiny_of, family):
    _, engine = compare(tiny_of(family), kv_memory="128tokens")
    assert engine.counters.cached_tokens > 0 and engine.scheduler.num_preemptions > 0
    assert_no_block_is_held(engine)


def test_adapters_in_a_mixed_batch(open_llm, tiny_llama, tiny_adapters):
    names = ["all", None, "some", "all"]
    params = [replace(each, adapter=name) for each, name in zip(PARAMS, names, strict=True)]
    with open_llm(tiny_llama, lora=tiny_adapters) as llm:
        expected = [llm.generate(*pair)[0] for pair in zip(PROMPTS, params, strict=True)]
    with open_llm(tiny_llama, lora=tiny_adapters, device="cuda", kv_memory="160tokens") as llm:
        assert visible(llm.generate(PROMPTS, params)) == visible(expected)
        assert engine_of(llm).scheduler.num_preemptions > 0


def test_an_adapter_of_experts(open_llm, tiny_of, tmp_path):
    base = tiny_of("qwen3_moe")
    lora, found = {"own": save_adapter(base, tmp_path)}, []
    for device in ("cpu", "cuda"):
        with open_llm(base, lora=lora, device=device) as llm:
            found.append(step_logits(llm, PROMPTS[0][:9], [1, 0]))
    assert_same_bits(*found)


def test_tokens_that_the_model_suppresses(compare, tiny_llama, tmp_path):
    folder, odd = copy_of(tiny_llama, tmp_path), list(range(1, VOCAB, 2))
    edit_json(folder / "generation_config.json", suppress_tokens=odd)
    [result], _ = compare(
        folder, PROMPTS[:1], SamplingParams(seed=1, max_tokens=8, ignore_eos=True)
    )
    assert not set(result.token_ids) & set(odd)


def test_a_draft_model(compare, tiny_llama):
    def is_worth(self, chance, rows=1, drafting_s=0):  # Timing must not decide.
        return rows <= min(3, self.rows_left)

    with mock.patch.object(DraftBudget, "is_worth", is_worth):
        results, _ = compare(tiny_llama, PROMPTS[:2], PARAMS[:2], draft=tiny_llama)
    assert sum(result.timings.accepted_tokens for result in results) > 5


def test_schemas_and_other_constraints(compare, tiny_llama):
    fields = {"size": {"enum": ["s", "m"]}}
    schema = {"properties": fields, "required": list(fields), "additionalProperties": False}
    params = [
        SamplingParams(seed=1, max_tokens=80, logprobs=1, schema=schema | {"type": "object"}),
        SamplingParams(seed=2, regex="[a-f]{3,9}", min_tokens=2),
        SamplingParams(seed=3, choice=["yes", "no"]),
        SamplingParams(seed=4, max_tokens=5, logit_bias={70: 100}),
    ]
    results, _ = compare(tiny_llama, PROMPTS, params)
    assert set(json.loads(results[0].text)) == set(fields)
    assert results[2].text in ("yes", "no") and results[3].token_ids == [70] * 5


@pytest.mark.parametrize(("writer", "reader"), [("cpu", "cuda"), ("cuda", "cpu")])
@pytest.mark.parametrize(("family", "kv_cache"), [("llama", "turbo4"), ("qwen3_5_text", "f16")])
def test_kv_on_disk_is_a_hit_on_the_other_device(
    open_llm, tiny_of, family, kv_cache, writer, reader, monkeypatch
):
    monkeypatch.setattr(DiskCache, "is_quicker", lambda *_: True)
    params = SamplingParams(seed=1, max_tokens=3, logprobs=5, cache_salt=writer)

    def ask(device):
        with open_llm(tiny_of(family), device=device, kv_cache=kv_cache, disk_cache="50MiB") as llm:
            return llm.generate([random_tokens(70)], params)

    first, second = ask(writer), ask(reader)
    assert first[0].cached_tokens == 0 and second[0].cached_tokens >= 48
    assert visible(second) == visible(first)


@pytest.mark.parametrize("layout", ["tensor_parallel", "pipeline_parallel", "prefill_replicas"])
def test_ranks_on_gpus_of_their_own(compare, tiny_llama, layout):
    if count_gpus() < 2:
        pytest.skip("needs two GPUs")
    compare(tiny_llama, **{layout: 1 if layout == "prefill_replicas" else 2})


def test_the_command_line(tiny_llama, cache_dir):
    emulate = [sys.executable, Path(__file__).with_name("emulate.py")]
    arguments = ["run", tiny_llama, "the", "--seed=1", "--max-tokens=5", "--kv-memory=64tokens"]
    arguments += ["--cache-dir", cache_dir]
    command = [*(FIRSTWORD if emulator.has_real_gpu() else emulate), *arguments, "--device=cuda"]
    done = subprocess.run(command, input="", capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout == firstword(*arguments).stdout
