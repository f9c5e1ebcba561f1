"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from firstword.structured.schema import Schema

# The bound allows any usual indentation. Without one, a model can write whitespace for ever.
_SPACED = {"whitespace_pattern": r"[ \n\t]{1,20}"}
# Chat templates space a call like this, so it hits the prefix cache when it is sent back.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Lark:
    """Collects the rules of one grammar. Most methods return an expression to use in a rule.

    `control` gives the id of each marker that is a control token. A grammar must name such a token
    by its id, since it does not match the same characters as text.
    """

    def __init__(self, control: Mapping[str, int]) -> None:
        self._control = control
        self._rules: list[str] = []

    def document(self, start: str) -> str:
        """Returns the whole grammar, with the expression `start` as its start rule."""
        return "\n".join([f"start: {start}", *self._rules])

    def declare(self) -> str:
        """Reserves the name of a rule, so that the rule's body can refer to it."""
        self._rules.append("")
        return f"r{len(self._rules) - 1}"

    def rule(self, body: str, name: str = "", attributes: str = "") -> str:
        """Adds a rule, or defines one that was declared, and returns its name."""
        name = name or self.declare()
        self._rules[int(name[1:])] = f"{name}{attributes}: {body}"
        return name

    def text(self, text: str) -> str:
        """Matches the text literally."""
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    def one_of(self, texts: Iterable[str]) -> str:
        """Matches any of the texts, as one terminal: a rule allows far fewer alternatives."""
        name = f"T{len(self._rules)}"
        self._rules.append(f"{name}: {either(map(self.text, texts))}")
        return name

    def markup(self, text: str) -> str:
        """Matches literal text in which markers may be control tokens."""
        parts = re.split(f"({'|'.join(map(re.escape, self._control)) or '(?!)'})", text)
        return " ".join(
            f"<[{self._control[part]}]>" if part in self._control else self.text(part)
            for part in parts
            if part
        )

    def until(self, marker: str) -> str:
        """Matches any text up to and including the marker."""
        if marker in self._control:
            return f"/(?s:.*)/ {self.markup(marker)}"
        return self.rule(f"/(?s:.*)/ {self.text(marker)}", attributes="[lazy]")

    def json(self, schema: Schema, compact: bool = False, lenient: bool = False) -> str:
        """Matches JSON that fits the schema. `lenient` skips keywords that cannot be enforced."""
        options = {**(_COMPACT if compact else _SPACED), "coerce_one_of": True, "lenient": lenient}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def fields(self, fields: Sequence[tuple[str, bool]], separator: str = "") -> str:
        """Matches the fields in order, with the separator between those that are present.

        Each field is an expression and whether it is required.
        """
        # Both match the remaining fields: `first` if none has been written yet, and `later` if
        # one has, so that a separator must come first.
        first = later = '""'
        for field, required in reversed(fields):
            taken = self.rule(f"{field} {later}")
            first = taken if required else self.rule(f"{taken} | {first}")
            later = self.rule(f"{separator} {taken}" + ("" if required else f" | {later}"))
        return first
