"""What the engine needs from a LoRA adapter's files, whichever format they are in."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NoReturn

from firstword.checkpoint.settings import Settings
from firstword.checkpoint.source import Source
from firstword.checkpoint.tensors import StoredTensor
from firstword.errors import ModelError

MERGE = "Merge it into its base with peft's merge_and_unload(), and run the result."


@dataclass
class Changes:
    """An adapter's tensors. The keys are transformers' names of the weights that they change.

    The matrices of experts may come in stacks, with the expert as a further axis in front.
    """

    ups: dict[str, StoredTensor] = field(default_factory=dict)  # [output, rank]
    # The keys of these two are the `name` of an up matrix, which renaming and splitting keep.
    downs: dict[str, StoredTensor] = field(default_factory=dict)  # [rank, input]
    scales: dict[str, float] = field(default_factory=dict)
    copies: dict[str, StoredTensor] = field(default_factory=dict)  # whole weights that came along
    trains_copies: bool = False  # its settings say that some of those were trained


class Adapter(ABC):
    """A LoRA adapter. Its settings are read at once, and `changes` downloads its weights."""

    base: str | None  # the model that it was made for, if it says
    is_gguf = False

    def __init__(self, name: str, source: Source) -> None:
        self.name, self.source = name, source

    @abstractmethod
    def changes(self, base_config: Settings) -> Changes: ...

    def refuse(self, what: str) -> NoReturn:
        raise ModelError(f"The adapter {self.name} has {what}, which is not supported. {MERGE}")

    def _down_of(self, up: StoredTensor, down: StoredTensor | None) -> StoredTensor:
        """Returns `down` if the two make a pair. Both may be stacks of a matrix for each expert."""
        is_pair = down and len(up.shape) == len(down.shape) > 1 and up.shape[-1] == down.shape[-2]
        if down and len(up.shape) > 3:
            self.refuse(f"a change to a convolution ({up.name})")
        if not down or not is_pair or 0 in up.shape + down.shape:
            raise ModelError(f"{up.where} lacks a second matrix of its rank. Save it again.")
        return down


class IsAdapterError(ModelError):
    """An adapter was given in a model's place. Some callers then open its base."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(
            f"{adapter.name} is a LoRA adapter, not a model. Give its base model"
            f"{f' ({adapter.base})' if adapter.base else ''}. `run` and `serve` then apply it "
            f"with --lora NAME={adapter.name}."
        )
        self.adapter = adapter
