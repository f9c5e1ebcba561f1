"""Typed access to a config.json, which is as untrusted as any other input."""

from collections.abc import Mapping
from typing import Any, NoReturn

from firstword.errors import ModelError
from firstword.ops.interface import Activation

_MAX_SIZE = 1 << 24
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class Settings:
    """A key that is absent or null takes the default; without one it is an error."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self._values, self._origin = values, origin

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
        return Settings(value, self._origin)

    def activation(self, key: str, default: str) -> Activation:
        name = str(self.get(key, default))
        if name not in _ACTIVATIONS:
            self._wrong(key, f"one of {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]
