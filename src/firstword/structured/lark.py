"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from firstword.structured.schema import Schema

# Enough for any indentation. Without a bound, a model can write whitespace for ever.
_SPACED = {"whitespace_pattern": r"[ \n\t]{1,20}"}
# As chat templates write a call, so that its replay finds the prefix cache.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Lark:
    """Methods return expressions. `control` has the markers that are control tokens."""

    def __init__(self, control: Mapping[str, int]) -> None:
        self._control = control
        self._rules: list[str] = []

    def document(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def declare(self) -> str:
        """A name for a rule that refers to itself."""
        self._rules.append("")
        return f"r{len(self._rules) - 1}"

    def rule(self, body: str, name: str = "", attributes: str = "") -> str:
        name = name or self.declare()
        self._rules[int(name[1:])] = f"{name}{attributes}: {body}"
        return name

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    def one_of(self, texts: Iterable[str]) -> str:
        """As one terminal, which may have far more alternatives than a rule."""
        self._rules.append(f"{(name := f'T{len(self._rules)}')}: {either(map(self.text, texts))}")
        return name

    def markup(self, text: str) -> str:
        """Text that may hold markers."""
        parts = re.split(f"({'|'.join(map(re.escape, self._control)) or '(?!)'})", text)
        return " ".join(
            f"<[{self._control[part]}]>" if part in self._control else self.text(part)
            for part in parts
            if part
        )

    def until(self, marker: str) -> str:
        """Any text, and then the marker."""
        if marker in self._control:
            return f"/(?s:.*)/ {self.markup(marker)}"
        return self.rule(f"/(?s:.*)/ {self.text(marker)}", attributes="[lazy]")

    def json(self, schema: Schema, compact: bool = False, lenient: bool = False) -> str:
        """If `lenient`, keywords that cannot be enforced are passed over."""
        options = {**(_COMPACT if compact else _SPACED), "coerce_one_of": True, "lenient": lenient}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def fields(self, fields: Sequence[tuple[str, bool]], separator: str = "") -> str:
        """Each (expression, whether it is required) in turn, with the separator between."""
        first = later = '""'  # what may follow before any field was written, and after
        for field, required in reversed(fields):
            taken = self.rule(f"{field} {later}")
            first = taken if required else self.rule(f"{taken} | {first}")
            later = self.rule(f"{separator} {taken}" + ("" if required else f" | {later}"))
        return first
