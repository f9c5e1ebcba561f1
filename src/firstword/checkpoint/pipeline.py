"""Describes what surrounds the transformer in a model that embeds or reranks texts."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from typing import Any, Literal

TextPooling = Literal["cls", "lasttoken", "mean", "max", "mean_sqrt_len_tokens"]

# Qwen3-Reranker was trained with these texts before the query, after it, and after the document.
QWEN3_RERANKER_FRAME = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: ",
    "\n<Document>: ",
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
)


@dataclass(frozen=True, kw_only=True)
class Dense:
    """A linear layer on the pooled vector. The names of its tensors start with `name`."""

    name: str
    inputs: int
    outputs: int
    bias: bool = False
    activation: str = "identity"


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """Says how the model's chat template is to be called on a text, or on a pair of them."""

    variables: Mapping[str, Any]
    has_parts: bool  # a message's content is a list of parts, and not a string


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    task: Literal["embed", "rerank"]
    max_tokens: int | None = None  # it may be less than the transformer's own limit
    truncates_start: bool = False  # a text that is too long loses its start, and not its end
    lowercase: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name; one goes before a text
    default_prompt_name: str | None = None
    # Without either of these, only the tokenizer's special tokens go around the texts.
    frame: tuple[str, ...] = ()  # the fixed texts before, between and after them
    chat_format: ChatFormat | None = None

    pooling: TextPooling = "mean"
    pools_prompt: bool = True
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    dimensions: int | None = None  # only so many of a vector's first numbers are kept

    sigmoid: bool = True  # a reranker's score goes through a sigmoid
    # The model has its output layer, and so generates too. If it reranks, it is a judge, whose
    # score is the logit of "yes" minus that of "no".
    generates: bool = False
    answer_ids: tuple[int, ...] | None = None  # the ids of "yes" and "no", if its files name them

    def for_fingerprint(self) -> list[object]:
        """Lists what shapes the results. Users keep fingerprints, so the form must not change."""
        texts = [self.lowercase, dict(self.prompts), self.default_prompt_name, self.frame]
        vectors = [self.pooling, self.pools_prompt, list(map(astuple, self.dense)), self.normalize]
        return [self.task, texts, bool(self.chat_format), vectors, self.sigmoid]
