"""Writes the JSON of the server's replies."""

import json
from typing import Any

Json = dict[str, Any]


def to_json(value: Json) -> str:
    """Returns compact JSON in ASCII, since some clients split a stream's lines at U+2028."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
