"""Equal fingerprints mean equal logits."""

import json
import os
import shutil
import signal
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from firstword import LLM, EngineError, SamplingParams
from firstword.parallel import cluster
from firstword.worker import weights
from support.checkpoints import copy_of, edit_json
from support.commands import assert_short_error, firstword
from support.logits import our_logits, random_tokens
from support.vision import noise, user

pytestmark = pytest.mark.slow


def fingerprint(model, **options):
    with LLM(model, **options) as llm:
        return str(llm._service.setup.fingerprint)


def change_rope(model):
    edit_json(model / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 77.0})


def change_epsilon(model):
    edit_json(model / "config.json", rms_norm_eps=0.1)


def change_some_embeddings(model):
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][60:100] *= 2
    save_file(tensors, model / "model.safetensors")


each_change = pytest.mark.parametrize(
    "change", [change_rope, change_epsilon, change_some_embeddings]
)


@each_change
def test_whatever_changes_the_logits_changes_the_fingerprint(tiny_llama, tmp_path, change):
    model, tokens = copy_of(tiny_llama, tmp_path), random_tokens(40)
    edit_json(model / "config.json", transformers_version="1.0", _name_or_path="elsewhere")
    assert fingerprint(model) == fingerprint(tiny_llama)
    change(model)
    assert not np.array_equal(our_logits(model, tokens), our_logits(tiny_llama, tokens))
    assert fingerprint(model) != fingerprint(tiny_llama)


def test_the_context_limit_counts_only_where_it_chooses_rope_s_factors(tiny_of):
    for family, count in [("phi3", 2), ("llama", 1)]:
        assert len({fingerprint(tiny_of(family), max_context=n) for n in (32, 64, 128)}) == count


def test_only_the_first_start_reads_all_the_weights_for_the_fingerprint(tiny_llama, tmp_path):
    with mock.patch.object(weights, "digest_all_rows", side_effect=weights.digest_all_rows) as read:
        first, second = (fingerprint(tiny_llama, cache_dir=tmp_path) for _ in range(2))
    assert first == second and read.call_count == 1


@each_change
def test_a_batch_does_not_resume_across_a_change(tiny_llama, tmp_path, change):
    model, prompts, output = copy_of(tiny_llama, tmp_path), tmp_path / "in.jsonl", tmp_path / "out"
    prompts.write_text(json.dumps({"id": 1, "prompt": "a"}) + "\n")
    command = "run", model, "--input", prompts, "--output", output, "--max-tokens=2"
    assert firstword(*command).returncode == 0
    before = output.read_bytes()
    change(model)
    assert_short_error(firstword(*command), "another model")
    assert output.read_bytes() == before


def test_the_disk_cache_tells_towers_apart(seeing, tmp_path):
    model, params = copy_of(seeing("gemma3"), tmp_path), SamplingParams(max_tokens=2, logprobs=3)
    chat, on_disk = [user(noise(40, 40), "what is on it")], {"disk_cache": "10MiB"}

    def answer(**options):
        with LLM(model, cache_dir=tmp_path / "cache", **options) as llm:
            return llm.chat(chat, replace(params, temperature=0))

    before = answer(**on_disk)
    assert answer(**on_disk).cached_tokens > 0
    tensors = load_file(model / "model.safetensors")
    [name] = (n for n in tensors if "vision" in n and n.endswith("layers.0.mlp.fc1.weight"))
    tensors[name][5:] *= 2
    save_file(tensors, model / "model.safetensors")
    assert answer(**on_disk).logprobs == answer().logprobs != before.logprobs


def change_adapter(model):
    edit_json(model / "lora" / "adapter_config.json", lora_alpha=40)


@pytest.mark.parametrize("change", [change_rope, change_adapter])
def test_a_restarted_rank_must_find_the_same_model(
    tiny_llama, tiny_adapters, tmp_path, monkeypatch, caplog, change
):
    monkeypatch.setattr(cluster, "MAX_RESTARTS", 1)
    monkeypatch.setattr(cluster, "_PAUSE_S", 0)
    model = copy_of(tiny_llama, tmp_path)
    adapter = shutil.copytree(tiny_adapters["all"], model / "lora")
    with LLM(model, tensor_parallel=2, lora={"a": adapter}) as llm:
        change(model)
        os.kill(llm._service._cluster.job.reports[0]["pid"], signal.SIGKILL)
        with pytest.raises(EngineError, match="given up"):
            llm.generate("a", SamplingParams(max_tokens=500, ignore_eos=True))
    assert "another version of the model" in caplog.text
