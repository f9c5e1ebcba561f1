"""The scheduler alone. A stand-in for the model writes into each slot the prefix that it saw."""

from collections import Counter, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstword.scheduling.scheduler import Scheduler
from firstword.scheduling.sequence import Sequence
from firstword.step import Pools, window_blocks_held


class Simulation:
    def __init__(self, blocks=1000, window=0, window_blocks=0, slots=0, **options):
        self.scheduler = Scheduler(Pools(blocks, window, window_blocks, slots), **options)
        self.aside, self.flights, self.stages = {}, deque(), options.get("stages", 1)
        self.slots, self.limits, self.computed, self.slowness = {}, {}, 0, 1

    def add(self, tokens, new=1, **options):
        sequence = Sequence(list(tokens), **options)
        self.limits[sequence] = len(tokens) + new
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.limits[sequence]

    def step(self):
        """Returns the seconds that the step would take."""
        while len(self.flights) < self.stages and (batch := self.scheduler.schedule()).chunks:
            self.launch(batch)
        load, chunks = self.flights.popleft()
        for chunk in chunks:
            if chunk in chunk.sequence.in_flight:
                self.record(chunk)
        self.computed += load.rows
        self.audit()
        seconds = self.slowness * (0.02 + 0.002 * load.rows + 2e-6 * load.attended)
        self.scheduler.cost.observe(load, seconds)
        return seconds

    def launch(self, batch):
        """Ranks run steps in order, so a step's writes may as well happen now."""
        plan, load = batch.plan(), batch.load
        assert 0 < len(plan.tokens) == load.rows <= self.scheduler._max_rows
        assert len(plan.logit_rows) == load.logit_rows
        for chunk in batch.chunks:
            for position in range(chunk.start, chunk.end):
                block = chunk.sequence.blocks[position // 16]
                assert self.scheduler.pool.references[block] == 1
                self.slots[block, position % 16] = self.state(chunk.sequence, position)
        for index, chunk in enumerate(batch.chunks):
            self.run_aside(plan, index, chunk)
            self.check_blocks(chunk)
            assert not any(earlier.reaches_end for earlier in chunk.sequence.in_flight[:-1])
        self.flights.append((load, batch.chunks))

    def check_blocks(self, chunk):
        for position in range(chunk.end - 1, -1, -7):
            slot = chunk.sequence.blocks[position // 16], position % 16
            assert self.slots[slot] == self.state(chunk.sequence, position)

    def run_aside(self, plan, index, chunk):
        """Sliding-window or recurrent layers."""
        sequence, window, pool = (
            chunk.sequence,
            self.scheduler.pools.window,
            self.scheduler.side.pool,
        )
        if window:
            table = plan.window_blocks[plan.block_offsets[index] : plan.block_offsets[index + 1]]
            for position in range(chunk.start, chunk.end):
                assert pool.references[table[position // 16]] == 1
                self.aside[table[position // 16], position % 16] = self.state(sequence, position)
            for position in range(max(0, chunk.start + 1 - window), chunk.end, 5):
                assert self.aside[table[position // 16], position % 16] == self.state(
                    sequence, position
                )
        elif self.scheduler.pools.slots:
            source, target = plan.slots[2 * index :][:2]
            assert not chunk.start or self.aside[source] == self.state(sequence, chunk.start - 1)
            assert pool.references[target] == 1 and target not in pool._hashes
            self.aside[target] = self.state(sequence, chunk.end - 1)

    @staticmethod
    def state(sequence, position):
        return sequence.salt, tuple(sequence.tokens[: position + 1])

    def record(self, chunk):
        sequence, reached_end = chunk.sequence, chunk.reaches_end
        assert all(chunk.start <= position < chunk.end for position in chunk.scored)
        scores = [(self.state(sequence, p + 1), sequence.score_top) for p in chunk.scored]
        self.scheduler.record(chunk, scores)
        self.check_blocks(chunk)
        if reached_end and sequence.score_top is not None:
            assert len(sequence.scores) == sequence.prompt_length
            for position, (state, top) in enumerate(sequence.scores[1:], 1):
                assert state == self.state(sequence, position) and top >= sequence.score_top
        if reached_end:
            sequence.tokens.append(sum(sequence.tokens) % 3)
            if len(sequence.tokens) == self.limits[sequence]:
                self.remove(sequence)

    def audit(self):
        scheduler = self.scheduler
        scheduler.pool.audit()
        held = Counter(block for sequence in scheduler.running for block in sequence.blocks)
        assert held == scheduler.pool.references and len(held) <= scheduler.pool.size
        scheduler.side.pool.audit()
        aside = Counter(b for s in scheduler.running for b in s.window_blocks + s.slots)
        assert aside == scheduler.side.pool.references and len(aside) <= scheduler.side.pool.size
        assert Counter(scheduler.running + scheduler.waiting) == Counter(list(self.limits))
        assert not any(sequence.blocks for sequence in scheduler.waiting)

    def finish(self):
        for _ in range(20_000):
            if not self.limits:
                return
            self.step()
        pytest.fail("a sequence starved")


ARRIVAL = st.tuples(
    st.lists(st.integers(0, 1), min_size=6, max_size=6),
    st.integers(1, 90),
    st.integers(1, 38),
    st.sampled_from([b"", b"", b"", b"other", None]),
    st.sampled_from([None, None, 0, 3]),
)


@settings(max_examples=600)
@given(
    blocks=st.integers(8, 24),
    side=st.just({})
    | st.fixed_dictionaries({"slots": st.integers(2, 8)})
    | st.fixed_dictionaries({"window": st.integers(1, 40), "window_blocks": st.integers(8, 24)}),
    max_rows=st.sampled_from([3, 20, 256]),
    stages=st.sampled_from([1, 1, 2, 3]),
    target_s=st.sampled_from([None, 0.001, 0.1]),
    history=st.lists(ARRIVAL | st.integers(-4, 12), min_size=8, max_size=40),
)
def test_random_histories(blocks, side, max_rows, stages, target_s, history):
    simulation = Simulation(
        blocks, **side, tpot_target_s=target_s, max_rows=max_rows, stages=stages
    )
    for event in history:
        if isinstance(event, tuple):
            pattern, length, new, salt, top = event
            tokens = [token for token in pattern for _ in range(16)][:length]
            simulation.add(tokens, new, salt=salt, score_top=top)
        elif event < 0 and simulation.limits:
            simulation.remove(list(simulation.limits)[event % len(simulation.limits)])
            simulation.audit()
        else:
            for _ in range(event):
                if simulation.limits:
                    simulation.step()
    simulation.finish()
    assert simulation.scheduler.pool.num_used == 0


@pytest.mark.parametrize("top", [None, 2])
def test_simultaneous_requests_compute_their_prefix_once(top):
    simulation = Simulation()
    for own in range(8):
        simulation.add([*range(1024), *[own] * 32], score_top=top)
    simulation.finish()
    assert simulation.computed == 1024 + 8 * 32 + (7 * 16 if top else 0)


WINDOW = {"window": 100, "window_blocks": 2 * window_blocks_held(100)}
SIDES = pytest.mark.parametrize("side", [WINDOW, {"slots": 12}], ids=["window", "recurrent"])


@SIDES
def test_a_second_pool_shares_a_prefix_too(side):
    simulation = Simulation(**side)
    for own in range(8):
        simulation.add([*range(720), *[own] * 100])
    simulation.finish()
    assert simulation.computed == 720 + 8 * 100


def test_a_prefix_that_came_twice_is_a_hit_the_third_time():
    simulation, hits = Simulation(slots=12), []
    for own in range(4):
        sequence = simulation.add([*range(300), *[own] * 200])
        simulation.finish()
        hits.append(sequence.num_cached_tokens)
    assert hits[1] < 288 == hits[2] == hits[3]


@SIDES
@pytest.mark.parametrize("kept", [0, 790, 800])
def test_the_next_turn_hits_however_long_the_answer_and_full_the_pool(side, kept):
    simulation = Simulation(**side)
    for other in range(15):
        simulation.add([other] * 200, new=20)
    simulation.finish()
    first = simulation.add(range(500), new=800)
    simulation.finish()
    shared = first.tokens[: 500 + kept if kept else 495]
    second = simulation.add([*shared, *[7] * 50])
    simulation.finish()
    assert len(shared) - second.num_cached_tokens <= 32


@SIDES
def test_a_second_pools_use_stops_growing(side):
    simulation, used = Simulation(**side), []
    simulation.add(range(800), new=300)
    while simulation.limits:
        simulation.step()
        used.append(simulation.scheduler.side.pool.num_used)
    assert max(used[-250:]) <= (11 if "window" in side else 2)


def test_an_aborted_recurrent_prefill_leaves_a_snapshot():
    simulation = Simulation(slots=4)
    first = simulation.add(range(1000))
    simulation.step()
    simulation.remove(first)
    retry = simulation.add(range(1000))
    simulation.finish()
    assert retry.num_cached_tokens == 256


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


def test_an_aborted_prefill_leaves_its_blocks_for_the_retry():
    simulation = Simulation()
    first = simulation.add(range(1000))
    simulation.step()
    simulation.remove(first)
    retry = simulation.add(range(1000))
    simulation.finish()
    assert retry.num_cached_tokens == 256


def test_eviction_takes_tails_before_heads():
    simulation = Simulation(blocks=6)
    for tokens in (range(64), range(100, 164)):
        simulation.add(tokens)
        simulation.finish()
    again = simulation.add(range(65))
    simulation.finish()
    assert again.num_cached_tokens == 32


def test_a_large_request_is_not_overtaken_for_ever():
    simulation = Simulation(blocks=8)
    simulation.add([9] * 20, new=10)
    large = simulation.add(range(120), new=2)
    for turn in range(15):
        simulation.add([turn] * 20, new=10)
        simulation.step()
    assert large not in simulation.limits


@pytest.mark.parametrize("side", [{}, WINDOW, {"slots": 12}], ids=["plain", "window", "recurrent"])
def test_one_prompt_fills_a_pipeline(side):
    simulation, depths = Simulation(**side, stages=4), []
    simulation.add(range(2000), score_top=1)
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
