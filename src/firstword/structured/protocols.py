"""What guidance needs from `text`, which lies above this package and so cannot be imported."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from firstword.structured.lark import Lark
from firstword.structured.tools import Tool, ToolUse


class ByteTokenizer(Protocol):
    """A tokenizer that can give the bytes of each token. `text.tokenizer.Tokenizer` is one."""

    @property
    def control(self) -> Mapping[int, str]:
        """The text of each control token, by its id."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def token_bytes(self, token: int, /) -> bytes: ...

    def all_token_bytes(self, vocab_size: int, /) -> Sequence[bytes]: ...


class ThinkingMarkers(Protocol):
    """The markers around a model's reasoning. `text.thinking.Thinking` has them."""

    @property
    def opener(self) -> str: ...

    @property
    def closer(self) -> str: ...

    @property
    def lead(self) -> str: ...

    @property
    def forced_closer(self) -> str: ...


class ChannelSyntax(Protocol):
    """The headers of an answer's messages. `text.channels.Channels` documents each member."""

    end: str
    next_message: str
    preamble: str
    finals: tuple[str, ...]


class CallSyntax(Protocol):
    """How a model writes tool calls. `text.dialects.dialect.Dialect` documents each member."""

    opener: str
    bare: bool

    @property
    def openers(self) -> Sequence[str]: ...

    def grammar(self, lark: Lark, tools: Sequence[Tool], many: bool) -> str: ...

    def grammar_from_start(self, lark: Lark, tools: Sequence[Tool], many: bool) -> str: ...


class AnswerSyntax(Protocol):
    """What one answer may consist of. `text.parser.AnswerFormat` documents each member."""

    @property
    def thinking(self) -> ThinkingMarkers | None: ...

    @property
    def starts_thinking(self) -> bool: ...

    @property
    def channels(self) -> ChannelSyntax | None: ...

    @property
    def dialect(self) -> CallSyntax | None: ...

    @property
    def tools(self) -> ToolUse | None: ...

    @property
    def constrained(self) -> bool: ...

    @property
    def is_bound(self) -> bool: ...

    @property
    def calls_in_thought(self) -> Mapping[str, str]: ...

    @property
    def bare_calls(self) -> Sequence[str]: ...

    @property
    def markers(self) -> Sequence[str]: ...
