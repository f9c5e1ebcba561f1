"""The scheduler alone. A stand-in for the model writes into each slot the prefix that it saw."""

import random
from collections import Counter, deque

import pytest

from firstword.scheduling.batch import Batch
from firstword.scheduling.scheduler import Scheduler
from firstword.scheduling.sequence import Sequence
from firstword.step import CacheGroup, Draw, window_blocks_held
from firstword.worker.memory import blocks_for_one_sequence


def full(blocks):
    return CacheGroup("full", num_blocks=blocks)


def window(positions, blocks):
    return CacheGroup("window", window=positions, num_blocks=blocks)


def state(blocks):
    return CacheGroup("state", num_blocks=blocks)


FULL, WINDOW, STATE = full(1000), window(100, 2 * window_blocks_held(100, 256)), state(12)
COMBINATIONS = {
    "full": [FULL],
    "window": [WINDOW],
    "state": [STATE],
    "full+window": [FULL, WINDOW],
    "full+state": [FULL, STATE],
    "window+state": [WINDOW, STATE],
    "full+window+window+state": [FULL, window(30, 50), WINDOW, STATE],
}


def each_of(*names):
    return pytest.mark.parametrize("groups", [COMBINATIONS[name] for name in names], ids=names)


each_combination = each_of(*COMBINATIONS)
each_with_more_than_full = each_of(*list(COMBINATIONS)[1:])


class MoodyGrant:
    """It gives the blocks of one whole context, and beyond those only some of what is asked."""

    def __init__(self, groups, context, step_rows, generosity, seed=0):
        self.assured = [blocks_for_one_sequence(group, context, step_rows) for group in groups]
        self.granted, self.random = [0] * len(groups), random.Random(seed)
        self.generosity = generosity

    def __call__(self, group, wanted):
        more = self.random.randint(1, 3) if self.random.random() < self.generosity else 0
        allowed = max(self.assured[group], self.granted[group] + more)
        self.granted[group] = max(self.granted[group], min(wanted, allowed))
        return self.granted[group]


class Simulation:
    def __init__(self, groups=(FULL,), step_rows=256, stages=1, grant=None, **options):
        self.scheduler = Scheduler(
            list(groups), step_rows=step_rows, pipeline_stages=stages, grant=grant, **options
        )
        self.flights, self.stages, self.grant = deque(), stages, grant
        self.memories = [{} for _ in groups]
        self.limits, self.computed, self.slowness = {}, 0, 1
        self.drafting = None  # with a random generator here, it drafts, and some tokens are wrong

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
        size, chunks = self.flights.popleft()
        for chunk in chunks:
            if chunk in chunk.sequence.in_flight:
                self.record(chunk)
        self.computed += size.rows
        self.audit()
        seconds = self.slowness * (0.02 + 0.002 * size.rows + 2e-6 * size.attended)
        self.scheduler.cost.observe(size, seconds)
        return seconds

    def each_group(self):
        return zip(self.scheduler.groups, self.scheduler.caches, self.memories, strict=True)

    def launch(self, batch):
        """Ranks run steps in order, so a step's writes may as well happen now."""
        for chunk in batch.chunks:
            chunk.draws = [Draw()] if chunk.reaches_end else []
        if self.drafting:
            batch = self.with_drafts(batch)
        plan, size = batch.plan(self.scheduler.caches), batch.size
        assert 0 < len(plan.tokens) == size.rows <= self.scheduler.step_rows
        assert len(plan.logit_rows) == len(plan.draws) == size.logit_rows
        for (group, cache, memory), tables in zip(self.each_group(), plan.tables, strict=True):
            pairs = list(zip(batch.chunks, tables, strict=True))
            if group.kind == "state":
                for chunk, table in pairs:
                    self.run_recurrence(cache.pool, memory, chunk, table)
                continue
            for chunk, table in pairs:
                self.write_kv(cache.pool, memory, chunk, table)
            for chunk, table in pairs:
                self.read_kv(group, memory, chunk, table)
        for chunk in batch.chunks:
            assert not any(earlier.reaches_end for earlier in chunk.sequence.in_flight[:-1])
        self.flights.append((size, batch.chunks))

    def with_drafts(self, batch):
        scheduler, rows = self.scheduler, batch.size.rows
        for chunk in (c for c in batch.chunks if c.reaches_end and c.sequence.is_decoding):
            sequence, text = chunk.sequence, list(chunk.sequence.tokens)
            most = min(scheduler.step_rows - rows, self.limits[sequence] - len(text) - 1, 20)
            wanted = self.drafting.randint(0, min(most, scheduler.most_draft_tokens(sequence)))
            for _ in range(wanted and scheduler.make_room(sequence, wanted)):
                text.append(sum(text) % 3 if self.drafting.random() < 0.85 else 3)
            chunk.draft_tokens = text[chunk.end :]
            chunk.draws *= 1 + len(chunk.draft_tokens)
            rows += len(chunk.draft_tokens)
        return Batch.of(batch.chunks)

    def write_kv(self, pool, memory, chunk, table):
        for position in range(chunk.start, chunk.end + len(chunk.draft_tokens)):
            assert pool.references[table[position // 16]] == 1
            memory[table[position // 16], position % 16] = self.seen(
                chunk.sequence, position, chunk.draft_tokens
            )

    def read_kv(self, group, memory, chunk, table):
        positions = range(chunk.end - 1, -1, -7)
        if group.window:
            positions = range(max(0, chunk.start + 1 - group.window), chunk.end, 5)
        for position in positions:
            slot = table[position // 16], position % 16
            assert memory[slot] == self.seen(chunk.sequence, position)

    def run_recurrence(self, pool, memory, chunk, table):
        source, target = table
        assert not chunk.start or memory[source] == self.seen(chunk.sequence, chunk.start - 1)
        assert pool.references[target] == 1
        with pytest.raises(KeyError):  # a snapshot is never written to
            pool.hash_of(target)
        last = chunk.end + len(chunk.draft_tokens) - 1
        memory[target] = self.seen(chunk.sequence, last, chunk.draft_tokens)

    @staticmethod
    def seen(sequence, position, draft_tokens=()):
        return sequence.salt, (*sequence.tokens[: position + 1], *draft_tokens)[: position + 1]

    def record(self, chunk):
        sequence, reached_end = chunk.sequence, chunk.reaches_end
        positions = chunk.prompt_logprob_positions
        assert all(chunk.start <= position < chunk.end for position in positions)
        logprobs = [(self.seen(sequence, p + 1), sequence.prompt_top) for p in positions]
        self.scheduler.record(chunk, logprobs)
        for group, cache, memory in self.each_group():
            if group.kind == "full":  # publishing may have swapped blocks for their twins
                self.read_kv(group, memory, chunk, cache.table(sequence, chunk.end))
        if reached_end and sequence.prompt_top is not None:
            assert len(sequence.prompt_logprobs) == sequence.prompt_length
            for position, (seen, top) in enumerate(sequence.prompt_logprobs[1:], 1):
                assert seen == self.seen(sequence, position) and top >= sequence.prompt_top
        if reached_end:
            for drafted in (*chunk.draft_tokens, None):
                sequence.tokens.append(sum(sequence.tokens) % 3)
                if sequence.tokens[-1] != drafted:
                    break
            if chunk.draft_tokens:
                self.scheduler.settle_drafts(chunk)
            if len(sequence.tokens) == self.limits[sequence]:
                self.remove(sequence)

    def audit(self):
        """Only running sequences hold blocks, and no pool is larger than it may be."""
        scheduler = self.scheduler
        for index, (group, cache, _) in enumerate(self.each_group()):
            cache.pool.audit()
            held = Counter(block for each in scheduler.running for block in cache.blocks_of(each))
            assert held == cache.pool.references
            assert len(held) <= cache.pool.num_touched <= group.num_blocks
            assert not self.grant or cache.pool.num_touched <= self.grant.granted[index]
        assert Counter(scheduler.running + scheduler.waiting) == Counter(list(self.limits))
        assert not any(sequence.is_running for sequence in scheduler.waiting)

    def finish(self):
        for _ in range(20_000):
            if not self.limits:
                return
            self.step()
        pytest.fail("a sequence starved")
