"""The chunks that share one step."""

from dataclasses import dataclass, field

from firstword.scheduling.caches.manager import CacheManager
from firstword.scheduling.cost import StepSize
from firstword.scheduling.images import ImageRows
from firstword.scheduling.sequence import Chunk
from firstword.step import Draw, StepPlan


@dataclass(slots=True)
class Batch:
    chunks: list[Chunk] = field(default_factory=list)
    size: StepSize = field(default_factory=StepSize)

    @classmethod
    def of(cls, chunks: list[Chunk]) -> "Batch":
        batch = cls()
        for chunk in chunks:
            batch.add(chunk)
        return batch

    def size_with(self, chunk: Chunk) -> StepSize:
        drafts = len(chunk.draft_tokens)
        logit_rows = len(chunk.prompt_logprob_positions) + int(chunk.reaches_end) + drafts
        return self.size.plus(chunk.start, chunk.end - chunk.start + drafts, logit_rows)

    def add(self, chunk: Chunk) -> None:
        self.size = self.size_with(chunk)
        self.chunks.append(chunk)

    def plan(self, caches: list[CacheManager]) -> StepPlan:
        """Plans the step. A chunk's logit rows are for its prompt log-probabilities, then draws."""
        tokens: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        adapters: list[int] = []
        draws: list[Draw] = []
        row_offsets, images = [0], ImageRows(tokens)
        for chunk in self.chunks:
            sequence, row_of_position_0 = chunk.sequence, len(tokens) - chunk.start
            for position in chunk.prompt_logprob_positions:
                logit_rows.append(row_of_position_0 + position)
                token = sequence.tokens[position + 1]
                draws.append(Draw(top_logprobs=sequence.prompt_top, given_token=token))
            stop = chunk.end + len(chunk.draft_tokens)
            logit_rows += range(
                row_of_position_0 + stop - len(chunk.draws), row_of_position_0 + stop
            )
            draws += chunk.draws
            tokens += sequence.tokens[chunk.start : chunk.end]
            tokens += chunk.draft_tokens
            positions += range(chunk.start, stop)
            adapters += [sequence.adapter] * (stop - chunk.start)
            if sequence.images:
                images.add(sequence, range(chunk.start, stop), row_offsets[-1])
            row_offsets.append(len(tokens))
        return StepPlan(
            tokens=tokens,
            positions=positions,
            row_offsets=row_offsets,
            tables=[[cache.table(c.sequence, c.start) for c in self.chunks] for cache in caches],
            logit_rows=logit_rows,
            draws=draws,
            adapters=adapters if any(adapters) else (),
            given=images.given or (),
            rows_ahead=images.rows_ahead or (),
        )
