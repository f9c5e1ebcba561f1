"""The two ways in which APIs frame a stream as server-sent events."""

from dataclasses import replace

from firstword.server.json_text import Json, to_json
from firstword.server.reply import Framing


def _data_event(chunk: Json) -> str:
    return f"data: {to_json(chunk)}\n\n"


def _named_event(chunk: Json) -> str:
    return f"event: {chunk['type']}\n{_data_event(chunk)}"


# Chat and text completions send unnamed events, and a sentinel after the last.
DATA_EVENTS = Framing(
    media_type="text/event-stream",
    frame=_data_event,
    keep_alive=": keep-alive\n\n",
    end="data: [DONE]\n\n",
)
# The Responses and Messages APIs name each event after its type, and have no sentinel.
NAMED_EVENTS = replace(DATA_EVENTS, frame=_named_event, end="")
