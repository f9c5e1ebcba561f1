"""Prints text from users and models so that its control characters cannot act on a terminal."""

import fcntl
import os
import re
import sys
import termios
from collections.abc import Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def write_text(text: str) -> None:
    """Writes to stdout. A terminal gets control characters escaped; a pipe gets exact UTF-8."""
    if sys.stdout.isatty():
        data = printable(text.replace("\r", "")).encode(sys.stdout.encoding, "replace")
    else:
        data = text.encode()
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def write_reasoning(text: str) -> None:
    """Writes a model's reasoning to stderr, dimmed on a terminal."""
    if text:
        shown = f"\x1b[2m{printable(text)}\x1b[0m" if sys.stderr.isatty() else printable(text)
        print(shown, end="", file=sys.stderr, flush=True)


def has_piped_input() -> bool:
    """Tells whether stdin has data waiting, but leaves it for the script that runs us to read."""
    try:
        waiting = fcntl.ioctl(0, termios.FIONREAD, bytes(4))
    except OSError:
        return False
    return any(waiting) and not os.isatty(0)


def notice(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_table(rows: Sequence[Sequence[str]], left: int = 1) -> None:
    """The first `left` columns are aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        print(printable("   ".join(cells).rstrip().replace("\n", " ")))
