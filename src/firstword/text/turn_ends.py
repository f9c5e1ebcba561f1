"""Finds what ends the assistant's turn, from what a chat template writes after it.

A fine-tune's configs often name only the EOS of its base model, which it no longer writes.
"""

import re
from typing import Any, NamedTuple

from firstword.errors import RequestError
from firstword.text.template import ChatTemplate
from firstword.text.tokenizer import Tokenizer

_THOUGHT, _ANSWER, _FUNCTION, _NEXT = "probe_a1b", "probe_c2d", "probe_e3f", "probe_g4h"
_USER = {"role": "user", "content": "?"}
_REPLY = {"role": "assistant", "content": _ANSWER}
_THOUGHTS = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), _THOUGHT)
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _FUNCTION, "arguments": {}}}
# These tokens hand the turn to a tool, in the templates that spell them.
_ENDS_OF_CALLS = ("<|call|>", "<|eom_id|>", "<|observation|>", "<|tool_response>")
# A fine-tune may not mark such a token as special, or may not add it to the vocabulary at all.
_LOOKS_LIKE_CONTROL = r"<[|\uff5c][^\s<>]+[|\uff5c]>"


class TurnEnds(NamedTuple):
    ids: frozenset[int] = frozenset()
    texts: tuple[str, ...] = ()  # the ends that the model must spell with ordinary tokens


def find_turn_ends(template: ChatTemplate, tokenizer: Tokenizer) -> TurnEnds:
    """Returns the markers that end a turn. Prose such as "### User:" does not count as one."""

    def markers_between(messages: list[dict[str, Any]], first: str, last: str | None) -> list[str]:
        """Lists the markers after the text `first`, up to the text `last` or the end."""
        variables = {**tokenizer.named, "add_generation_prompt": False, "tools": []}
        try:
            text = template.render(messages, variables).partition(first)[2]
        except RequestError:
            return []
        if last:
            text = text.partition(last)[0] if last in text else ""
        added = sorted((each for each in id_of if each in text), key=len, reverse=True)
        return re.findall("|".join([*map(re.escape, added), _LOOKS_LIKE_CONTROL]), text)

    id_of = {text: token for token, text in tokenizer.added.items() if text.strip()}
    # GLM writes nothing after an answer, and ends it with the token that opens the user's turn.
    following = markers_between([_USER, _REPLY], _ANSWER, None) or markers_between(
        [_USER, _REPLY, _USER | {"content": _NEXT}], _ANSWER, _NEXT
    )
    # A marker after which the same answer can go on, as gpt-oss's <|end|>, ends only a part of it.
    inner = markers_between([_USER, _REPLY | _THOUGHTS], _THOUGHT, _ANSWER)
    inner += markers_between([_USER, _REPLY | {"tool_calls": [_CALL]}], _ANSWER, _FUNCTION)
    following = [marker for marker in following if marker not in inner]
    control = [
        marker
        for marker in following
        if id_of.get(marker) in tokenizer.control or re.fullmatch(_LOOKS_LIKE_CONTROL, marker)
    ]
    ends = (control or following)[:1]
    ends += [marker for marker in _ENDS_OF_CALLS if marker in id_of and marker in template.text]
    return TurnEnds(
        ids=frozenset(id_of[marker] for marker in ends if marker in id_of),
        texts=tuple(marker for marker in ends if marker not in id_of),
    )
