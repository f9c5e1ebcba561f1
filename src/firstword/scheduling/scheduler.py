"""Decides which tokens each step computes. docs/architecture.md lists the rules."""

import bisect
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

from firstword.request import Logprob
from firstword.scheduling.batch import Batch
from firstword.scheduling.cache_set import CacheSet
from firstword.scheduling.caches import GroupGrant
from firstword.scheduling.caches.manager import CacheManager
from firstword.scheduling.cost import CostModel, StepSize
from firstword.scheduling.images import awaited, rows_needed_at_once
from firstword.scheduling.prefill import PrefillRoom, TimeBudget
from firstword.scheduling.prefix import Prefix
from firstword.scheduling.sequence import Chunk, Sequence
from firstword.scheduling.turns import Turn, Turns
from firstword.step import BLOCK_TOKENS, CacheGroup, chunk_rows

# Without a target, a step that also prefills may take this many times one that only decodes.
DEFAULT_SLOWDOWN = 4
# Prefill gets this much of every step, however tight the target. So few rows are nearly free.
_LEAST_PREFILL_ROWS = 4
# Between two steps the tower runs for at least this long, or the second while nobody decodes.
_LEAST_TOWER_S, _IDLE_TOWER_S = 0.005, 0.1
# Once shorter prompts have overtaken it in this many steps, the oldest prompt goes first.
_PATIENCE_STEPS = 4
# A request's further sequences yield this share of a step's rows to other requests' prompts.
_PREFILL_SHARE = 0.25
# A request keeps this many running sequences, however many others wait for memory.
_KEPT_SEQUENCES = 4
# Admission ends for the step once this many prompts have been found not to fit.
_MOST_BLOCKED = 4
# A step looks at no more waiting requests than this, since a GPU would stand idle meanwhile.
_MOST_CONSIDERED = 512


class Scheduler:
    """Chooses each step's batch. Callers must keep every sequence within what the pools hold."""

    def __init__(
        self,
        groups: list[CacheGroup],
        *,
        step_rows: int,
        tpot_target_s: float | None = None,
        pipeline_stages: int = 1,
        slowdown: float = DEFAULT_SLOWDOWN,
        grant: GroupGrant | None = None,
    ) -> None:
        self.groups, self.step_rows, self.tpot_target_s = groups, step_rows, tpot_target_s
        self._pipeline_stages, self._slowdown, self._grant = pipeline_stages, slowdown, grant
        self.memory = CacheSet(groups, step_rows, grant)
        self.cost = CostModel()
        self.turns = Turns()
        self.waiting, self.running = self.turns.waiting, self.turns.running  # ordered by arrival
        self.num_preemptions = 0
        self.just_preempted: list[Sequence] = []
        # It may start to fetch more of a prompt from elsewhere, and then returns True until done.
        self.is_fetching: Callable[[Sequence, Prefix], bool] = lambda sequence, prefix: False
        # It ends a fetch and frees its blocks, and returns whether there was one.
        self.stop_a_fetch: Callable[[], bool] = lambda: False
        self.tower_s = 0.0  # the tower has just had this much of the time between two tokens
        self._arrivals = itertools.count()
        self._overtaken_steps = 0
        self._stuck: set[Turn] = set()  # in the last step, their next prompt could not be admitted
        self._blocked: list[Sequence] = []  # the prompts that did not fit in the last step
        self._reserved: Sequence | None = None  # no equal or later priority is admitted before it

    @property
    def caches(self) -> list[CacheManager]:
        return self.memory.managers

    def start_over(self) -> None:
        """Sends every sequence back to wait, and forgets what the caches held."""
        while self.running:
            self._requeue(self.running[-1])
        self.memory = CacheSet(self.groups, self.step_rows, self._grant)

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.turns.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.is_running:
            self.memory.release(sequence)
        self.turns.remove(sequence)
        if sequence in self._blocked:
            self._blocked.remove(sequence)
        if sequence is self._reserved:
            self._reserved = None

    def schedule(self) -> Batch:
        self.just_preempted = []
        self._grow_running()
        if self.waiting:
            self._make_way()
        self._bound_redone_rows()
        prefilling = [s for s in self.running if s.num_pending_tokens and not s.is_decoding]
        decoding = self._choose_decoding(prefilling)
        batch = Batch.of([Chunk(s, s.num_computed_tokens, len(s.tokens)) for s in decoding])
        if prefilling or self.waiting:
            self._fill_with_prefill(batch, prefilling)
        for chunk in batch.chunks:
            chunk.sequence.in_flight.append(chunk)
        return batch

    def record(self, chunk: Chunk, prompt_logprobs: Iterable[Logprob] = ()) -> None:
        """Notes that a step has computed the chunk. With draft tokens, it must still be settled."""
        chunk.sequence.in_flight.remove(chunk)
        chunk.sequence.prompt_logprobs += prompt_logprobs
        if not chunk.draft_tokens:
            self.memory.advance(chunk.sequence, chunk.end)
        if vectors := chunk.sequence.image_vectors:
            chunk.sequence.image_vectors = {s: v for s, v in vectors.items() if s.end > chunk.end}

    def seconds_for_tower(self) -> float:
        """How long the tower may run before the next step. It shares that with other prompts."""
        prompts = [s for s in self.running if not s.is_decoding and not awaited(s)]
        shares, decoding = bool(prompts or self.waiting), self._all_decoding()
        if decoding.rows:
            spare_s = self._target_s(decoding) - self.cost.predict_s(decoding)
            return max(_LEAST_TOWER_S, spare_s / 2 if shares else spare_s)
        rows = min(self.step_rows, sum(sequence.num_pending_tokens for sequence in prompts))
        return max(_IDLE_TOWER_S, self.cost.predict_s(decoding.plus(0, rows, 0)) if rows else 0)

    def most_draft_tokens(self, sequence: Sequence) -> int:
        """The most draft tokens that the caches let a sequence check in this step.

        A recurrent state must first redo its accepted tokens, or its steps could keep growing. Its
        drafts also stop at a block's edge, since only there can the answer leave a snapshot.
        """
        if self.memory.can_rewind:
            return self.step_rows
        is_ready = not sequence.num_redone_tokens and len(sequence.in_flight) == 1
        return -len(sequence.tokens) % BLOCK_TOKENS if is_ready else 0

    def make_room(self, sequence: Sequence, draft_tokens: int) -> int:
        """Returns for how many draft tokens there are blocks. Nobody is preempted for them."""
        tokens = len(sequence.tokens) + draft_tokens
        for cache in self.caches:
            tokens = cache.grow_for_drafts(sequence, tokens)
        return tokens - len(sequence.tokens)

    def settle_drafts(self, chunk: Chunk) -> None:
        """Keeps what the caches can of a chunk, once its accepted tokens are in the sequence."""
        sequence = chunk.sequence
        end = len(sequence.tokens) - 1
        if self.memory.can_rewind or end == chunk.end + len(chunk.draft_tokens):
            self.memory.advance(sequence, end)
        else:
            sequence.num_redone_tokens = end - sequence.num_computed_tokens
        for cache in self.caches:
            cache.trim(sequence)

    # Memory: who keeps its blocks, and who gets the next ones.

    def _grow_running(self) -> None:
        """Gives every running sequence room for its tokens, at the cost of the weakest claims."""
        for sequence in list(self.running):
            length = len(sequence.tokens)
            while sequence.is_running and self.memory.grow(sequence, length) < length:
                if not self.stop_a_fetch():
                    self._preempt(self.turns.by_claim(self.running)[-1][1])

    def _make_way(self) -> None:
        """Preempts or reserves memory, so that a prompt which does not fit is not starved."""
        blocked, self._blocked = self._blocked, []
        if any(map(self._preempt_for, blocked)):
            return
        oldest = next((turn.waiting[0] for turn in self.turns.queue if not turn.running), None)
        if not oldest or (self._reserved and self._reserved.priority <= oldest.priority):
            return
        # Later arrivals may pass it only for as long as earlier ones would keep it out anyway.
        prefix = self.memory.find_prefix(oldest)
        if not self.memory.fits(oldest, prefix) and not self.is_fetching(oldest, prefix):
            later = [other for other in self.running if other.arrival > oldest.arrival]
            if len(later) == len(self.running) or self.memory.fits(oldest, prefix, without=later):
                self._reserved = oldest

    def _preempt_for(self, sequence: Sequence) -> bool:
        """Makes room at the cost of later priorities, and of requests with many sequences.

        The latter give way only to a prompt that needs no more than an equal share of the memory.
        Nobody is preempted unless that is enough.
        """
        if self._is_held_back(sequence):
            return False
        prefix, share = self.memory.find_prefix(sequence), 1 / len(self.turns)
        is_first = not self.turns.of(sequence).running
        is_modest = is_first and self.memory.takes_at_most(sequence, prefix, share)
        victims = [
            other
            for place, other in reversed(self.turns.by_claim(self.running))
            if other.priority > sequence.priority
            or (other.priority == sequence.priority and is_modest and place >= _KEPT_SEQUENCES)
        ]
        count = bisect.bisect_left(
            range(len(victims) + 1),
            True,
            key=lambda count: self.memory.fits(sequence, prefix, without=victims[:count]),
        )
        if not 0 < count <= len(victims):
            return False
        for victim in victims[:count]:
            self._preempt(victim)
        self._reserved = sequence
        return True

    def _is_held_back(self, sequence: Sequence) -> bool:
        """Whether the next free memory is reserved for another prompt."""
        reserved = self._reserved or sequence
        return reserved is not sequence and reserved.priority <= sequence.priority

    def _preempt(self, sequence: Sequence) -> None:
        self._requeue(sequence)
        self.just_preempted.append(sequence)
        self.num_preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        self.memory.release(sequence)
        self.turns.set_running(sequence, False)
        sequence.expected_hit = None

    # Rows: who is in the next step.

    def _bound_redone_rows(self) -> None:
        """Treats a sequence as a prompt if the step has no rows for the tokens it must redo."""
        if self.memory.can_rewind:
            return
        spare_rows = self.step_rows - len(self.running)
        for sequence in self.running:
            if sequence.num_redone_tokens > spare_rows:
                sequence.num_redone_tokens = 0
            spare_rows -= sequence.num_redone_tokens

    def _choose_decoding(self, prefilling: list[Sequence]) -> list[Sequence]:
        """Chooses who decodes. Where rows are short, each request's first sequences go first."""
        ready = [s for s in self.running if s.is_decoding and not s.in_flight]
        # A pipeline needs as many steps as it has stages, to keep them all busy.
        most = min(self.step_rows, -(-len(self.running) // self._pipeline_stages))
        for sequence in filter(attrgetter("images"), prefilling):
            most = min(most, self.step_rows - rows_needed_at_once(sequence))
        yielding = int(self.step_rows * (1 - _PREFILL_SHARE))
        if len(ready) > yielding:
            prompts = itertools.chain(map(self.turns.of, prefilling), self.turns.queue)
            if any(map(self._is_below_its_share, prompts)):
                most = min(most, max(yielding, self.turns.num_running_turns))
        if len(ready) <= most:
            return ready
        return [sequence for _, sequence in self.turns.by_claim(ready)[:most]]

    def _is_below_its_share(self, turn: Turn) -> bool:
        return len(turn.running) < max(2, self.step_rows // len(self.turns))

    def _fill_with_prefill(self, batch: Batch, prefilling: list[Sequence]) -> None:
        room = PrefillRoom(
            batch,
            self.caches,
            step_rows=self.step_rows,
            chunk_rows=chunk_rows(self.step_rows, self._pipeline_stages),
            budget=self._time_budget(batch.size),
        )
        prompts: dict[Turn, list[Sequence]] = defaultdict(list)
        for sequence in prefilling:
            room.upcoming.add_next_block(sequence)
            prompts[self.turns.of(sequence)].append(sequence)
        # Both slices are bounded, so that the cost of a step does not grow with the queue.
        queue = self.turns.queue[: min(2 * self.step_rows, _MOST_CONSIDERED)]
        if self._reserved and self.turns.of(self._reserved) not in queue:
            queue.append(self.turns.of(self._reserved))
        for turn in queue:
            prompts[turn] += turn.waiting[: self.step_rows]
        oldest = min(prompts, key=lambda turn: (turn.priority, turn in self._stuck, turn.arrival))

        first = oldest if self._overtaken_steps >= _PATIENCE_STEPS else None
        self._stuck = set()
        for sequence in self._shortest_first(prompts, first):
            if sequence.is_running:
                self._continue(sequence, room)
            elif not self._try_to_admit(sequence, room) and not room.is_full:
                self._stuck.add(self.turns.of(sequence))
            if room.is_full:
                break
        if any(self.turns.of(sequence) is oldest for sequence in room.chunks):
            self._overtaken_steps = 0
        elif room.chunks:
            self._overtaken_steps += 1

    def _shortest_first(
        self, prompts: dict[Turn, list[Sequence]], first: Turn | None
    ) -> Iterator[Sequence]:
        """Yields the next prompt of whichever turn is smallest by then, unless that is stuck."""

        def entry(turn: Turn, index: int) -> tuple[int, bool, int, int, int, Turn]:
            sequence = prompts[turn][index]
            is_urgent = turn is first or sequence is self._reserved
            size = turn.prefilled_tokens + self._tokens_to_compute(sequence)
            return turn.priority, not is_urgent, size, turn.arrival, index, turn

        heap = sorted(entry(turn, 0) for turn in prompts)
        while heap:
            *_, index, turn = heapq.heappop(heap)
            yield prompts[turn][index]
            if turn not in self._stuck and index + 1 < len(prompts[turn]):
                heapq.heappush(heap, entry(turn, index + 1))

    def _tokens_to_compute(self, sequence: Sequence) -> int:
        """Estimates a prompt's work. Its prefix hit is looked up again only if it may be longer."""
        if sequence.is_running:
            return len(sequence.tokens) - sequence.num_started_tokens
        if sequence.expected_hit:
            length, next_hash = sequence.expected_hit
            if next_hash is None or self.caches[0].pool.find(next_hash) is None:
                return len(sequence.tokens) - length * BLOCK_TOKENS
        prefix = self.memory.find_prefix(sequence)
        self.is_fetching(sequence, prefix)  # a fetch need not wait for the prompt's turn
        can_grow = self.caches and prefix.matched < sequence.num_findable_blocks
        next_hash = sequence.block_hash(prefix.matched) if can_grow else None
        sequence.expected_hit = prefix.length, next_hash
        return len(sequence.tokens) - prefix.length * BLOCK_TOKENS

    def _try_to_admit(self, sequence: Sequence, room: PrefillRoom) -> bool:
        """Admits a prompt if it can. Returns False if its turn's later prompts must wait too."""
        turn = self.turns.of(sequence)
        if self._reserved and self._is_held_back(sequence):
            return turn is self.turns.of(self._reserved)
        if len(self._blocked) >= _MOST_BLOCKED or not self._may_run_one_more(turn):
            return False
        prefix = self.memory.find_prefix(sequence)
        if filler := room.upcoming.filler_for(sequence, prefix):
            self._continue(filler, room)  # the prompt gives up its rows, and gets a longer hit
            return True
        if self.is_fetching(sequence, prefix):
            if sequence is self._reserved:  # the fetch holds its blocks, and may take long
                self._reserved = None
            return True
        if not self.memory.fits(sequence, prefix):
            if not turn.running or any(other.priority > turn.priority for other in self.running):
                self._blocked.append(sequence)
            return False
        if not room.rows_that_fit(
            Chunk(sequence, prefix.length * BLOCK_TOKENS, len(sequence.tokens))
        ):
            room.is_full = True
            return False
        self.turns.set_running(sequence, True)
        self.memory.attach(sequence, prefix, self.waiting[: self.step_rows])
        sequence.expected_hit = prefix.length, None
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
        if sequence is self._reserved:
            self._reserved = None
        self._continue(sequence, room)
        return True

    def _may_run_one_more(self, turn: Turn) -> bool:
        """No more turns run than a step has rows, so that each can have a row in every step."""
        if not turn.running:
            return self.turns.num_running_turns < self.step_rows
        return len(self.running) < self.step_rows or self._is_below_its_share(turn)

    def _continue(self, sequence: Sequence, room: PrefillRoom) -> None:
        if sequence in room.chunks:  # it may have been given a waiting prompt's rows
            return
        room.add_chunk(sequence)
        if (chunk := room.chunks.get(sequence)) and chunk.reaches_end:
            skipped = sequence.expected_hit[0] * BLOCK_TOKENS if sequence.expected_hit else 0
            self.turns.of(sequence).prefilled_tokens += chunk.end - skipped

    def _time_budget(self, decoding: StepSize) -> TimeBudget | None:
        """Bounds the step's time for the sake of decoding sequences, if there are any."""
        least_rows = decoding.rows + _LEAST_PREFILL_ROWS
        if not decoding.rows:  # in a pipeline, those that decode in other steps wait for this one
            decoding = self._all_decoding()
        if not decoding.rows:
            return None
        return TimeBudget(self.cost, self._target_s(decoding) - self.tower_s, least_rows)

    def _all_decoding(self) -> StepSize:
        size = StepSize()
        for sequence in self.running:
            if sequence.is_decoding:
                size = size.plus(sequence.num_computed_tokens, 1, 1)
        return size

    def _target_s(self, decoding: StepSize) -> float:
        return self.tpot_target_s or self._slowdown * self.cost.predict_s(decoding)
