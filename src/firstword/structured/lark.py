"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from firstword.errors import RequestError
from firstword.structured.schema import Schema

# The bound allows any usual indentation. Without one, a model can write whitespace for ever.
_SPACED = {"whitespace_pattern": r"[ \n\t]{1,20}"}
# Chat templates space a call like this, so it hits the prefix cache when it is sent back.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BLANK = r"[ \t\r\n]"
_MOST_BLANKS = 64
_TRACKED_FIELDS = 64  # a rule's parameter has a bit for each
_MOST_FIELDS = 1000  # the parser considers every field at once, and has a limit

GAP = f"/{_BLANK}{{1,{_MOST_BLANKS}}}/?"  # whitespace, if there is any
ANYTHING = "/(?s:.+)/?"


def regex_rule(pattern: str) -> str:
    """Returns a Lark expression that matches a regular expression."""
    from llguidance import regex_to_lark  # a request without a grammar never needs it

    return f"/{regex_to_lark(pattern, '')}/"


def spaced(mark: str, before: bool = True, after: bool = True) -> str:
    """Matches a punctuation mark, with any whitespace on the given sides of it."""
    blanks = f"{_BLANK}{{0,{_MOST_BLANKS}}}"
    return f"/{blanks if before else ''}{re.escape(mark)}{blanks if after else ''}/"


COMMA, COLON = spaced(","), spaced(":")


def bracketed(brackets: str, inner: str) -> str:
    return f"{spaced(brackets[0], before=False)} {inner} {spaced(brackets[1], after=False)}"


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
        self._names: dict[str, str] = {}  # of the rules that are shared, by their bodies

    def document(self, start: str, any_tokens: bool = False) -> str:
        """Returns the whole grammar, with the expression `start` as its start rule.

        Where a grammar leaves no choice of text, it also allows only the tokens into which the
        tokenizer would split that text. With `any_tokens`, the model splits it as it likes.
        """
        options = ['%llguidance {"no_forcing": true}'] if any_tokens else []
        return "\n".join([*options, f"start: {start}", *self._rules])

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
        return self._terminal(either(map(self.text, texts)))

    def other_than(self, pattern: str, texts: Iterable[str]) -> str:
        """Matches what a regular expression in slashes does, but for these texts."""
        excluded = list(map(self.text, texts))
        return self._terminal(f"{pattern} & ~{either(excluded)}") if excluded else pattern

    def _terminal(self, body: str) -> str:
        name = f"T{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def markup(self, text: str) -> str:
        """Matches literal text in which markers may be control tokens."""
        parts = re.split(f"({'|'.join(map(re.escape, self._control)) or '(?!)'})", text)
        return " ".join(
            f"<[{self._control[part]}]>" if part in self._control else self.text(part)
            for part in parts
            if part
        )

    def until(self, marker: str, patterns: Sequence[str] = ()) -> str:
        """Matches text up to and including the marker. The text must match all the patterns.

        After no text at all, a marker may lack the line break that it starts with.
        """
        text, tag = "/(?s:.*)/", self.text(marker.removeprefix("\n"))
        if patterns:
            text = self._terminal(f"{' & '.join(patterns)} & ~({text} {tag} {text})")
        elif marker.startswith("\n"):
            return self._once(f"/(?s:.*\\n)?/ {tag}", attributes="[lazy]")
        if marker in self._control:
            return f"{text} {self.markup(marker)}"
        return self._once(f"{text} {self.text(marker)}", attributes="[lazy]")

    def json(self, schema: Schema, compact: bool = False, lenient: bool = False) -> str:
        """Matches JSON that fits the schema. `lenient` skips keywords that cannot be enforced."""
        options = {**(_COMPACT if compact else _SPACED), "coerce_one_of": True, "lenient": lenient}
        if lenient:
            options["json_allow_general_unicode_escapes"] = True
        else:  # with \u, a listed name could pass for an additional one
            options["json_allowed_escapes"] = 'nrbtf\\"'
        return self._once(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def _once(self, body: str, attributes: str = "") -> str:
        """Adds a rule unless it is there already, since many arguments have the same type."""
        if body not in self._names:
            self._names[body] = self.rule(body, attributes=attributes)
        return self._names[body]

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

    def any_order(
        self, fields: Sequence[tuple[str, bool]], separator: str = "", other: str = ""
    ) -> str:
        """Matches the fields in any order and each at most once, among any number of `other`.

        The rules have a parameter, with a bit for each field that has been written. An optional
        field that finds no bit may be repeated.
        """
        required = [field for field, is_required in fields if is_required]
        listed = required + [field for field, is_required in fields if not is_required]
        if len(required) > _TRACKED_FIELDS:
            return self.fields(fields, separator)
        if len(listed) > _MOST_FIELDS:
            raise RequestError(f"An object may list {_MOST_FIELDS:,} properties at most.", "tools")
        tracked, free = listed[:_TRACKED_FIELDS], listed[_TRACKED_FIELDS:]
        if other:
            free.append(other)
        if not tracked:
            return f"({other} ({separator} {other})*)?" if other else ""
        one, rest = self.declare(), self.declare()
        options = [
            f"{self.rule(field)} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, field in enumerate(tracked)
        ]
        self.rule(" | ".join(options + [f"{self.rule(f)} {rest}::_" for f in free]), one, "::_")
        may_end = f"is_ones([0:{len(required)}])" if required else "true"
        may_go_on = "true" if free else f"not(is_ones([0:{len(tracked)}]))"
        self.rule(f'"" %if {may_end} | {separator} {one}::_ %if {may_go_on}', rest, "::_")
        return self.rule(f"{one}::0x0") + ("" if required else "?")
