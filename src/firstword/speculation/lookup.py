"""Prompt lookup: drafts what followed when the text's last few tokens came up before."""

from firstword.scheduling.sequence import Sequence
from firstword.speculation.drafter import Acceptance, Draft, DraftBudget

_KEY_LENGTHS = (4, 2, 1)
# The confidence that a match of each length gives; longer ones have the last level.
_LEVELS = (0, 0, 1, 2, 3, 3, 4, 4, 4, 4, 4, 4, 5)
_PRIORS = (0.1, 0.25, 0.4, 0.6, 0.75, 0.9)
_INDEXED_A_STEP = 1024  # a long prompt is indexed over several steps


def _level(matched: int) -> int:
    return _LEVELS[min(matched, len(_LEVELS) - 1)]


class _History:
    """An index of one sequence, and the earlier place that its end now repeats."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens, self.acceptance = tokens, Acceptance(_PRIORS)
        self.source = self.matched = 0  # it drafts tokens[source], after `matched` equal ones
        self._seen = len(tokens)
        self._followers: dict[tuple[int, ...], int] = {}  # where each key was last continued
        self._indexed = 0

    def update(self) -> None:
        # Whether or not the draft was sent, the next token says if it was right.
        for token in self.tokens[self._seen :][: 2 * len(_LEVELS)]:
            if self.matched:
                right = token == self.tokens[self.source]
                self.acceptance.observe(_level(self.matched), right)
                self.source, self.matched = self.source + 1, self.matched + 1 if right else 0
        if len(self.tokens) - self._seen > 2 * len(_LEVELS):
            self.matched = 0
        self._seen = len(self.tokens)
        self._index()
        if self.matched < _KEY_LENGTHS[0]:
            self._search()

    def _index(self) -> None:
        tokens, followers = self.tokens, self._followers
        end = min(len(tokens), self._indexed + _INDEXED_A_STEP)
        for position in range(self._indexed, end):
            for length in _KEY_LENGTHS:
                if length <= position:
                    followers[tuple(tokens[position - length : position])] = position
        self._indexed = end

    def _search(self) -> None:
        tokens = self.tokens
        for length in _KEY_LENGTHS:
            if length > self.matched and (source := self._followers.get(tuple(tokens[-length:]))):
                matched, most = 0, min(source, len(_LEVELS))
                while matched < most and tokens[source - 1 - matched] == tokens[-1 - matched]:
                    matched += 1
                self.source, self.matched = source, matched
                return

    def draft_token(self, index: int) -> int:
        """A repeat that reaches the end of the text goes on repeating."""
        return self.tokens[self.source + index % (len(self.tokens) - self.source)]


class LookupDrafter:
    def __init__(self) -> None:
        self._histories: dict[Sequence, _History] = {}

    def propose(self, drafts: list[Draft], budget: DraftBudget) -> None:
        offers = []
        for draft in drafts:
            history = self._histories.get(draft.sequence)
            if history is None:
                history = self._histories[draft.sequence] = _History(draft.sequence.tokens)
            history.update()
            chance = 1.0
            for index in range(draft.room if history.matched else 0):
                chance *= history.acceptance.chances[_level(history.matched + index)]
                if not budget.is_worth(chance):
                    break
                offers.append((chance, draft, history.draft_token(index)))
        # The sort is stable, so each sequence's draft tokens stay in order.
        for chance, draft, token in sorted(offers, key=lambda offer: -offer[0]):
            if not budget.is_worth(chance):
                break
            budget.take(chance)
            draft.tokens.append(token)

    def forget(self, sequence: Sequence) -> None:
        self._histories.pop(sequence, None)
