"""Renders one chat as a prompt: for a new turn, or for the rest of its last message."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace

from firstword.errors import RequestError
from firstword.request import SamplingParams
from firstword.structured.tools import ToolUse
from firstword.text.chat_images import ChatImages
from firstword.text.conversation import Conversation
from firstword.text.messages import Messages, map_strings, well_formed
from firstword.text.parser import AnswerFormat
from firstword.text.roles import count_leading_system
from firstword.text.template import ChatTemplate
from firstword.text.tokenizer import Tokenizer

# It marks where a continued message ends. Its space shows whether the template trims messages.
_CUT = f"cut{secrets.token_hex(8)} "


@dataclass(frozen=True)
class ChatPrompt:
    """One request's way from checked messages to token ids. `check` refuses an unusable prompt."""

    tokenizer: Tokenizer
    template: ChatTemplate
    conversation: Conversation
    params: SamplingParams
    tools: ToolUse | None
    check: Callable[[str], None]
    images: ChatImages

    def encode(self, messages: Messages) -> tuple[list[int], AnswerFormat]:
        """Returns the prompt's ids and the format of its answer. It may change the messages."""
        if not self.params.continue_final_message:
            return self._new_turn(messages)
        *earlier, last = messages
        if "tool_calls" in last:
            raise RequestError("A final message with tool calls cannot be continued.", "messages")
        reasoning = self.conversation.unfinished_reasoning(last)
        if (
            earlier
            and last["role"] == "assistant"
            and (reasoning is not None or not last["content"])
        ):
            return self._new_turn(earlier, reasoning)
        cut = [*earlier, last | {"content": last["content"] + _CUT}]
        ids, prompt = self._render(
            cut, lambda prompt, escape: _up_to_cut(prompt), is_continued=True
        )
        content = last["content"] if prompt[-1:].isspace() else last["content"].rstrip()
        return ids, self.conversation.continued_format(content, self.tools, self._is_constrained)

    @property
    def _is_constrained(self) -> bool:
        return self.params._constraint is not None

    def _new_turn(
        self, messages: Messages, reasoning: str | None = None
    ) -> tuple[list[int], AnswerFormat]:
        """Opens the assistant's turn, and continues its `reasoning` if the client has begun it."""
        opening = ""

        def finish(prompt: str, escape: Callable[[str], str]) -> str:
            nonlocal opening
            opening = prompt if reasoning is None else self.conversation.with_open_reasoning(prompt)
            return opening + escape(well_formed(reasoning or ""))

        ids, _ = self._render(messages, finish, may_skip_reasoning=reasoning is None)
        answer_format = self.conversation.answer_format(opening, self.tools, self._is_constrained)
        return ids, replace(answer_format, prefill=reasoning or "")

    def _render(
        self,
        messages: Messages,
        finish: Callable[[str, Callable[[str], str]], str],
        is_continued: bool = False,
        may_skip_reasoning: bool = False,
    ) -> tuple[list[int], str]:
        """Returns the ids and the text of the prompt, to which `finish` gives its end."""
        conversation, params, prompt = self.conversation, self.params, ""
        messages, variables = conversation.compose(messages, self.tools, params.reasoning_effort)
        variables |= params.chat_template_kwargs or {}
        if params.continue_final_message:
            variables["add_generation_prompt"] = not is_continued

        def render(escape: Callable[[str], str]) -> str:
            nonlocal prompt
            named = {**self.tokenizer.named, **map_strings(variables, escape)}
            prompt = self.images.render(self.template, map_strings(messages, escape), named)
            prompt = conversation.with_open_turn(prompt, named)
            if may_skip_reasoning and variables.get("enable_thinking") is False:
                prompt = conversation.without_reasoning(prompt)
            prompt = finish(prompt, escape)
            self.check(prompt)
            return prompt

        return self.tokenizer.encode_rendered(render), prompt


def _up_to_cut(prompt: str) -> str:
    kept, found, rest = prompt.rpartition(_CUT.rstrip())
    if not found:
        raise RequestError("The chat template leaves out the message to continue.", "messages")
    return kept if rest.startswith(" ") else kept.rstrip()


def places_to_cut(messages: Messages) -> list[int]:
    """Lists where a chat that is too long may start instead, from the earliest place on.

    Those are the user's messages, and after the last of them each turn of the assistant.
    """
    users = [place for place, message in enumerate(messages) if message["role"] == "user"]
    later = range(max(users, default=0) + 2, len(messages))
    return [0, *users[1:], *(place for place in later if messages[place]["role"] == "assistant")]


def from_place(messages: Messages, place: int) -> Messages:
    """Drops the messages before a place, except the system prompt and the latest user message."""
    count = min(count_leading_system(messages), place)
    users = [message for message in messages[: place + 1] if message["role"] == "user"]
    task = users[-1:] if place and messages[place]["role"] != "user" else []
    return [*messages[:count], *task, *messages[place:]]
