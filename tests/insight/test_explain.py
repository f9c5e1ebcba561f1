"""Every number of `firstword explain` comes from the run."""

import base64
import json
import re

import numpy as np
import pytest
import torch
import transformers

from firstword import LLM, SamplingParams
from firstword.devices.cpu.isa import choose_isa
from firstword.insight.advice import advise
from firstword.insight.explain import filtered, make_report
from firstword.insight.limits import Limits
from firstword.insight.recording import COPYING, Recorder
from firstword.step import Draw
from support.checkpoints import SMOL
from support.commands import assert_short_error, firstword
from support.logits import assert_same_bits, drawn_logits, random_tokens

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France?"


def explained(model, prompt, params, layer=None, head=None, **options):
    run = Recorder(str(model), options)
    run.run(prompt, params)
    run.service.close()
    return make_report(run, Limits(1e10, 1e11, 1e11), layer, head), run


def test_its_tokens_are_those_of_run():
    flags = "--seed", 3, "--temperature", 0.9, "--top-p", 0.9, "--max-tokens", 20, "--json"
    ran, report = (
        json.loads(firstword(c, SMOL, QUESTION, *flags).stdout) for c in ("run", "explain")
    )
    for name in ("text", "token_ids", "prompt_token_ids", "finish_reason"):
        assert report[name] == ran[name]
    assert [draw["chosen"] for draw in report["draws"]] == ran["token_ids"]
    assert "".join(report["pieces"]).count(QUESTION) == 1
    for phase in report["phases"][2:]:
        assert sum(seconds for _, seconds in phase["operations"]) == pytest.approx(
            phase["seconds"], rel=0.05
        )
    assert report["cache"]["tokens_computed"] == len(report["pieces"]) - 1


def test_attention_and_probabilities_are_those_of_transformers():
    chat, params = [{"role": "user", "content": QUESTION}], SamplingParams(max_tokens=4, seed=0)
    report, _ = explained(SMOL, chat, params, layer=7, head=5, weights="full")
    ids, prompt = (
        report["prompt_token_ids"] + report["token_ids"][:-1],
        len(report["prompt_token_ids"]),
    )
    settings = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, **settings)
    with torch.no_grad():
        theirs = model(torch.tensor([ids]), output_attentions=True, output_hidden_states=True)
    for heat, expected in zip(report["heat"], theirs.attentions, strict=True):
        roots = np.frombuffer(base64.b64decode(heat["data"]), np.uint8).reshape(heat["heads"], -1)
        lower = expected[0].numpy()[(slice(None), *np.tril_indices(len(ids)))]
        np.testing.assert_allclose((roots / 255) ** 2, lower, atol=0.02)
    row = theirs.attentions[7][0, 5, prompt - 1, :prompt]
    np.testing.assert_allclose(report["head"]["softmax"], row, atol=0.005)
    np.testing.assert_allclose(
        report["embeddings"][-1], theirs.hidden_states[0][0, prompt - 1], rtol=1e-3
    )
    for draw, logits in zip(report["draws"], theirs.logits[0, prompt - 1 :], strict=True):
        for candidate in draw["candidates"]:
            assert candidate["before"] == pytest.approx(
                float(logits.softmax(0)[candidate["id"]]), abs=0.005
            )


def test_the_walk_through_adds_up_and_watching_changes_no_bit(tiny):
    prompt, params = random_tokens(80), SamplingParams(max_tokens=5, seed=1, ignore_eos=True)
    with LLM(tiny, draft="off") as llm, drawn_logits() as logits:
        llm.generate(prompt, params)
    report, run = explained(tiny, prompt, params)
    [expected] = logits.values()
    for draw, raw in zip(run.draws, expected, strict=True):
        assert_same_bits(draw.raw, np.frombuffer(raw, np.float32))
    head = {name: np.array(value) for name, value in report["head"].items()}
    scores, cap = head["keys"] @ head["query"] * head["scale"], head["soft_cap"]
    capped = np.tanh(scores / cap) * cap if cap else scores
    np.testing.assert_allclose(capped, head["scores"], atol=0.03)
    np.testing.assert_allclose(head["softmax"] @ head["values"], head["output"], atol=0.02)


def test_the_disk_cache_hides_no_token_from_it(tiny_llama, tmp_path):
    prompt, params = random_tokens(80), SamplingParams(max_tokens=3, seed=1, ignore_eos=True)
    options = {"disk_cache": "10MiB", "cache_dir": tmp_path}
    with LLM(tiny_llama, **options) as llm:
        llm.generate(prompt, params)
    expected, _ = explained(tiny_llama, prompt, params)
    report, _ = explained(tiny_llama, prompt, params, **options)
    for part in "embeddings", "head", "heat", "draws":
        assert report[part] == expected[part]
    assert report["cache"]["tokens_computed"] == 82


def test_blocks_keep_their_numbers_after_leaving_a_window(tiny_of):
    params = SamplingParams(max_tokens=40, ignore_eos=True)
    report, _ = explained(tiny_of("mistral"), random_tokens(150), params)
    assert report["draws"][-1]["blocks"] == list(range(12))


@pytest.mark.parametrize("max_tokens", [1, 3])
def test_each_phase_has_its_own_sampling_time(tiny_llama, max_tokens):
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
    report, run = explained(tiny_llama, "the", params)
    seconds = [dict(phase["operations"])["sampling"] for phase in report["phases"][2:]]
    assert min(seconds) > 0
    assert sum(seconds) == pytest.approx(run.seconds_by_operation["sampling"])


@pytest.mark.parametrize("filters", [(0, 0, 1, 0), (0.7, 0, 0.9, 0), (1.5, 6, 0.95, 0.2)])
def test_the_distribution_shown_is_the_one_drawn_from(filters):
    logits = np.random.default_rng(0).normal(0, 2, 40).astype(np.float32)
    params = SamplingParams(
        **dict(zip(("temperature", "top_k", "top_p", "min_p"), filters, strict=True))
    )
    isa, shown = choose_isa(), filtered(logits, params)
    tokens = [isa.sample(logits, Draw(*filters, key))[0] for key in range(20_000)]
    drawn = np.bincount(tokens, minlength=40)
    assert list(drawn > 0) == list(shown > 0)
    np.testing.assert_allclose(drawn / drawn.sum(), shown, atol=0.015)


@pytest.mark.parametrize(
    ("prompt_tokens", "options", "flags"),
    [
        (8, {}, {"--weights q4"}),
        (8, {"weights": "q4"}, set()),
        (900, {}, {"--weights q4", "--kv-cache q8"}),
        (900, {"weights": "q4", "kv_cache": "q8"}, {"--kv-cache turbo4"}),
    ],
)
def test_the_advice_begins_with_the_longer_phase(tiny_llama, prompt_tokens, options, flags):
    params = SamplingParams(max_tokens=3, ignore_eos=True)
    report, run = explained(tiny_llama, random_tokens(prompt_tokens), params, **options)

    def advice(prefill_s, decode_s, copying_s=0):
        phases = [
            phase | {"seconds": s, "least_seconds": s / 2, "operations": [(COPYING, copying_s)]}
            for phase, s in zip(report["phases"][2:], (prefill_s, decode_s), strict=True)
        ]
        return advise(phases, run.service.setup, run.service.options)

    decode, prefill = advice(1, 3)
    assert decode.startswith("Decode took 75%") and prefill.startswith("Prefill took 25%")
    assert set(re.findall(r"--(?:weights|kv-cache) \w+", decode)) == flags
    prefill, caveat = advice(99, 1, copying_s=33)
    assert "in common first" in prefill and "took 33% of prefill" in caveat


def test_the_terminal_gets_every_part_and_no_escape(tiny_llama):
    printed = firstword("explain", tiny_llama, "a \x1b[2J \x9b b", "--max-tokens", 3).stdout
    assert all(f"\n{number}. " in "\n" + printed for number in range(1, 8))
    opening = printed.partition("\n2. ")[0]
    assert "The first token came after" in opening and "% of the time." in opening
    assert "\x1b" not in printed and "\x9b" not in printed
    assert_short_error(firstword("explain", tiny_llama, "a", "--layer", 2), "0, 1")
    assert_short_error(firstword("explain", tiny_llama, "a", "--replicas", 2), "one process")
