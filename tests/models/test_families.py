"""What is particular to some families. test_transformers and test_same_bits cover them all."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from firstword import LLM, ModelError, SamplingParams
from firstword.graph.ops import attention
from firstword.graph.tracer import trace
from firstword.models import build_model, text_settings
from support.checkpoints import (
    RELATIVES,
    add_tokenizer,
    copy_of,
    edit_json,
    randomize,
    respell_as_published,
    save_tiny,
    tiny_config,
)
from support.logits import (
    assert_same_bits,
    engine_of,
    mean_kl,
    our_logits,
    random_tokens,
    their_logits,
)

TOKENS = random_tokens(100)
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 78,
}


@pytest.mark.parametrize(
    ("wrapper", "family", "tower"),
    [
        ("gemma3", "gemma3_text", TOWER),
        ("gemma4", "gemma4_text", TOWER | {"num_key_value_heads": 2, "head_dim": 8}),
        ("mistral3", "mistral", TOWER | {"model_type": "pixtral"}),
        ("mistral3", "ministral3", TOWER | {"model_type": "pixtral"}),
        ("qwen3_vl", "qwen3_vl_text", QWEN_TOWER),
        ("qwen3_vl_moe", "qwen3_vl_moe_text", QWEN_TOWER),
        ("qwen3_5", "qwen3_5_text", QWEN_TOWER),
        ("qwen3_5_moe", "qwen3_5_moe_text", QWEN_TOWER),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("original_format", [True, False])
def test_a_multimodal_checkpoint_runs_its_text_model(
    tmp_path, wrapper, family, tower, original_format
):
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=tiny_config(family, pad_token_id=0), vision_config=tower
    )
    model = randomize(
        transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
    ).eval()
    model.save_pretrained(tmp_path, save_original_format=original_format)
    tokens = [token + 10 for token in random_tokens(100, vocab=280)]
    with torch.no_grad():
        theirs = model(torch.tensor([tokens])).logits[0].numpy()
    ours = our_logits(add_tokenizer(tmp_path), tokens, weights="full")
    assert mean_kl(theirs, ours) < 1e-5


@pytest.mark.parametrize(
    "family",
    ["mixtral", "qwen3_moe", "granitemoehybrid", "nemotron_h experts", "lfm2_moe", "deepseek_v3"],
)
def test_experts_stacked_or_one_by_one(tiny_of, family, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_of(family))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_same_bits(
        our_logits(add_tokenizer(tmp_path), TOKENS), our_logits(tiny_of(family), TOKENS)
    )


@pytest.mark.parametrize(
    ("family", "drop", "published"),
    [
        (
            "gemma3_text",
            ["rope_parameters", "layer_types", "_sliding_window_pattern", "tie_word_embeddings"],
            {
                "rope_theta": 1e6,
                "rope_local_base_freq": 1e4,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "sliding_window_pattern": 6,
            },
        ),
        (
            "gemma4_text experts",
            ["per_layer_config"],
            {"global_head_dim": 40, "num_global_key_value_heads": 1},
        ),
        (
            "phi3",
            ["rope_parameters"],
            {
                "rope_theta": 10000.0,
                "partial_rotary_factor": 0.5,
                "sliding_window": 262144,
                "rope_scaling": {
                    "type": "su",
                    "short_factor": [1, 1.1, 1.2, 1.5, 2],
                    "long_factor": [1.5, 2, 4, 9, 30],
                },
            },
        ),
        (
            "qwen2",
            ["rope_parameters", "layer_types"],
            {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 1},
        ),
        ("qwen3_moe", ["num_local_experts"], {"num_experts": 7}),
        ("qwen3_5_text", ["layer_types", "partial_rotary_factor"], {"full_attention_interval": 2}),
        ("mixtral", ["rope_parameters"], {"rope_theta": 1e6, "sliding_window": None}),
        (
            "lfm3",
            [],
            {
                "rope_parameters": {
                    "sliding_attention": {"rope_type": "default", "rope_theta": 10000},
                    "full_attention": {
                        "rope_type": "default",
                        "rope_theta": 1000000,
                        "partial_rotary_factor": 0.5,
                    },
                }
            },
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_published_spellings(tiny_of, tmp_path, family, drop, published):
    folder = copy_of(tiny_of(family), tmp_path)
    edit_json(folder / "config.json", drop, **published)
    assert_same_bits(our_logits(folder, TOKENS), our_logits(tiny_of(family), TOKENS))


@pytest.mark.parametrize("family", ["granitemoehybrid", "gpt_oss", "deepseek_v3", *RELATIVES])
def test_a_config_respelled_as_published(tiny_of, tmp_path, family):
    folder = respell_as_published(copy_of(tiny_of(family), tmp_path))
    assert_same_bits(our_logits(folder, TOKENS), our_logits(tiny_of(family), TOKENS))


@pytest.mark.parametrize("key", ["time_step_limit", "mamba_dt_limit"])
def test_only_a_real_limit_on_time_steps_is_refused(key):
    config = tiny_config("nemotron_h").to_dict()
    for most in (float("inf"), 1e308, None, "Infinity", {"__float__": "Infinity"}):
        build_model(text_settings(config | {key: [0.0, most]}, "config.json"))
    for limits in ([0.0, 100.0], [0.001, float("inf")], [0.0], "x"):
        with pytest.raises(ModelError, match="time_step_limit"):
            build_model(text_settings(config | {key: limits}, "config.json"))


def test_nemotron_layers_may_be_listed_as_layer_types():
    config = tiny_config("nemotron_h").to_dict()
    expected = build_model(text_settings(config, "config.json"))
    config["layer_types"] = config.pop("layers_block_type")
    assert build_model(text_settings(config, "config.json")) == expected


@pytest.mark.parametrize("family", ["gpt_oss", "ministral3"])
def test_a_config_without_rope_settings_gets_the_yarn_of_its_family(family):
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=1).to_dict()
    expected = build_model(text_settings(config, "config.json"))
    del config["rope_parameters"]
    assert build_model(text_settings(config, "config.json")) == expected


def test_olmo_3_keeps_the_scaling_of_a_single_rope_section():
    config = tiny_config("olmo3").to_dict()
    for section in config["rope_parameters"].values():
        section["rope_theta"] = 7000.0
    flat = config | {"rope_parameters": config["rope_parameters"]["full_attention"]}
    models = [build_model(text_settings(each, "config.json")) for each in (config, flat)]
    assert models[0] == models[1]


def test_experts_that_are_stored_transposed(tmp_path):
    """Qwen3-VL's are published so, and transformers saves them the other way."""
    config = transformers.AutoConfig.for_model(
        "qwen3_vl_moe", text_config=tiny_config("qwen3_vl_moe_text"), vision_config=QWEN_TOWER
    )
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path, save_original_format=False)
    expected, path = our_logits(add_tokenizer(tmp_path), TOKENS), tmp_path / "model.safetensors"
    tensors = load_file(path)
    swapped = {name: x.mT.copy() for name, x in tensors.items() if ".experts." in name}
    assert swapped["model.language_model.layers.0.mlp.experts.down_proj"].shape == (7, 41, 78)
    save_file(tensors | swapped, path)
    assert_same_bits(our_logits(tmp_path, TOKENS), expected)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_layers_for_multi_token_prediction_are_ignored(tiny_of, tmp_path, family):
    path = copy_of(tiny_of(family), tmp_path) / "model.safetensors"
    tensors = load_file(path)
    extra = {name.replace("layers.1.", "layers.2."): x for name, x in tensors.items()}
    save_file(tensors | extra | {"model.layers.2.eh_proj.weight": np.ones(4, np.float32)}, path)
    assert_same_bits(our_logits(path.parent, TOKENS), our_logits(tiny_of(family), TOKENS))
    edit_json(path.parent / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(ModelError, match="no place"):
        LLM(path.parent)


def test_latent_attention_caches_only_the_compressed_vector(tmp_path):
    save_tiny("deepseek_v3", tmp_path, kv_lora_rank=512, qk_rope_head_dim=64)
    with LLM(tmp_path) as llm:
        assert llm._service.setup.kv_bytes_per_token == 2 * (512 + 64) * 2  # layers, floats, f16


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2", "deepseek_v3"])
def test_compressed_caches_respect_sinks_caps_and_latent_values(tiny_of, monkeypatch, family):
    """With rounding taken away, the rotations and statistics must cancel out."""
    monkeypatch.setattr(attention, "_as_stored", lambda heads, _: heads)
    options = {"weights": "full", "backend": "reference", "kv_cache": "turbo4/q8"}
    ours = our_logits(tiny_of(family), TOKENS, **options)
    np.testing.assert_allclose(ours, their_logits(tiny_of(family), TOKENS), atol=1e-3)


@pytest.mark.parametrize("trained", [{}, {"original_max_position_embeddings": 1024}])
def test_yarn_added_to_a_config_extends_its_context(tiny_of, tmp_path, trained):
    folder = copy_of(tiny_of("qwen2"), tmp_path)
    scaling = {"type": "yarn", "factor": 4.0} | trained
    edit_json(folder / "config.json", ["rope_parameters"], rope_theta=1e4, rope_scaling=scaling)
    with LLM(folder) as llm:
        assert llm._service.setup.max_context == 4096
    tokens = random_tokens(1100)
    assert mean_kl(their_logits(folder, tokens), our_logits(folder, tokens, weights="full")) < 1e-5


def test_yarn_added_beside_rope_parameters_keeps_their_base(tiny_of, tmp_path):
    plain, yarn = {"rope_type": "default", "rope_theta": 500.0}, {"rope_type": "yarn", "factor": 4}
    folder = copy_of(tiny_of("qwen2"), tmp_path)
    edit_json(folder / "config.json", rope_parameters=plain | yarn)
    expected = our_logits(folder, TOKENS)
    edit_json(folder / "config.json", rope_parameters=plain, rope_scaling=yarn)
    assert (our_logits(folder, TOKENS) == expected).all()


def test_longrope_follows_the_context_limit_and_not_the_text(tiny_of):
    phi, tokens = tiny_of("phi3"), TOKENS[:32]
    short = our_logits(phi, tokens, weights="full", max_context=32)
    long = our_logits(phi, tokens, weights="full", max_context=33)
    assert mean_kl(their_logits(phi, tokens), short) < 1e-5 < 1e-3 < mean_kl(short, long)
    assert mean_kl(their_logits(phi, TOKENS)[:32], long) < 1e-5


@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text", "qwen3_5_text", "lfm3"])
@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_a_second_turn_computes_little_more_than_its_new_tokens(
    tiny_of, tmp_path, family, drops_reasoning
):
    template = tmp_path / "template.jinja"
    earlier = "m.content.split('</think>')[-1]" if drops_reasoning else "m.content"
    template.write_text(
        "{% for m in messages %}<|turn|>{{ m.role }}\n{{ EARLIER }}</s>{% endfor %}".replace(
            "EARLIER", earlier
        )
        + "<|turn|>assistant{{ '\\n' }}"
        + "<think>" * drops_reasoning
    )
    # Letters that merge with nothing, so that the answer's text gives its tokens back.
    letters = dict.fromkeys(range(261, 265), 100)
    params = SamplingParams(seed=1, max_tokens=333, logit_bias=letters, logprobs=1)
    chat = [{"role": "user", "content": "tell me all about the weather " * 12}]
    with LLM(tiny_of(family), chat_template=template, draft="off") as llm:
        first = llm.chat(chat, params)
        answer = first.text[:300] + "</think>" * drops_reasoning + first.text[300:]
        chat += [{"role": "assistant", "content": answer}, {"role": "user", "content": "and then?"}]
        counters = engine_of(llm).counters
        before = counters.computed_tokens
        second = llm.chat(chat, SamplingParams(seed=1, max_tokens=1, logprobs=5))
    known = len(first.prompt_token_ids) + (0 if drops_reasoning else 333)
    assert counters.computed_tokens - before <= len(second.prompt_token_ids) - known + 64
    with LLM(tiny_of(family), chat_template=template) as fresh:
        assert (
            fresh.chat(chat, SamplingParams(seed=1, max_tokens=1, logprobs=5)).logprobs
            == second.logprobs
        )


@pytest.mark.parametrize("family", ["gemma3_text", "mistral", "qwen3_5_text"])
def test_a_long_text_in_less_memory_than_its_kv_would_take(tmp_path, family):
    folder = save_tiny(family, tmp_path, max_position_embeddings=4096)
    prompt, params = (
        random_tokens(3900),
        SamplingParams(seed=1, max_tokens=100, logprobs=1, ignore_eos=True),
    )
    config = json.loads((folder / "config.json").read_text())
    every_position = 4000 * config["num_hidden_layers"] * 2 * 2 * 32 * 2
    with LLM(folder, kv_memory=every_position // 2) as llm:
        setup = llm._service.setup
        assert sum(group.nbytes for group in setup.groups) <= every_position // 2
        [tight] = llm.generate(prompt, params)
    with LLM(folder, prefix_cache=False, draft="off") as llm:
        assert llm.generate(prompt, params)[0].logprobs == tight.logprobs
    assert len(tight.token_ids) == 100


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "qwen3_5_moe_text", "gemma4_text", "granitemoehybrid", "deepseek_v3"]
)
def test_quantized_weights_stay_close(tiny_of, family):
    theirs = their_logits(tiny_of(family), TOKENS)
    q8, q4 = (mean_kl(theirs, our_logits(tiny_of(family), TOKENS, weights=w)) for w in ("q8", "q4"))
    unrelated = mean_kl(theirs, np.roll(theirs, 1, axis=0))
    assert q8 < q4 < unrelated / 4


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors"])
@pytest.mark.parametrize("nested", [False, True])
def test_other_quantizations_are_refused_with_a_pointer(tiny_of, tmp_path, method, nested):
    path = copy_of(tiny_of("gemma3_text"), tmp_path) / "config.json"
    if nested:
        path.write_text(
            json.dumps({"model_type": "gemma3", "text_config": json.loads(path.read_text())})
        )
    edit_json(path, quantization_config={"quant_method": method})
    with pytest.raises(ModelError, match=f"{method}.*GGUF.*--weights q8"):
        LLM(path.parent)


def test_fp8_tensors_are_refused_even_if_the_config_is_silent(tmp_path):
    with pytest.raises(ModelError, match=r"F8_E4M3.*GGUF"):
        LLM(save_tiny("qwen3", tmp_path, dtype="float8_e4m3fn"))


@pytest.mark.parametrize("bad", [None, 0, -1, 1.5, "x", [], [7], {"a": 1}, 1 << 30])
@pytest.mark.parametrize(
    "family",
    [
        "phi3",
        "gemma3_text",
        "gemma4_text",
        "gemma4_text experts",
        "qwen3_5_moe_text",
        "smollm3",
        "granitemoehybrid",
        "gpt_oss",
        "lfm3",
        "deepseek_v3",
        *RELATIVES,
    ],
)
def test_any_damaged_setting_runs_or_is_refused(tiny_of, family, bad):
    config = json.loads((tiny_of(family) / "config.json").read_text())
    refused = 0
    for key in config:
        try:
            trace(build_model(text_settings(config | {key: bad}, "config.json")).forward)
        except ModelError:
            refused += 1
    assert refused > 3
