"""Draft tokens never change an answer."""

import functools
import json
from itertools import pairwise
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firstword import LLM, OptionError, RequestError, SamplingParams
from firstword.scheduling.cost import CostModel
from firstword.scheduling.sequence import Sequence
from firstword.speculation.drafter import Draft, DraftBudget
from firstword.speculation.lookup import LookupDrafter
from firstword.structured import guide
from support.checkpoints import GPT2, SMOL, save_tiny, tiny_tokenizer
from support.logits import assert_no_block_is_held, drawn_logits, engine_of, random_tokens
from support.serving import serving

pytestmark = pytest.mark.slow

PASSAGE = "The lighthouse keeper climbed ninety steps each night, lit the lamp and wound the clock."
QUOTE = f"{PASSAGE}\n{PASSAGE}\n{PASSAGE}\nThe lighthouse"


@pytest.fixture
def eager():
    """Takes timing out of the decision, so that drafts are made on any machine."""

    def is_worth(self, chance, rows=1, drafting_s=0):
        return rows <= self.rows_left and chance > 0.02 * rows

    with mock.patch.object(DraftBudget, "is_worth", is_worth):
        yield


class Scripted:
    """Knows the answers, and spoils every `period`th draft token."""

    def __init__(self, results, period=10**9):
        self.texts = [result.prompt_token_ids + result.token_ids + [5] * 30 for result in results]
        self.period, self.count = period, 0

    def propose(self, drafts, budget):
        for draft in drafts:
            known = draft.sequence.tokens
            text = next(text for text in self.texts if text[: len(known)] == known)
            for token in text[len(known) :][: min(draft.room, budget.rows_left)]:
                self.count += 1
                draft.tokens.append(token if self.count % self.period else (token + 1) % 300)
                budget.take(1)

    def forget(self, sequence):
        pass


def answers(model, prompts, params, drafter=None, must_preempt=False, **options):
    with LLM(model, **options) as llm:
        engine = engine_of(llm)
        engine.drafter = drafter or engine.drafter
        results = llm.generate(prompts, params)
        assert_no_block_is_held(engine)
        if must_preempt:
            assert engine.scheduler.num_preemptions > 0
    return results


def visible(results):
    return [(r.text, r.token_ids, r.logprobs, r.prompt_logprobs, r.finish_reason) for r in results]


def accepted(results):
    return sum(result.timings.accepted_tokens for result in results)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_real_model_answers_alike_with_every_drafter(eager, temperature):
    prompts = [QUOTE, [{"role": "user", "content": "What is gravity?"}]]
    params = SamplingParams(temperature=temperature, seed=3, max_tokens=48, logprobs=2)
    plain = answers(SMOL, prompts, params, draft="off")
    assert accepted(plain) == plain[0].timings.drafted_tokens == 0
    for draft in ("lookup", SMOL):
        results = answers(SMOL, prompts, params, draft=draft)
        assert visible(results) == visible(plain) and accepted(results) > 10
    bad = answers(SMOL, prompts, params, Scripted(plain, period=2))
    assert visible(bad) == visible(plain)
    assert 0 < accepted(bad) < sum(result.timings.drafted_tokens for result in bad) / 4


@pytest.mark.parametrize(
    ("family", "kv_cache"),
    [
        *(("llama", kv_cache) for kv_cache in ("f16", "q8", "turbo4", "turbo3", "q8/turbo4")),
        *((family, "f16") for family in ("gpt2", "mistral", "gemma4_text", "qwen3_moe")),
        *((family, "f16") for family in ("qwen3_5_text", "granitemoehybrid", "lfm2")),
    ],
)
@pytest.mark.parametrize("pool", ["256tokens", "4096tokens"])
def test_logits_are_bit_identical_under_penalties_sharing_and_preemption(
    eager, tiny_of, family, kv_cache, pool
):
    tiny = tiny_of(family)
    prompts = [random_tokens(40) + random_tokens(i + 1, seed=i + 1) for i in range(6)]
    settings = {"max_tokens": 90, "ignore_eos": True, "repetition_penalty": 1.1, "top_k": 20}
    params = [
        SamplingParams(
            seed=i, temperature=i % 2, presence_penalty=0.2, prompt_logprobs=1, **settings
        )
        for i in range(6)
    ]
    options = {"kv_cache": kv_cache, "kv_memory": pool, "must_preempt": pool == "256tokens"}
    with drawn_logits() as expected:
        plain = answers(tiny, prompts, params, draft="off", **options)
    for how in ({"draft": tiny, "draft_weights": "q8"}, {"drafter": Scripted(plain, period=7)}):
        with drawn_logits() as logits:
            results = answers(tiny, prompts, params, **how, **options)
        assert logits == expected and visible(results) == visible(plain)
        assert accepted(results) > 50


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_draft_model_with_the_targets_weights_is_always_right(eager, tiny_of, family):
    """So its caches and its noise follow the text exactly."""
    params = SamplingParams(seed=1, max_tokens=200, ignore_eos=True, frequency_penalty=0.5)
    tiny = tiny_of(family)
    [result] = answers(tiny, [random_tokens(600)], params, draft=tiny, draft_weights="q8")
    assert result.timings.accepted_tokens == result.timings.drafted_tokens > 100


@pytest.mark.parametrize("changes", [{"vocab_size": 295}, {"vocab_size": 320, "n_positions": 40}])
def test_an_unrelated_draft_model_of_another_size(eager, tiny_llama, tmp_path, changes):
    params = SamplingParams(seed=1, max_tokens=100, ignore_eos=True, logit_bias={300: 3})
    results = answers(tiny_llama, [[300, 5]], params, draft=save_tiny("gpt2", tmp_path, **changes))
    assert visible(results) == visible(answers(tiny_llama, [[300, 5]], params, draft="off"))
    assert results[0].timings.drafted_tokens > 0


@functools.cache
def uncut_quote():
    return answers(SMOL, QUOTE, SamplingParams(temperature=0, max_tokens=60), draft="off")


@pytest.mark.parametrize(
    ("settings", "options", "reason"),
    [
        ({"stop": "ninety ste"}, {}, "stop"),
        ({"max_tokens": 7}, {}, "length"),
        ({}, {"max_context": 80}, "length"),
        ({}, {"kv_memory": "80tokens"}, "length"),
        ({"logit_bias": {2: 100}, "min_tokens": 9}, {}, "stop"),
    ],
    ids=str,
)
def test_accepted_runs_are_cut_in_the_right_place(settings, options, reason):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 60} | settings)
    plain = answers(SMOL, QUOTE, params, draft="off", **options)
    # The drafts run on past the end. A bias changes the answer itself, so its script is its own.
    beyond = plain if "logit_bias" in settings else uncut_quote()
    results = answers(SMOL, QUOTE, params, Scripted(beyond), **options)
    assert visible(results) == visible(plain) and results[0].finish_reason == reason
    assert accepted(results) >= len(plain[0].token_ids) - 3


def test_no_wrong_draft_token_reaches_the_prefix_cache(tiny_llama):
    params = SamplingParams(seed=1, max_tokens=100, ignore_eos=True, logprobs=1)
    [plain] = answers(tiny_llama, [random_tokens(10)], params, draft="off")
    text = plain.prompt_token_ids + plain.token_ids
    with LLM(tiny_llama) as llm:
        engine = engine_of(llm)
        engine.drafter = Scripted([plain], period=9)
        llm.generate(plain.prompt_token_ids, params)
        engine.drafter = None
        assert engine.scheduler.caches[0].pool.num_cached == len(text) // 16
        [warm] = llm.generate(text, params)
    assert warm.cached_tokens == 96
    assert visible([warm]) == visible(answers(tiny_llama, [text], params, draft="off"))


@pytest.mark.parametrize("period", [2, 5, 10**9])
@pytest.mark.parametrize(
    "settings",
    [
        {"regex": "[a-h]{20}(x|yz)[0-9]{9}"},
        {"regex": "[a-h]{3,60}", "min_tokens": 25, "logit_bias": {2: 100}},
        {"regex": "[a-h]{30}", "min_tokens": 50},
        {"min_tokens": 25, "logit_bias": {2: 100}},
    ],
    ids=str,
)
def test_a_drafts_rows_are_sampled_as_without_drafts(eager, tiny_llama, settings, period):
    """The drafts run on past the grammar's end, and many of the spoiled tokens break it."""
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.5}
    prompts = [random_tokens(9, seed=i) for i in range(4)]
    params = [
        SamplingParams(seed=i, temperature=i % 2, max_tokens=70, logprobs=2, **penalties | settings)
        for i in range(4)
    ]
    plain = answers(tiny_llama, prompts, params, draft="off")
    assert {result.finish_reason for result in plain} == {"stop"}
    results = answers(tiny_llama, prompts, params, Scripted(plain, period))
    assert visible(results) == visible(plain) and accepted(results) > 0


class Insisting:
    """Always drafts the same tokens."""

    def __init__(self, tokens):
        self.tokens = tokens

    def propose(self, drafts, budget):
        for draft in drafts:
            draft.tokens += self.tokens[: draft.room]

    def forget(self, sequence):
        pass


def test_a_grammar_fails_only_where_the_answer_goes(eager, tiny_llama, monkeypatch):
    monkeypatch.setattr(guide, "MAX_FORCED_BYTES", 50)
    a, b, c = map(tiny_tokenizer().token_to_id, "abc")

    def answer(bias, drafter=None):
        params = SamplingParams(regex="a[ad]*(bc{99})?", seed=1, max_tokens=20, logit_bias=bias)
        return answers(tiny_llama, [[5]], params, drafter, draft="off")

    results = answer({a: 100}, Insisting([a, b, c]))
    assert visible(results) == visible(answer({a: 100})) and accepted(results) > 5
    for drafter in (None, Insisting([b, c])):
        with pytest.raises(RequestError, match="may force 50 bytes"):
            answer({b: 100}, drafter)


def test_forced_tokens_are_not_drafted_for_a_request_that_wants_no_tokens(eager, tiny_of):
    """With a prefix hit, one row is left, as in decoding. Drafts would pass the last position."""
    prompt, choice = random_tokens(1009), [" ".join(["word"] * 45)]
    with LLM(tiny_of("gpt2")) as llm:
        for cached_tokens in (0, 1008):
            [result] = llm.generate(prompt, SamplingParams(max_tokens=0, choice=choice))
            assert (result.token_ids, result.finish_reason) == ([], "length")
            assert (result.cached_tokens, result.timings.drafted_tokens) == (cached_tokens, 0)
        [result] = llm.generate(prompt, SamplingParams(choice=choice))
        assert len(result.token_ids) == 15 and result.timings.drafted_tokens > 0


def budget(sequences=1, row_s=0.05, **changes):
    values = {"tokens": sequences, "seconds": 1.0, "rows_left": 200, "limit_s": 100} | changes
    return DraftBudget(row_s=row_s, **values)


def lookup(tokens, allowed=None, drafter=None, sequence=None):
    draft = Draft(sequence or Sequence(list(tokens)), None, room=8)
    (drafter or LookupDrafter()).propose([draft], allowed or budget(row_s=0.001))
    return draft.tokens


@pytest.mark.parametrize("rows", [1, 3])
def test_only_doubtful_drafts_pay_for_redoing_a_recurrent_state(rows):
    def dearest_row_s(chance, redoes):
        prices = (hundredths / 100 for hundredths in range(1, 100))
        budgets = (budget(row_s=row_s, redoes=redoes) for row_s in prices)
        return max(each.row_s for each in budgets if each.is_worth(chance * rows, rows))

    assert dearest_row_s(0.99, True) > 0.95 * dearest_row_s(0.99, False)
    assert dearest_row_s(0.7, True) < 0.8 * dearest_row_s(0.7, False)


def test_lookup_continues_the_longest_match():
    assert lookup([1, 2, 3, 4, 5, 6, 7, 9, 4, 8, 1, 2, 3, 4])[:4] == [5, 6, 7, 9]
    assert lookup([7, 8] * 10) == [7, 8] * 4
    assert lookup(range(50)) == []


def test_drafts_shrink_as_rows_cost_more():
    text = [*range(40), *range(20)]
    counts = [len(lookup(text, budget(row_s=cost))) for cost in (0.01, 0.3, 1.0)]
    assert counts[0] == 8 and 0 < counts[1] < 8 and counts[2] == 0
    assert lookup(text, budget(sequences=16, row_s=1 / 16)) == []  # bound by compute
    assert len(lookup(text, budget(limit_s=1.12))) == len(lookup(text, budget(rows_left=2))) == 2


def test_lookup_learns_that_it_is_wrong():
    drafter, sequence, counts = LookupDrafter(), Sequence([]), []
    for ending in range(100, 140):  # the same four tokens, never followed by the same fifth
        for token in (1, 2, 3, 4, ending):
            sequence.tokens.append(token)
            drafted = lookup(None, budget(row_s=0.2), drafter, sequence)
            counts += [len(drafted)] if token == 4 else []
    assert counts[1] > 0 and counts[-1] == 0


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=40), max_size=20))
def test_lookup_drafts_what_once_followed_the_last_token(runs):
    drafter, sequence = LookupDrafter(), Sequence([0])
    for run in runs:
        sequence.tokens += run
        for drafted in lookup(None, None, drafter, sequence)[:1]:
            assert (sequence.tokens[-1], drafted) in pairwise(sequence.tokens)


def test_another_tokenizer_is_refused_by_name():
    with pytest.raises(OptionError, match=f"{GPT2} has another tokenizer than {SMOL}"):
        LLM(SMOL, draft=GPT2, draft_weights="q8")


@pytest.mark.parametrize("period", [3, 10**9])
def test_a_recurrent_answer_with_drafts_still_leaves_its_snapshots(tiny_of, period):
    model, prompt = tiny_of("qwen3_5_text"), random_tokens(21)
    params = SamplingParams(temperature=0, max_tokens=150, ignore_eos=True, logprobs=0)
    [plain] = answers(model, [prompt], params, draft="off")
    next_turn = [prompt + plain.token_ids + [7]]
    with LLM(model) as llm:
        engine_of(llm).drafter = Scripted([plain], period)
        [first] = llm.generate([prompt], params)
        engine_of(llm).drafter = None
        [second] = llm.generate(next_turn, params)
    assert visible([first]) == visible([plain]) and accepted([first]) > 30
    assert second.cached_tokens >= len(next_turn[0]) - 34
    assert visible([second]) == visible(answers(model, next_turn, params, draft="off"))


def test_usage_is_unchanged_and_acceptance_is_reported(eager):
    body, replies = {"prompt": QUOTE, "temperature": 0, "max_tokens": 40, "logprobs": 1}, []
    for draft in ("off", "lookup"):
        with serving(SMOL, draft=draft) as server:
            replies.append(json.loads(server.fetch("/v1/completions", body).text))
            for name in ("drafted_tokens", "accepted_tokens"):
                assert server.metric(f"{name}_total") == replies[-1]["timings"][name]
    assert all(replies[0][key] == replies[1][key] for key in ("choices", "usage"))
    assert replies[1]["timings"]["accepted_tokens"] > 20


def test_a_draft_model_whose_states_outgrow_its_share_of_the_pool(eager, tiny_llama, tmp_path):
    sizes = {"linear_key_head_dim": 256, "linear_value_head_dim": 256, "linear_num_value_heads": 18}
    draft = save_tiny("qwen3_5_text", tmp_path, **sizes)
    params = SamplingParams(seed=1, max_tokens=20, ignore_eos=True)
    [result] = answers(tiny_llama, [[5, 6]], params, draft=draft, kv_memory="64MiB")
    assert result.timings.drafted_tokens > 0


def test_one_slow_step_does_not_end_drafting(tiny_llama):
    """The costs are given, and not timed. The first step with a draft is very slow."""
    observe, slow_steps = CostModel.observe, [0.02]

    def given_cost(self, size, seconds):
        extra_s = slow_steps.pop() if slow_steps and size.logit_rows > 1 else 0
        observe(self, size, 0.02 + 0.002 * size.rows + extra_s)

    params = SamplingParams(temperature=0, max_tokens=200, logit_bias={7: 100})
    with mock.patch.object(CostModel, "observe", given_cost):
        assert accepted(answers(tiny_llama, [random_tokens(16)], params)) > 100
    assert not slow_steps
