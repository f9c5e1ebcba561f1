"""Writes the JSON of the server's replies."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

Json = dict[str, Any]


def to_json(value: object) -> str:
    """Returns compact JSON in ASCII, since some clients split a stream's lines at U+2028.

    A function stands for the value that it returns. The encoder holds the GIL except while it calls
    one, so a long list of them neither stalls other threads nor is ever in memory whole.
    """
    return json.dumps(value, separators=(",", ":"), allow_nan=False, default=lambda make: make())


def to_json_parts(body: Json, least_chars: int) -> Iterator[str]:
    """Yields the text of `to_json`, cut between the items of the object's own lists.

    Every part but the last has at least `least_chars` characters.
    """
    text = "{"
    for place, (key, value) in enumerate(body.items()):
        text += ("," if place else "") + to_json(key) + ":"
        if not isinstance(value, list):
            text += to_json(value)
            continue
        text += "["
        for index, item in enumerate(value):
            text += ("," if index else "") + to_json(item)
            if len(text) >= least_chars:
                yield text
                text = ""
        text += "]"
    yield text + "}"


def read_arguments(text: str) -> Json:
    """Returns a tool call's arguments as an object, or as much of them as was generated."""
    try:
        arguments = from_json(text, allow_partial="trailing-strings")
        to_json(arguments)  # a number such as 1e999 can be read, but not written
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}
