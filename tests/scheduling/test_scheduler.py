"""Blocks, prefix hits and step sizes, in a simulation that checks what every row would read."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstword.scheduling.prompt_logprobs import PromptLogprobCache
from firstword.scheduling.sequence import Sequence
from support.simulation import (
    COMBINATIONS,
    FULL,
    STATE,
    MoodyGrant,
    Simulation,
    each_combination,
    each_with_more_than_full,
    full,
    state,
    window,
)

pytestmark = pytest.mark.slow

ARRIVAL = st.tuples(
    st.lists(st.integers(0, 1), min_size=6, max_size=6),
    st.integers(1, 90),
    st.integers(1, 38),
    st.sampled_from([b"", b"", b"", b"other", None]),
    st.sampled_from([None, None, 0, 3]),
    st.sampled_from([0, 0, 0, -1, 1]),
    st.sampled_from([None, None, "one request", "another"]),
)
LONGEST = 90 + 38
SMALL_GROUPS = {
    "full": st.builds(full, st.integers(8, 24)),
    "window": st.builds(window, st.integers(1, 40), st.integers(8, 24)),
    "state": st.builds(state, st.integers(2, 8)),
}


@pytest.mark.parametrize("kinds", ["none", *COMBINATIONS])
@settings(max_examples=200)
@given(
    data=st.data(),
    generosity=st.sampled_from([None, None, 0, 0.05, 0.5]),
    step_rows=st.sampled_from([3, 20, 256]),
    stages=st.sampled_from([1, 1, 2, 3]),
    target_s=st.sampled_from([None, 0.001, 0.1]),
    history=st.lists(ARRIVAL | st.integers(-4, 12), min_size=8, max_size=40),
)
def test_random_histories(kinds, data, generosity, step_rows, stages, target_s, history):
    groups = [data.draw(SMALL_GROUPS[kind]) for kind in kinds.split("+") if kind != "none"]
    grant = None
    if generosity is not None:
        grant = MoodyGrant(groups, LONGEST, step_rows, generosity, data.draw(st.integers(0, 99)))
    simulation = Simulation(groups, step_rows, stages, grant, tpot_target_s=target_s)
    for event in history:
        if isinstance(event, tuple):
            pattern, length, new, salt, top, priority, request = event
            tokens = [token for token in pattern for _ in range(16)][:length]
            simulation.add(
                tokens, new, salt=salt, prompt_top=top, priority=priority, request=request
            )
        elif event < 0 and simulation.limits:
            simulation.remove(list(simulation.limits)[event % len(simulation.limits)])
            simulation.audit()
        else:
            for _ in range(event):
                if simulation.limits:
                    simulation.step()
    simulation.finish()
    assert not any(cache.pool.num_used for cache in simulation.scheduler.caches)


@pytest.mark.parametrize("top", [None, 2])
def test_simultaneous_requests_compute_their_prefix_once(top):
    simulation = Simulation()
    for own in range(8):
        simulation.add([*range(1024), *[own] * 32], prompt_top=top)
    simulation.finish()
    assert simulation.computed == 1024 + 8 * 32 + (7 * 16 if top else 0)


@each_combination
@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("grows", [False, True])
def test_every_kind_of_cache_shares_a_prefix(groups, stages, grows):
    # A snapshot lasts only while there are states to spare for it.
    generosity = 1 if STATE in groups else 0.05
    groups = [state(12 * stages) if group == STATE else group for group in groups]
    grant = MoodyGrant(groups, 1000, 256, generosity) if grows else None
    simulation = Simulation(groups, stages=stages, grant=grant)
    for own in range(8):
        simulation.add([*range(720), *[own] * 100])
    simulation.finish()
    assert simulation.computed == 720 + 8 * 100


@each_combination
@pytest.mark.parametrize("length", [300, 3000])
def test_scoring_a_prompt_again_hits_the_cache(groups, length):
    """The longer prompt has many more blocks than a pool of windows or of states."""
    simulation = Simulation(groups)
    simulation.add(range(length), prompt_top=2)
    simulation.finish()
    again = simulation.add(range(length), prompt_top=1)
    simulation.finish()
    assert length - again.num_cached_tokens <= 32


def scored(tokens, top=0, known=True):
    sequence = Sequence(list(tokens), prompt_top=top)
    sequence.prompt_logprobs += sequence.tokens[1:] if known else []
    return sequence


def blocks_restored(cache, tokens, top=0):
    sequence = scored([*tokens, 0], top, known=False)
    cache.restore(sequence)
    assert sequence.prompt_logprobs[1:] == sequence.tokens[1 : len(sequence.prompt_logprobs)]
    return len(sequence.prompt_logprobs) // 16


def test_the_log_probability_cache_is_bounded_and_drops_the_oldest_tails():
    cache = PromptLogprobCache(max_blocks=10)
    prompts = [range(start, start + 64) for start in range(0, 2000, 100)]
    for prompt in prompts:
        cache.store(scored(prompt), 0, 64)
    assert [blocks_restored(cache, prompt) for prompt in prompts] == [0] * 17 + [2, 4, 4]


def test_the_log_probability_cache_holds_one_long_prompt_and_no_more():
    cache, prompts = PromptLogprobCache(max_blocks=2), [range(160), range(1, 161)]
    for prompt in prompts:
        cache.store(scored(prompt), 0, 160)
    assert [blocks_restored(cache, prompt) for prompt in prompts] == [0, 10]


def test_cached_log_probabilities_must_list_enough_alternatives():
    cache = PromptLogprobCache(max_blocks=10)
    for top in (1, 3, 2):
        cache.store(scored(range(64), top), 0, 64)
    assert [blocks_restored(cache, range(64), top) for top in (0, 3, 4)] == [4, 4, 0]


def test_a_prefix_that_came_twice_is_a_hit_the_third_time():
    simulation, hits = Simulation([FULL, STATE]), []
    for own in range(4):
        sequence = simulation.add([*range(300), *[own] * 200])
        simulation.finish()
        hits.append(sequence.num_cached_tokens)
    assert hits[1] < 288 == hits[2] == hits[3]


@each_with_more_than_full
def test_the_next_turn_hits_however_long_the_answer_and_full_the_pool(groups):
    simulation = Simulation(groups)
    for other in range(15):
        simulation.add([other] * 200, new=20)
    simulation.finish()
    first = simulation.add(range(500), new=800)
    simulation.finish()
    # The next turn repeats most of the prompt, most of the answer, or all of both.
    for shared in (495, 1290, 1300):
        # The slots hold only immutable values, which would be slow to copy deeply.
        later = copy.deepcopy(simulation, {id(each): dict(each) for each in simulation.memories})
        second = later.add([*first.tokens[:shared], *[7] * 50])
        later.finish()
        assert shared - second.num_cached_tokens <= 32


@each_with_more_than_full
def test_the_use_of_windows_and_states_stops_growing(groups):
    simulation, used = Simulation(groups), []
    simulation.add(range(800), new=300)
    while simulation.limits:
        simulation.step()
        used.append([cache.pool.num_used for cache in simulation.scheduler.caches])
    for group, counts in zip(groups, zip(*used[-250:], strict=True), strict=True):
        if group.kind != "full":
            assert max(counts) <= (11 if group.kind == "window" else 2)


def test_no_hit_after_another_prefix_or_under_another_salt():
    simulation, a, b, c = Simulation(), [1] * 16, [2] * 16, [3] * 16
    simulation.add([*a, *b, 0])
    simulation.add([*c, 0])
    simulation.finish()
    later = [
        simulation.add([*a, *b, 0]),
        simulation.add([*a, *b]),
        simulation.add([*c, *b, 0]),
        simulation.add([*b, 0]),
        simulation.add([*a, *b, 0], salt=b"other"),
    ]
    simulation.finish()
    assert [sequence.num_cached_tokens for sequence in later] == [32, 16, 16, 0, 0]


@pytest.mark.parametrize("groups", [[FULL], [FULL, state(4)]], ids=["full", "full+state"])
def test_an_aborted_prefill_leaves_its_blocks_and_snapshot_for_the_retry(groups):
    simulation = Simulation(groups)
    first = simulation.add(range(1000))
    simulation.step()
    simulation.remove(first)
    retry = simulation.add(range(1000))
    simulation.finish()
    assert retry.num_cached_tokens == 256


def test_eviction_takes_tails_before_heads():
    simulation = Simulation([full(6)])
    for tokens in (range(64), range(100, 164)):
        simulation.add(tokens)
        simulation.finish()
    again = simulation.add(range(65))
    simulation.finish()
    assert again.num_cached_tokens == 32


def test_a_large_request_is_not_overtaken_for_ever():
    simulation = Simulation([full(8)])
    simulation.add([9] * 20, new=10)
    large = simulation.add(range(120), new=2)
    for turn in range(15):
        simulation.add([turn] * 20, new=10)
        simulation.step()
    assert large not in simulation.limits


@each_combination
def test_one_prompt_fills_a_pipeline(groups):
    simulation, depths = Simulation(groups, stages=4), []
    simulation.add(range(2000), prompt_top=1)
    while simulation.limits:
        simulation.step()
        depths.append(1 + len(simulation.flights))
    assert simulation.computed == 2000 and sum(depths) / len(depths) > 3


def test_a_pipeline_s_prompts_keep_to_the_target_of_a_stream_in_another_step():
    simulation = Simulation(tpot_target_s=0.08, stages=2)
    simulation.add(range(30), new=500)
    for _ in range(10):
        simulation.step()
    long, steps = simulation.add(range(5000, 6000)), []
    while long in simulation.limits:
        steps.append(simulation.step())
    assert 0.08 * 0.85 < max(steps) < 0.08 * 1.25


@pytest.mark.parametrize("slowness", [1, 2])
def test_prefill_is_sized_to_the_target(slowness):
    simulation = Simulation(tpot_target_s=0.15)
    simulation.add(range(30), new=500)
    for _ in range(10):
        simulation.step()
    simulation.slowness = slowness
    for _ in range(5):
        simulation.step()
    long, steps = simulation.add(range(5000, 7000)), []
    while long in simulation.limits:
        steps.append(simulation.step())
    assert max(steps) < 0.15 * 1.25
    assert sum(steps) / len(steps) > 0.15 * 0.85


def test_prefill_advances_under_an_impossible_target():
    simulation = Simulation(tpot_target_s=1e-6)
    stream = simulation.add([1], new=500)
    simulation.step()
    prompt = simulation.add(range(100))
    for _ in range(30):
        simulation.step()
    assert prompt not in simulation.limits and len(stream.tokens) == 32
