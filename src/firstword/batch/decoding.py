"""Reads a file as text a line at a time, in whichever Unicode encoding it was saved."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from firstword.errors import FirstwordError


@contextmanager
def decoded(file: BinaryIO, name: str, error: type[FirstwordError]) -> Iterator[io.TextIOWrapper]:
    """Yields the file's text from its start, with normalized line ends. The file stays open.

    Invalid bytes and failed reads raise `error`, with a message that calls the file `name`.
    """
    file.seek(0)
    start = file.read(4)
    file.seek(0)
    # A power cut can leave a file of zeros, which would pass for UTF-32.
    lines = io.TextIOWrapper(file, json.detect_encoding(start) if any(start) else "utf-8")
    try:
        yield lines
    except UnicodeDecodeError as cause:
        place = file.tell() - len(cause.object) + cause.start
        raise error(
            f"{name} is not valid {cause.encoding.upper()} at byte {place}. Save it as UTF-8."
        ) from None
    except OSError as cause:
        raise error(f"Cannot read {name}: {cause.strerror}.") from None
    finally:
        if not file.closed:
            lines.detach()
