"""Turns any kind of prompt (text, token ids or chat messages) into checked token ids."""

import copy
import numbers
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from firstword.errors import RequestError
from firstword.images.layout import ImageSpan
from firstword.request import SamplingParams, check_text
from firstword.structured.tools import ToolUse, read_tools
from firstword.text.chat_images import ChatImages, ImageReader
from firstword.text.chat_prompt import ChatPrompt, from_place, places_to_cut
from firstword.text.conversation import Conversation
from firstword.text.infill import Infill, Infiller
from firstword.text.messages import Message, Messages, holds_an_image, normalize, well_formed
from firstword.text.parser import AnswerFormat
from firstword.text.template import ChatTemplate
from firstword.text.tokenizer import Tokenizer

_TOO_LONG = "context_length_exceeded"
_USUAL_ANSWER_TOKENS = 1024
_HUGE_BYTES = 100_000
_USUAL_TOKEN_BYTES = 4
_TOKENIZING_BYTES_PER_BYTE = 120  # the working memory of a text with long tokens


@dataclass(frozen=True)
class Chat:
    """Marks a value as chat messages, so that it is checked as such even if it is malformed."""

    messages: object
    truncate: bool = False  # the oldest turns are dropped if the chat does not fit the context


Prompt = str | Sequence[int] | Sequence[Message]


def as_chat(prompt: object) -> Chat | None:
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        return Chat(prompt)
    return prompt if isinstance(prompt, Chat) else None


def has_images(prompt: object) -> bool:
    """Returns whether a prompt, which need not have been checked yet, holds an image."""
    chat = as_chat(prompt)
    messages = chat.messages if chat and isinstance(chat.messages, list | tuple) else ()
    return any(map(holds_an_image, messages))


def listed(texts: object) -> object:
    """Turns a generator, an array or a data frame's column into a list, and leaves all else."""
    if hasattr(texts, "columns"):  # iterating would give the columns' names
        raise RequestError("Give one column of the data frame, and not all of it.", "input")
    if hasattr(texts, "tolist"):
        return texts.tolist()
    if isinstance(texts, Iterable) and not isinstance(texts, str | bytes | Mapping):
        return list(texts)
    return texts


def as_list(prompts: object) -> list[object]:
    """Returns a list of prompts, given either one prompt or several."""
    if not isinstance(prompts, list | tuple) or as_chat(prompts):
        return [prompts]
    return [prompts] if prompts and isinstance(prompts[0], numbers.Number) else list(prompts)


@dataclass(frozen=True)
class PromptBuilder:
    """Builds and checks the prompts of one model."""

    tokenizer: Tokenizer
    template: ChatTemplate | None
    vocab_size: int
    max_context: int
    images: ImageReader | None = None
    without_images: str = "this model reads only text."  # why there is no reader

    def encode(
        self,
        prompt: object,
        params: SamplingParams,
        require_room: Callable[[int], None] = lambda size: None,
    ) -> tuple[list[int], AnswerFormat]:
        """Returns the prompt's token ids, and the format that its answer may have."""
        ids, _, answer_format = self.encode_with_images(prompt, params, require_room)
        return ids, answer_format

    def encode_with_images(
        self, prompt: object, params: SamplingParams, require_room: Callable[[int], None]
    ) -> tuple[list[int], list[ImageSpan], AnswerFormat]:
        """Returns the prompt's token ids, its images' places, and the format of its answer.

        `require_room` is told how much memory tokenizing will take, and may raise.
        """
        spans: list[ImageSpan] = []
        chat, tools = as_chat(prompt), read_tools(params)
        param = "messages" if chat else "prompt"
        answer_format = AnswerFormat(constrained=params._constraint is not None)
        if chat:
            images = ChatImages(self.images, self.without_images, params.cache_salt, require_room)
            ids, answer_format = self._encode_chat(chat, params, tools, images, require_room)
            ids, spans = images.expand(ids, self.tokenizer)
        elif tools:
            raise RequestError("tools need chat messages, not a plain prompt.", "tools")
        elif params.continue_final_message:
            name = "continue_final_message"
            raise RequestError(f"{name} needs chat messages, not a plain prompt.", name)
        elif isinstance(prompt, Infill):
            texts = prompt.prefix, prompt.suffix, *(text for file in prompt.files for text in file)
            self._check("\n".join(texts), param, require_room)
            ids = self.infiller.encode(prompt)
        elif isinstance(prompt, str):
            self._check(prompt, param, require_room)
            ids = self.tokenizer.encode(prompt)
        elif isinstance(prompt, list | tuple):
            ids = list(prompt)
        else:
            raise RequestError("A prompt is text, a list of token ids or of messages.", param)
        if len(ids) > self.max_context:
            raise self.too_long(str(len(ids)), param)
        if not ids:
            raise RequestError(f"The {param} must give at least one token; this gives none.", param)
        return self.checked_ids(ids, param), spans, answer_format

    def too_long(self, size: str, param: str) -> RequestError:
        """Returns the error for a prompt of `size` tokens that does not fit the context."""
        return RequestError(
            # Clients such as LiteLLM know this error by its second sentence, which is OpenAI's.
            f"The prompt has {size} tokens. This model's maximum context length is "
            f"{self.max_context} tokens, answer included. Shorten the prompt.",
            param,
            code=_TOO_LONG,
        )

    def _check(self, text: str, param: str, require_room: Callable[[int], None]) -> None:
        """Checks a text, and refuses one that cannot fit before tokenizing it takes gigabytes."""
        check_text(text, param)
        if (size := len(text.encode())) > _HUGE_BYTES:
            # Counting first doubles the work, so it is spared a text that probably fits.
            context = self.max_context
            if size > _USUAL_TOKEN_BYTES * context and self.tokenizer.surely_exceeds(text, context):
                raise self.too_long(f"more than {context}", param)
            require_room(size * _TOKENIZING_BYTES_PER_BYTE)

    def checked_ids(self, ids: Sequence[object], param: str) -> list[int]:
        checked = []
        for token in ids:
            whole = type(token) is int or (
                isinstance(token, numbers.Integral) and not isinstance(token, bool)
            )
            if not whole or not 0 <= int(token) < self.vocab_size:  # type: ignore[call-overload]
                raise RequestError(
                    f"{param} holds {token!r:.40}, but token ids run from 0 to "
                    f"{self.vocab_size - 1}.",
                    param,
                )
            checked.append(int(token))  # type: ignore[call-overload]
        return checked

    @cached_property
    def infiller(self) -> Infiller:
        return Infiller(self.tokenizer)

    @cached_property
    def _conversation(self) -> Conversation | None:
        return Conversation(self.template, self.tokenizer) if self.template else None

    def _encode_chat(
        self,
        chat: Chat,
        params: SamplingParams,
        tools: ToolUse | None,
        images: ChatImages,
        require_room: Callable[[int], None],
    ) -> tuple[list[int], AnswerFormat]:
        template, conversation = self.template, self._conversation
        if template is None or conversation is None:
            raise RequestError(
                "This model has no chat template. Send a plain prompt, or give --chat-template.",
                "messages",
            )
        check = partial(self._check, param="messages", require_room=require_room)
        prompt = ChatPrompt(self.tokenizer, template, conversation, params, tools, check, images)
        try:
            messages = normalize(chat.messages, require_room, images.mark)
            # A template may drop earlier messages, so only the last can be checked beforehand.
            check(well_formed(messages[-1]["content"]))
            if chat.truncate:
                messages = self._newest_that_fit(prompt, messages)
            return prompt.encode(messages)
        except RecursionError:
            raise RequestError("The messages are nested too deeply.", "messages") from None

    def _newest_that_fit(self, prompt: ChatPrompt, messages: Messages) -> Messages:
        """Drops the fewest turns that leave room for an answer, or else all that may go."""
        answer = min(prompt.params.max_tokens or _USUAL_ANSWER_TOKENS, self.max_context // 4)

        def fits(place: int) -> bool:
            try:
                ids, _ = prompt.encode(copy.deepcopy(from_place(messages, place)))
            except RequestError as error:
                if error.code != _TOO_LONG:
                    raise
                return False
            return len(prompt.images.expand(ids, self.tokenizer)[0]) + answer <= self.max_context

        places = places_to_cut(messages)
        first = 0 if fits(0) else bisect_left(places, True, lo=1, key=fits)
        return from_place(messages, places[min(first, len(places) - 1)])
