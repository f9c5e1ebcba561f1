"""The second pool of a model whose layers do not all keep every position."""

from collections.abc import Iterable

from firstword.scheduling.blocks import BlockPool
from firstword.scheduling.sequence import Sequence


class Side:
    """A model that has none. The scheduler calls these beside its work on the first pool."""

    def __init__(self, size: int = 0) -> None:
        self.pool = BlockPool(size)

    def resume_point(self, sequence: Sequence, matched: int) -> tuple[int, list[int]]:
        """How many of the matched blocks can be skipped, and what that takes from this pool."""
        return matched, []

    def fits(self, sequence: Sequence, skipped: int, found: list[int]) -> bool:
        return True

    def attach(self, sequence: Sequence, skipped: int, found: list[int]) -> None:
        pass

    def expect(self, sequence: Sequence, matched: int, waiting: Iterable[Sequence]) -> None:
        """Says what an admitted sequence has in common with earlier and later ones."""

    def grow(self, sequence: Sequence, tokens: int) -> int:
        """Makes room for a step towards that many tokens. Returns how many could be held."""
        return tokens

    def pause(self, sequence: Sequence, start: int) -> int:
        """Where a chunk from `start` must end at the latest."""
        return len(sequence.tokens)

    def advance(self, sequence: Sequence, start: int) -> None:
        """Tokens from `start` up to num_computed_tokens have been computed."""

    def trim(self, sequence: Sequence) -> None:
        """Gives back the room of wrong guesses."""

    def release(self, sequence: Sequence) -> None:
        pass
