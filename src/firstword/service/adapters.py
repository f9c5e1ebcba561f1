"""The names by which requests choose among a model's LoRA adapters."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from firstword.errors import RequestError


@dataclass(frozen=True)
class AdapterNames:
    digests: Mapping[str, str] = field(default_factory=dict)  # by name, in the order of a step
    default: str | None = None  # for requests that name none; None is the base model

    def number(self, name: str | None) -> int:
        """Gives the adapter's number in a step, which is 0 for the base model."""
        if (name := self.default if name is None else name) is None:
            return 0
        if name not in self.digests:
            known = f"These are loaded: {', '.join(self.digests)}." if self.digests else ""
            remedy = known or "Load one with the option lora."
            raise RequestError(f"There is no adapter {name!r:.80}. {remedy}", "adapter")
        return 1 + list(self.digests).index(name)

    def digest(self, name: str | None) -> str:
        """Returns the hash of an adapter's weights, which is empty for the base model."""
        return ["", *self.digests.values()][self.number(name)]
