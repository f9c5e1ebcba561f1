"""The distribution that sampling draws from, and the checks on its settings."""

import numpy as np
import pytest
import torch
import transformers

from firstword import LLM, EngineError, RequestError, SamplingParams
from firstword.devices.cpu.isa import choose_isa, runnable_isas
from firstword.sampling.sampler import Sampler, as_logprob, require_finite
from firstword.step import Draw, Sample
from support.checkpoints import copy_of, edit_json
from support.logits import log_softmax

FASTEST = choose_isa()


def sampler(prompt=(0,), choice=0, **settings):
    params = SamplingParams(**{"temperature": 1, "top_p": 1, "seed": 0} | settings)
    return Sampler(params, prompt, eos_ids=[2]).for_choice(choice)


def draw(one, logits, isa=FASTEST):
    """Takes a sampler through one token, as a step and the engine do between them."""
    sample = Sample(*isa.sample(logits, one.next_draw()))
    require_finite(sample)
    one.accept(sample.token)
    return sample


def draws(logits, count, isa=FASTEST, **settings):
    one, row = sampler(**settings), np.array(logits, np.float32)
    return [draw(one, row, isa).token for _ in range(count)]


def logprob_of(isa, logits, token, top):
    return as_logprob(Sample(*isa.sample(logits, Draw(given_token=token, top_logprobs=top))))


def intended(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    """The filters one after another, with a sort."""
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    p = np.exp(log_softmax(logits[order] / temperature))
    keep = (np.cumsum(p) - p < top_p - 1e-6) & (p >= min_p * p[0])
    full = np.zeros(len(logits))
    full[order[keep]] = p[keep] / p[keep].sum()
    return full


def assert_fits(tokens, expected):
    counts = np.bincount(tokens, minlength=len(expected))
    assert not counts[expected == 0].any()
    mean = expected[expected > 0] * len(tokens)
    chi_square, freedom = ((counts[expected > 0] - mean) ** 2 / mean).sum(), len(mean) - 1
    assert chi_square < freedom + 4.5 * np.sqrt(2 * freedom)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"temperature": 2, "top_k": 7},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"temperature": 1.3, "top_k": 40, "top_p": 0.8, "min_p": 0.05},
    ],
    ids=str,
)
def test_frequencies_fit_the_distribution(settings):
    logits = np.random.default_rng(0).normal(0, 1, 101).astype(np.float32)
    assert_fits(draws(logits, 60_000, **settings), intended(logits, **settings))


def test_seeds_and_choices_are_independent():
    flat = np.zeros(8, np.float32)
    for other in (lambda s: sampler(seed=s + 1), lambda s: sampler(seed=s, choice=1)):
        pairs = [
            8 * draw(sampler(seed=s), flat).token + draw(other(s), flat).token for s in range(5000)
        ]
        assert_fits(pairs, np.full(64, 1 / 64))


def test_a_long_tail_gets_its_share():
    logits = np.full(50_000, np.log(0.1 / 49_999))
    logits[123] = np.log(0.9)
    assert_fits([token != 123 for token in draws(logits, 10_000)], np.array([0.9, 0.1]))


@pytest.mark.parametrize("shift", [0, 1, -7.3, 25, -50, 100])
def test_top_p_keeps_exactly_the_nucleus(isa, shift):
    logits = np.log([0.8, 0.1, 0.05, 0.05]) + shift
    assert set(draws(logits, 2000, top_p=0.9, isa=isa)) == {0, 1}


def test_ties_go_to_the_lowest_id(isa):
    logits = [0] * 20 + [5] * 20
    assert set(draws(logits, 50, temperature=0, isa=isa)) == {20}
    assert set(draws(logits, 300, top_k=3, isa=isa)) == {20, 21, 22}
    assert set(draws([1] * 40, 500, top_p=0.1, isa=isa)) == {0, 1, 2, 3}


def test_edge_settings():
    logits = np.random.default_rng(0).normal(0, 1, 50)
    for greedy in ({"top_p": 0}, {"top_k": 1}, {"min_p": 1}, {"temperature": 1e-40}):
        assert set(draws(logits, 50, **greedy)) == {logits.argmax()}
    for unfiltered in ({"top_k": 10**12}, {"top_k": -1}, {"top_k": 50}):
        assert draws(logits, 50, **unfiltered) == draws(logits, 50)
    assert draws(logits, 50, seed=-5) == draws(logits, 50, seed=-5) != draws(logits, 50, seed=5)


def test_instruction_sets_give_the_same_tokens_and_logprobs(isa):
    logits = np.random.default_rng(0).normal(0, 3, 5003).astype(np.float32)
    scalar, settings = runnable_isas()["scalar"], {"top_p": 0.9, "top_k": 2000}
    assert draws(logits, 200, isa=isa, **settings) == draws(logits, 200, isa=scalar, **settings)
    given = logprob_of(isa, logits, 7, 20)
    assert given == logprob_of(scalar, logits, 7, 20)
    ids, values = zip(*given.top, strict=True)
    assert list(ids) == np.argsort(-logits)[:20].tolist()
    np.testing.assert_allclose([*values, given.logprob], log_softmax(logits)[[*ids, 7]], rtol=1e-6)


def test_bias_then_penalties():
    rng = np.random.default_rng(0)
    prompt, answer = [3, 3, 5, 9], []
    one = sampler(
        prompt,
        temperature=0,
        logit_bias={4: 1.5},
        repetition_penalty=1.4,
        frequency_penalty=0.3,
        presence_penalty=0.5,
        logprobs=0,
    )
    for _ in range(100):
        raw = rng.normal(0, 2, 12).astype(np.float32)
        expected = transformers.RepetitionPenaltyLogitsProcessor(1.4)(
            torch.tensor([prompt + answer]), torch.tensor(raw + 1.5 * np.eye(12)[4])[None]
        )[0].numpy()
        counts = np.bincount(answer, minlength=12) if answer else np.zeros(12)
        token, logprob, _ = draw(one, raw)
        assert token == (expected - 0.3 * counts - 0.5 * (counts > 0)).argmax()
        assert logprob == pytest.approx(log_softmax(raw)[token], abs=1e-5)
        answer.append(token)


def test_min_tokens_holds_back_eos():
    assert draws([0, 1, 9], 5, temperature=0, min_tokens=3) == [1, 1, 1, 2, 2]


@pytest.mark.parametrize("logits", [[0, np.nan, 1], [0, np.inf], [-np.inf] * 3])
def test_broken_logits_are_an_error(isa, logits):
    with pytest.raises(EngineError, match="not finite"):
        draws(logits, 1, isa=isa)


def test_defaults_come_from_the_generation_config(tiny_llama, tmp_path):
    def answer(model, **settings):
        with LLM(model) as llm:
            return llm.generate("the", SamplingParams(max_tokens=30, **settings))[0].token_ids

    folder, defaults = copy_of(tiny_llama, tmp_path), {"temperature": 0.5, "top_k": 4}
    edit_json(folder / "generation_config.json", **defaults)
    assert answer(folder, seed=1) == answer(tiny_llama, seed=1, **defaults)
    assert answer(folder, seed=1) != answer(tiny_llama, seed=1)
    assert answer(folder, seed=1, temperature=1, top_k=0) == answer(tiny_llama, seed=1)
    assert answer(tiny_llama, min_tokens=30) != answer(tiny_llama, min_tokens=30)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", float("nan")),
        ("temperature", -1),
        ("temperature", "hot"),
        ("top_p", 1.1),
        ("top_k", 2.5),
        ("seed", 2**64),
        ("max_tokens", -1),
        ("max_tokens", True),
        ("n", 0),
        ("repetition_penalty", 0),
        ("stop", [1]),
        ("stop", "\ud800"),
        ("logit_bias", {"cat": 1}),
        ("logit_bias", {1: float("inf")}),
        ("logprobs", 21),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(RequestError, match=name) as caught:
        SamplingParams(**{name: value})
    assert caught.value.param == name
