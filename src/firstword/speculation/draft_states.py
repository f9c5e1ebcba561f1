"""The recurrent states of a draft model."""

from firstword.scheduling.sequence import Chunk, Sequence
from firstword.step import BlockTable


class DraftStates:
    """Gives a sequence two states. Draft tokens reach only the second, so none has to be undone."""

    def __init__(self, count: int) -> None:
        self._free = [(state, state + 1) for state in range(0, count - 1, 2)]
        self._held: dict[Sequence, tuple[int, int]] = {}

    def has_room(self) -> bool:
        return bool(self._free)

    def attach(self, sequence: Sequence) -> None:
        self._held[sequence] = self._free.pop()

    def release(self, sequence: Sequence) -> None:
        self._free.append(self._held.pop(sequence))

    def table(self, chunk: Chunk) -> BlockTable:
        known, drafted = self._held[chunk.sequence]
        if not chunk.draft_tokens:
            return known, known
        is_first_draft = chunk.start == chunk.sequence.num_computed_tokens
        return known if is_first_draft else drafted, drafted
