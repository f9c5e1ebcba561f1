"""Shares steps fairly among requests, however many sequences each has."""

import bisect
from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter

from firstword.scheduling.sequence import Sequence

_ARRIVAL, _RANK = attrgetter("arrival"), attrgetter("priority", "arrival")


@dataclass(eq=False, slots=True)
class Turn:
    """The sequences of one request with one priority. Together they get one request's share."""

    priority: int
    arrival: int
    waiting: list[Sequence] = field(default_factory=list)  # both lists are ordered by arrival
    running: list[Sequence] = field(default_factory=list)
    # Its finished prompts count towards its size, so that it yields more the more it has had.
    prefilled_tokens: int = 0


class Turns:
    """Keeps every sequence in two ordered lists: that of all sequences, and that of its turn."""

    def __init__(self) -> None:
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.queue: list[Turn] = []  # those with waiting sequences, by priority and then arrival
        self.num_running_turns = 0
        self._turns: dict[tuple[object, int], Turn] = {}

    def __len__(self) -> int:
        return len(self._turns)

    def of(self, sequence: Sequence) -> Turn:
        return self._turns[_key(sequence)]

    def add(self, sequence: Sequence) -> None:
        self._turns.setdefault(_key(sequence), Turn(sequence.priority, sequence.arrival))
        self._list(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._unlist(sequence)
        if not (turn := self.of(sequence)).waiting and not turn.running:
            del self._turns[_key(sequence)]
        sequence.is_running = False

    def set_running(self, sequence: Sequence, is_running: bool) -> None:
        self._unlist(sequence)
        sequence.is_running = is_running
        self._list(sequence)

    def _list(self, sequence: Sequence) -> None:
        turn = self.of(sequence)
        if sequence.is_running and not turn.running:
            self.num_running_turns += 1
        if not sequence.is_running and not turn.waiting:
            bisect.insort(self.queue, turn, key=_RANK)
        for listed in self._lists_of(sequence):
            bisect.insort(listed, sequence, key=_ARRIVAL)

    def _unlist(self, sequence: Sequence) -> None:
        turn = self.of(sequence)
        for listed in self._lists_of(sequence):
            del listed[bisect.bisect_left(listed, sequence.arrival, key=_ARRIVAL)]
        if sequence.is_running and not turn.running:
            self.num_running_turns -= 1
        if not sequence.is_running and not turn.waiting:
            del self.queue[bisect.bisect_left(self.queue, _RANK(turn), key=_RANK)]

    def _lists_of(self, sequence: Sequence) -> tuple[list[Sequence], list[Sequence]]:
        turn = self.of(sequence)
        return (self.running, turn.running) if sequence.is_running else (self.waiting, turn.waiting)

    def by_claim(self, sequences: list[Sequence]) -> list[tuple[int, Sequence]]:
        """Orders sequences by their claim to a row or a block, each with its place in its turn.

        Priority comes first. Then every turn's first sequence comes before any turn's second, and
        so on. `sequences` must be ordered by arrival, which settles the rest.
        """
        seen: Counter[Turn] = Counter()
        placed = []
        for sequence in sequences:
            placed.append((seen[turn := self.of(sequence)], sequence))
            seen[turn] += 1
        return sorted(placed, key=lambda pair: (pair[1].priority, pair[0]))


def _key(sequence: Sequence) -> tuple[object, int]:
    return sequence.request or sequence, sequence.priority
