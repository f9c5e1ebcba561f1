"""Prompt lookup: drafts what followed when the text's last few tokens came up before."""

from weakref import WeakValueDictionary

from firstword.scheduling.sequence import Sequence
from firstword.speculation.drafter import Acceptance, Draft, DraftBudget

_KEY_LENGTHS = (4, 2, 1)
# The confidence that a match of each length gives; longer ones have the last level.
_LEVELS = (0, 0, 1, 2, 3, 3, 4, 4, 4, 4, 4, 4, 5)
_PRIORS = (0.1, 0.25, 0.4, 0.6, 0.75, 0.9)
_INDEXED_A_STEP = 1024  # a long prompt is indexed over several steps


def _level(matched: int) -> int:
    return _LEVELS[min(matched, len(_LEVELS) - 1)]


class _Index:
    """Says where each run of a few tokens was last continued, within one stretch of a text."""

    def __init__(self, start: int) -> None:
        self.followers: dict[tuple[int, ...], int] = {}
        self.end = start

    def extend(self, tokens: list[int], limit: int) -> None:
        end = min(limit, self.end + _INDEXED_A_STEP)
        for position in range(self.end, end):
            for length in _KEY_LENGTHS:
                if length <= position:
                    self.followers[tuple(tokens[position - length : position])] = position
        self.end = end


class _History:
    """An index of one sequence, and the earlier place that its end now repeats."""

    def __init__(self, sequence: Sequence, prompt_index: _Index) -> None:
        tokens, self._prompt_length = sequence.tokens, sequence.prompt_length
        self.tokens, self.acceptance = tokens, Acceptance(_PRIORS)
        self.source = self.matched = 0  # it drafts tokens[source], after `matched` equal ones
        self._seen = len(tokens)
        self._prompt_index, self._answer_index = prompt_index, _Index(sequence.prompt_length)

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
        self._prompt_index.extend(self.tokens, self._prompt_length)
        self._answer_index.extend(self.tokens, len(self.tokens))
        if self.matched < _KEY_LENGTHS[0]:
            self._search()

    def _search(self) -> None:
        tokens = self.tokens
        for length in _KEY_LENGTHS:
            key = tuple(tokens[-length:])
            source = self._answer_index.followers.get(key) or self._prompt_index.followers.get(key)
            if length > self.matched and source:
                matched, most = 0, min(source, len(_LEVELS))
                while matched < most and tokens[source - 1 - matched] == tokens[-1 - matched]:
                    matched += 1
                self.source, self.matched = source, matched
                return

    def draft_token(self, index: int) -> int:
        """Gives a token of the draft. A repeat that reaches the text's end goes on repeating."""
        return self.tokens[self.source + index % (len(self.tokens) - self.source)]


class LookupDrafter:
    def __init__(self) -> None:
        self._histories: dict[Sequence, _History] = {}
        # The choices of a prompt share its index. It is keyed by the identity of their list.
        self._prompt_indexes = WeakValueDictionary[int, _Index]()

    def propose(self, drafts: list[Draft], budget: DraftBudget) -> None:
        offers = []
        for draft in drafts:
            history = self._histories.get(draft.sequence)
            if history is None:
                shared = self._prompt_indexes.setdefault(id(draft.sequence.prompt), _Index(0))
                history = self._histories[draft.sequence] = _History(draft.sequence, shared)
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
