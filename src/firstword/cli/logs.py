"""How a server writes its log: each line with its time, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime
from enum import StrEnum

from firstword.cli.terminal import printable


class LogFormat(StrEnum):
    text = "text"
    json = "json"


class _Formatter(logging.Formatter):
    def __init__(self, kind: LogFormat) -> None:
        super().__init__()
        self._kind = kind

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        time, message = moment.replace("+00:00", "Z"), super().format(record)
        if self._kind is LogFormat.text:
            return f"{time} {printable(message)}"
        fields = getattr(record, "fields", None) or {"message": message}
        return json.dumps({"time": time, "level": record.levelname.lower(), **fields})


def format_logs(kind: LogFormat) -> None:
    """Formats every log line of the process, including the warnings of uvicorn and asyncio."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(kind))
    logging.getLogger("firstword").handlers.clear()
    logging.basicConfig(handlers=[handler])
