"""What the engine needs from a model's files, whichever format they are in."""

from dataclasses import dataclass
from typing import Any, Protocol

import tokenizers

from firstword.checkpoint.tensors import StoredTensor


@dataclass(frozen=True)
class Vocabulary:
    backend: tokenizers.Tokenizer
    named: dict[str, str]  # such as bos_token, as chat templates expect them
    chat_template: str | None


class Checkpoint(Protocol):
    """Settings and tensors have the names that transformers gives them."""

    name: str
    is_gguf: bool

    @property
    def stored_as(self) -> str:
        """A name for its weight format, such as Q4_K_M."""

    def config(self) -> dict[str, Any]: ...

    def generation_config(self) -> dict[str, Any]: ...

    def vocabulary(self) -> Vocabulary: ...

    def tensors(self) -> dict[str, StoredTensor]:
        """May start a long download."""
