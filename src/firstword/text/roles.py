"""Rearranges a chat whose order of roles a template refuses, or renders only in part.

Templates differ in what they take, and most do not say so. So a chat's outline is rendered first,
with a marker in place of each text. If a marker is missing, repairs are tried on the outline, and
the chat gets only those that it needs.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from firstword.errors import RequestError
from firstword.text import history
from firstword.text.messages import Messages
from firstword.text.template import TemplateTimeoutError

_CACHED_OUTLINES = 64
Repair = Callable[[Messages], Messages]


class RoleFitter:
    """Fits chats to one template.

    `render` is given a chat and whether tools are offered. It raises RequestError for a chat that
    the template refuses.
    """

    def __init__(self, render: Callable[[Messages, bool], str]) -> None:
        self._render = render
        # Each turn of a chat has a new and longer outline, so only their digests are kept. The
        # list for a digest is empty until its repairs have been found.
        self._found: Callable[[bytes, bool], list[Sequence[Repair]]]
        self._found = functools.lru_cache(_CACHED_OUTLINES)(lambda digest, offers_tools: [])

    def fit(self, messages: Messages, offers_tools: bool) -> Messages:
        """Returns the chat unchanged if the template takes it whole, or if nothing helps."""
        outline = _outline(messages)
        if not (found := self._found(hashlib.sha256(outline.encode()).digest(), offers_tools)):
            found.append(self._repairs_in_time(outline, offers_tools))
        return _repaired(messages, found[0])

    def _repairs_in_time(self, outline: str, offers_tools: bool) -> Sequence[Repair]:
        try:
            return self._find_repairs(outline, offers_tools)
        except TemplateTimeoutError:  # every further try would take as long
            return ()

    def _find_repairs(self, outline: str, offers_tools: bool) -> Sequence[Repair]:
        chat, markers = _chat_of_markers(outline)
        if _takes_turns(chat):  # a template that drops some of these turns means to
            markers &= {m["content"].strip("_") for m in chat if m["role"] == "system"}

        @functools.cache
        def count_lost(repaired: str) -> int:
            try:
                prompt = self._render(json.loads(repaired), offers_tools)
            except TemplateTimeoutError:
                raise
            except RequestError:
                return len(markers) + 1
            return len(markers - set(prompt.split("_")))

        @functools.cache
        def loss(repairs: tuple[Repair, ...]) -> int:
            return count_lost(json.dumps(_repaired(chat, repairs)))

        best: tuple[Repair, ...] = ()
        for count in range(1, len(_REPAIRS) + 1):
            if loss(best) and loss(_REPAIRS[:count]) < loss(best):
                best = _REPAIRS[:count]
        for repair in reversed(best):
            fewer = tuple(each for each in best if each is not repair)
            if loss(fewer) <= loss(best):
                best = fewer
        return best


def _repaired(messages: Messages, repairs: Sequence[Repair]) -> Messages:
    for repair in repairs:
        messages = repair(messages)
    return messages


def _takes_turns(chat: Messages) -> bool:
    """Returns whether the user and the assistant alternate in text, after any system message."""
    turns = chat[1:] if chat[0]["role"] == "system" else chat
    roles = [m["role"] if m["content"] and "tool_calls" not in m else None for m in turns]
    return roles == ["user", "assistant"] * (len(turns) // 2) + ["user"]


def _outline(messages: Messages) -> str:
    """Gives each message's role, whether it has text and reasoning, and its ids as numbers."""
    numbers: dict[str, int] = {}

    def number(call_id: object) -> int:
        return numbers.setdefault(str(call_id), len(numbers))

    entries = []
    for message in messages:
        calls = [number(call.get("id")) for call in message.get("tool_calls", ())]
        answered = number(message.get("tool_call_id")) if message["role"] == "tool" else None
        has = bool(message["content"]), bool(message.get("reasoning_content"))
        entries.append([message["role"], *has, calls, answered])
    return json.dumps(entries)


def _chat_of_markers(outline: str) -> tuple[Messages, set[str]]:
    """Returns a chat of this outline, and the markers that stand between underscores in it."""
    markers: set[str] = set()

    def marker() -> str:
        markers.add(name := f"probe{len(markers)}")
        return f"_{name}_"

    def call(number: int) -> dict[str, Any]:
        function = {"name": marker(), "arguments": {"x": "y"}}
        return {"id": f"{number:09}", "type": "function", "function": function}

    chat: Messages = []
    for role, has_text, has_reasoning, calls, answered in json.loads(outline):
        chat.append({"role": role, "content": marker() if has_text else ""})
        if has_reasoning:  # it has no marker, since templates may drop it
            chat[-1]["reasoning_content"] = "?"
        if calls:
            chat[-1]["tool_calls"] = list(map(call, calls))
        if answered is not None:
            chat[-1]["tool_call_id"] = f"{answered:09}"
    return chat, markers


def _joined(messages: Messages) -> dict[str, Any]:
    """Returns one message with the texts and calls of all, and the other fields of the last."""
    texts = filter(None, (message["content"] for message in messages))
    joined = messages[-1] | {"content": "\n\n".join(texts)}
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    return joined | {"tool_calls": calls} if calls else joined


def count_leading_system(messages: Messages) -> int:
    return next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))


def _one_system_message(messages: Messages) -> Messages:
    count = count_leading_system(messages)
    return [_joined(messages[:count]), *messages[count:]] if count else messages


def _late_system_as_user(messages: Messages) -> Messages:
    """Gives late system messages to the user. They stay in place, for the prefix cache's sake."""
    count = count_leading_system(messages)
    later = (m | {"role": "user"} if m["role"] == "system" else m for m in messages[count:])
    return [*messages[:count], *later]


def _without_empty_answers(messages: Messages) -> Messages:
    kept = [m for m in messages if m["role"] != "assistant" or m["content"] or "tool_calls" in m]
    return kept or [{"role": "user", "content": ""}]


def _stray_results_as_user(messages: Messages) -> Messages:
    """Rewrites each result that follows no call."""
    repaired: Messages = []
    follows_call = False
    for message in messages:
        if message["role"] != "tool":
            follows_call = "tool_calls" in message
        is_stray = message["role"] == "tool" and not follows_call
        repaired += history.as_plain_text([message]) if is_stray else [message]
    return repaired


def _user_first(messages: Messages) -> Messages:
    count = count_leading_system(messages)
    if count < len(messages) and messages[count]["role"] == "user":
        return messages
    return [*messages[:count], {"role": "user", "content": ""}, *messages[count:]]


def _without_repeated_roles(messages: Messages) -> Messages:
    runs = ((role, list(run)) for role, run in groupby(messages, itemgetter("role")))
    return [each for role, run in runs for each in (run if role == "tool" else [_joined(run)])]


def _text_before_calls(messages: Messages) -> Messages:
    """Gives the text of a turn that has calls a turn of its own."""
    repaired: Messages = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            repaired.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        repaired.append(message)
    return repaired


def _alternating(messages: Messages) -> Messages:
    """Adds blank turns, for templates that count neither calls nor their results as a turn."""
    repaired: Messages = []
    is_users_turn = True
    for message in messages:
        if message["role"] in ("user", "assistant"):
            is_user = message["role"] == "user"
            if is_user != is_users_turn:
                repaired.append({"role": "assistant" if is_user else "user", "content": " "})
            is_users_turn = not is_user and "tool_calls" not in message
        repaired.append(message)
    return repaired


def _system_as_user(messages: Messages) -> Messages:
    """Moves the system messages that open a chat to the start of the user's first message."""
    count = count_leading_system(messages)
    if count < len(messages) and messages[count]["role"] == "user":
        count += 1
    return [_joined(messages[:count]) | {"role": "user"}, *messages[count:]] if count else messages


def _calls_as_text(messages: Messages) -> Messages:
    return _without_repeated_roles(history.as_plain_text(messages))


def _user_last(messages: Messages) -> Messages:
    blank = {"role": "user", "content": ""}
    return [*messages, blank] if messages[-1]["role"] == "assistant" else messages


# The gentlest come first. None changes the messages that it is given.
_REPAIRS: tuple[Repair, ...] = (
    _one_system_message,
    _late_system_as_user,
    _without_empty_answers,
    _stray_results_as_user,
    _user_first,
    _without_repeated_roles,
    history.with_one_call_a_turn,
    _text_before_calls,
    _alternating,
    _system_as_user,
    _calls_as_text,
    _user_last,
)
