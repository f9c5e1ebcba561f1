"""Typed access to a config.json, which is as untrusted as any other input."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from firstword.errors import ModelError
from firstword.graph.ops.rows import Activation

_MAX_SIZE = 1 << 24
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


class Settings:
    """Reads and checks a config's values. An absent or null key needs a default, or is an error."""

    def __init__(
        self, values: Mapping[str, Any], origin: str, max_context: int | None = None
    ) -> None:
        self._values, self._origin = values, origin
        self.max_context = max_context  # the user's --max-context, on which LongRoPE depends

    def with_defaults(self, **defaults: object) -> "Settings":
        """Fills in the keys that are absent. A key that is null stays so."""
        return Settings({**defaults, **self._values}, self._origin, self.max_context)

    def with_values(self, **values: object) -> "Settings":
        return Settings({**self._values, **values}, self._origin, self.max_context)

    def get(self, key: str, default: object = None) -> Any:
        value = self._values.get(key)
        return default if value is None else value

    def refuse(self, problem: str) -> NoReturn:
        raise ModelError(f"{self._origin}: {problem}")

    def _wrong(self, key: str, wanted: str) -> NoReturn:
        value = self.get(key)
        found = "is missing" if value is None else f"is {value!r:.40}"
        self.refuse(f"{key} {found}; it must be {wanted}.")

    def size(self, key: str, default: int | None = None, most: int = _MAX_SIZE) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= most:
            self._wrong(key, f"a whole number from 1 to {most}")
        return value

    def count(self, key: str, default: int, most: int = _MAX_SIZE) -> int:
        """Reads a size that may be 0."""
        return 0 if self.get(key, default) == 0 else self.size(key, default, most)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 1e-30 < value < 1e30:
            self._wrong(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            self._wrong(key, "true or false")
        return value

    def section(self, key: str) -> "Settings":
        value = self.get(key, {})
        if not isinstance(value, dict):
            self._wrong(key, "an object")
        return Settings(value, self._origin, self.max_context)

    def listed(self, key: str, default: Sequence[object], allowed: Sequence[object]) -> list[Any]:
        """Reads a list, and cuts it to as many values as `default` has."""
        values = self.get(key, list(default))
        if not isinstance(values, list) or len(values) < len(default):
            self._wrong(key, f"a list of {len(default)} values")
        if not all(value in allowed for value in values):
            self._wrong(key, f"a list of {' and '.join(map(repr, allowed))}")
        return values[: len(default)]

    def activation(self, key: str, default: str) -> Activation:
        name = str(self.get(key, default))
        if name not in _ACTIVATIONS:
            self._wrong(key, f"one of {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]
