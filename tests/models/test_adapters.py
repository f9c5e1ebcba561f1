"""LoRA adapters give peft's logits, and those that we cannot follow are refused by name."""

import logging
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from firstword import LLM, ModelError, OptionError, RequestError, SamplingParams
from support.adapters import convert_adapter, peft_logits, save_adapter, step_logits
from support.checkpoints import FAMILIES, SMOL, copy_of, edit_json, save_tiny
from support.gguf_files import convert
from support.logits import FOREIGN_TEXT, mean_kl, random_tokens

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = random_tokens(40)
GREEDY = {"temperature": 0, "max_tokens": 8, "logprobs": 0}


def adapted_logits(base, adapter, tokens=TOKENS, **options):
    """Gives the logits with the adapter, which must differ clearly from those without."""
    with LLM(base, lora={"own": adapter}, **{"weights": "full"} | options) as llm:
        without, logits = step_logits(llm, tokens, [0, 1])
    assert mean_kl(without, logits) > 0.005
    return logits


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_linear_layer_of_a_family(tiny_of, family, tmp_path):
    # peft takes no adapter on the last two of these in a Mamba model.
    skip = ("kv_b_proj", "mamba.out_proj", "mixer.out_proj")
    if family == "qwen3_next":  # peft cannot load what it saves for its shared expert
        skip += ("gate_proj", "up_proj")
    base = tiny_of(family)
    adapter = save_adapter(base, tmp_path, skip=skip, spread=0.08)
    assert mean_kl(peft_logits(base, adapter, TOKENS), adapted_logits(base, adapter)) < 1e-4


@pytest.mark.slow
def test_a_real_model(smol, tmp_path):
    tokens = smol._service.tokenizer.encode(FOREIGN_TEXT)[:100]
    adapter = save_adapter(
        SMOL, tmp_path, r=16, lora_alpha=32, spread=0.03, target_modules="all-linear"
    )
    expected = peft_logits(SMOL, adapter, tokens)
    assert mean_kl(expected, adapted_logits(SMOL, adapter, tokens)) < 1e-4
    assert mean_kl(expected, adapted_logits(SMOL, adapter, tokens, weights="q8")) < 0.02


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_rslora": True, "r": 5}),
        ("llama", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\.up_proj": 40}}),
        ("llama", {"target_modules": ["v_proj", "lm_head"]}),
        ("qwen3", {"target_modules": ["lm_head"], "spread": 0.1}),  # it is tied to the embeddings
    ],
)
def test_settings(tiny_of, family, settings, tmp_path):
    base = tiny_of(family)
    adapter = save_adapter(base, tmp_path, **{"spread": 0.08} | settings)
    expected = peft_logits(base, adapter, TOKENS)
    for backend in ("native", "reference"):
        assert mean_kl(expected, adapted_logits(base, adapter, backend=backend)) < 1e-4


def test_experts_as_earlier_peft_saved_them(tiny_of, tmp_path):
    """Each had modules of its own. The stacks that it saves now must mean the same."""
    base, name = tiny_of("qwen3_moe"), "base_model.model.model.layers.0.mlp.experts"
    stacked = {"target_modules": [], "target_parameters": ["0.mlp.experts.down_proj"]}
    adapter = save_adapter(base, tmp_path, spread=0.3, **stacked)
    expected = adapted_logits(base, adapter)
    assert mean_kl(expected, adapted_logits(base, adapter, backend="reference")) < 1e-4
    saved = load_file(path := adapter / "adapter_model.safetensors")
    downs, ups = (saved[f"{name}.lora_{half}.weight"] for half in "AB")
    tensors = {}
    for expert in range(7):
        tensors[f"{name}.{expert}.down_proj.lora_A.weight"] = downs[6 * expert :][:6]
        tensors[f"{name}.{expert}.down_proj.lora_B.weight"] = ups[:, expert::7].copy()
    save_file(tensors, path)
    np.testing.assert_array_equal(adapted_logits(base, adapter), expected)


def test_weights_too_small_for_f16(tiny_llama, tiny_adapters, tmp_path):
    folder = shutil.copytree(tiny_adapters["all"], tmp_path / "adapter")
    tensors = load_file(path := folder / "adapter_model.safetensors")
    save_file({k: v * (2.0**-30 if "lora_B" in k else 2.0**30) for k, v in tensors.items()}, path)
    expected = adapted_logits(tiny_llama, tiny_adapters["all"])
    np.testing.assert_array_equal(adapted_logits(tiny_llama, folder), expected)


def test_either_format_of_adapter_fits_either_of_base(tiny_llama, tiny_adapters, tmp_path):
    folder = tiny_adapters["all"]
    expected = peft_logits(tiny_llama, folder, TOKENS)
    as_gguf = convert_adapter(tiny_llama, Path(folder), tmp_path / "adapter.gguf")
    for base in (tiny_llama, convert(tiny_llama, tmp_path / "base.gguf")):
        for adapter in (folder, as_gguf):
            assert mean_kl(expected, adapted_logits(base, adapter)) < 1e-4
    with pytest.raises(ModelError, match=r"is a LoRA adapter.*--lora"):
        LLM(as_gguf)
    with pytest.raises(ModelError, match="is a model, not a LoRA adapter"):
        LLM(tiny_llama, lora={"a": tmp_path / "base.gguf"})


def test_heads_that_gguf_reorders_are_not_misread(tiny_of, tmp_path):
    base = tiny_of("qwen3_5_text")
    converted = convert(base, tmp_path / "base.gguf")
    with pytest.raises(ModelError, match="DeltaNet"):
        LLM(converted, lora={"a": save_adapter(base, tmp_path / "all")})
    adapter = save_adapter(
        base, tmp_path / "some", target_modules=["q_proj", "up_proj"], spread=0.1
    )
    assert mean_kl(peft_logits(base, adapter, TOKENS), adapted_logits(converted, adapter)) < 1e-4


def test_an_adapter_as_the_model_finds_its_base_and_brings_its_template(
    tiny_llama, tiny_adapters, tmp_path, caplog
):
    folder = shutil.copytree(tiny_adapters["all"], tmp_path / "adapter")
    (folder / "chat_template.jinja").write_text("{{ bos_token }}the {{ messages[0].content }}")
    with LLM(folder) as alone, LLM(tiny_llama, lora={"a": folder}) as both:
        result = alone.chat([{"role": "user", "content": "end"}], SamplingParams(**GREEDY))
        [expected] = both.generate([result.prompt_token_ids], SamplingParams(adapter="a", **GREEDY))
        assert result.logprobs == expected.logprobs and len(result.prompt_token_ids) < 8
        assert alone.fingerprint.startswith(both.fingerprint + "+lora-")
        with pytest.raises(RequestError, match=r"no adapter 'b'. These are loaded: a"):
            both.generate("the", SamplingParams(adapter="b"))
    assert "a has a chat template of its own" in caplog.text
    edit_json(folder / "adapter_config.json", base_model_name_or_path="/gone/base")
    with pytest.raises(ModelError, match=r"made for /gone/base.*--lora"):
        LLM(folder)


def test_an_adapter_beside_base_weights_gets_a_warning(tiny_llama, tiny_adapters, tmp_path, caplog):
    folder = shutil.copytree(
        tiny_adapters["all"], copy_of(tiny_llama, tmp_path), dirs_exist_ok=True
    )
    with caplog.at_level(logging.WARNING):
        LLM(folder, lora={"a": folder}).close()
        assert "not applied" not in caplog.text
        LLM(folder).close()
    assert (
        f"not applied. Unless it is merged into these weights already, add --lora NAME={folder}"
        in caplog.text
    )


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("llama", {"use_dora": True}, "DoRA"),
        ("llama", {"target_modules": ["embed_tokens"]}, "a change to the embeddings"),
        ("llama", {"lora_bias": True, "target_modules": ["q_proj"]}, "lora_bias"),
        ("llama", {"trainable_token_indices": [5]}, "replaced embeddings"),
        ("llama", {"init_lora_weights": "pissa"}, "pissa"),
        ("deepseek_v3", {"target_modules": ["kv_b_proj"]}, "latent attention"),
    ],
)
def test_other_kinds_are_refused_by_name(tiny_of, family, settings, words, tmp_path):
    adapter = save_adapter(tiny_of(family), tmp_path, **settings)
    with pytest.raises(ModelError, match=f"{words}.*merge_and_unload"):
        LLM(tiny_of(family), lora={"a": adapter})


def test_saved_embeddings_are_refused_only_if_they_were_trained(tiny_llama, tmp_path):
    adapter = save_adapter(
        tiny_llama, tmp_path, modules_to_save=["embed_tokens", "lm_head"], spread=0.1
    )
    expected = peft_logits(tiny_llama, adapter, TOKENS)
    assert mean_kl(expected, adapted_logits(tiny_llama, adapter)) < 1e-4
    tensors = load_file(path := adapter / "adapter_model.safetensors")
    tensors["base_model.model.model.embed_tokens.weight"][300] += 0.01
    save_file(tensors, path)
    with pytest.raises(ModelError, match="replaced embeddings"):
        LLM(tiny_llama, lora={"a": adapter})


@pytest.mark.parametrize("other", [{"intermediate_size": 64}, {"num_hidden_layers": 1}])
def test_an_adapter_of_another_base_is_refused(tiny_llama, tiny_adapters, other, tmp_path):
    with pytest.raises(ModelError, match=f"does not fit.*It was made for {tiny_llama}"):
        LLM(save_tiny("llama", tmp_path, **other), lora={"a": tiny_adapters["all"]})


def test_damaged_adapters_and_wrong_options(tiny_llama, tiny_adapters, embedder_of, tmp_path):
    folder = shutil.copytree(tiny_adapters["all"], tmp_path / "adapter")
    tensors = load_file(path := folder / "adapter_model.safetensors")
    first, second, *_ = sorted(tensors)
    for changed, words in [
        (tensors | {first: tensors[first] * np.nan}, "NaN"),
        ({k: v for k, v in tensors.items() if k != first}, "lacks a second matrix"),
        ({k: v for k, v in tensors.items() if k != second}, "lacks a second matrix"),
        ({}, "changes no layer"),
    ]:
        save_file(changed, path)
        with pytest.raises(ModelError, match=words):
            LLM(tiny_llama, lora={"a": folder})
    with pytest.raises(ModelError, match=r"has no adapter_config.json"):
        LLM(tiny_llama, lora={"a": tiny_llama})
    with pytest.raises(OptionError, match="NAME=PATH"):
        LLM(tiny_llama, lora=str(folder))
    with pytest.raises(OptionError, match="takes no adapter"):
        LLM(embedder_of("bert"), lora=tiny_adapters)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_a_trained_head_is_not_hidden_by_a_quantized_base(tmp_path, kind):
    base = save_tiny("llama", tmp_path / "base", hidden_size=96)
    kind = gguf.GGMLQuantizationType[kind]

    def encode(name, values):
        return (gguf.quantize(values, kind), kind) if name == "output.weight" else (values, None)

    converted = convert(base, tmp_path / "base.gguf", encode)
    adapter = save_adapter(base, tmp_path / "adapter", modules_to_save=["lm_head"], spread=0.1)
    tensors = load_file(path := adapter / "adapter_model.safetensors")
    tensors["base_model.model.lm_head.weight"] *= 1.05
    save_file(tensors, path)
    with pytest.raises(ModelError, match="replaced embeddings"):
        LLM(converted, lora={"a": adapter})


def test_unused_adapter_files_of_other_kinds_get_a_warning(tiny_llama, tmp_path, caplog):
    folder = copy_of(tiny_llama, tmp_path)
    (folder / "sql-lora-F16.gguf").touch()
    LLM(folder).close()
    assert "not applied" in caplog.text and "sql-lora-F16.gguf" in caplog.text
