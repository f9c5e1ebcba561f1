"""Adds files to a prompt, as text or as images."""

import sys
from collections.abc import Sequence
from pathlib import Path

from firstword.errors import RequestError
from firstword.files import decode_text, read_text
from firstword.images.sources import GivenImage

STDIN = "-"


def read_piped(what: str) -> str:
    return decode_text(sys.stdin.buffer.read(), what, RequestError)


def read_attachments(paths: Sequence[str], stdin: bool = True) -> list[str]:
    """Gives each file's text. Where there are several, each starts with its name."""
    texts = []
    for path in paths:
        is_piped = stdin and path == STDIN
        text = read_piped("The piped input") if is_piped else read_text(Path(path), RequestError)
        if "\0" in text or text.startswith("%PDF-"):
            raise RequestError(f"{'The piped input' if is_piped else path} is not plain text.")
        name = f"{path}:\n" if len(paths) > 1 and not is_piped else ""
        texts.append(name + text.strip("\n"))
    return texts


def read_images(paths: Sequence[str], stdin: bool = True) -> list[GivenImage]:
    """Reads the images now, so that a chat goes on even if their files are changed or removed."""
    for url in (path for path in paths if "://" in path):
        raise RequestError(f"{url} is a URL, and firstword fetches none. Download it first.")
    return [
        GivenImage(sys.stdin.buffer.read(), "the piped input")
        if stdin and path == STDIN
        else GivenImage(GivenImage(Path(path), path).contents(opens_paths=True), path)
        for path in paths
    ]


def with_attachments(prompt: str | None, attachments: Sequence[str]) -> str:
    """Puts the files before the prompt, so that further questions find them in the prefix cache."""
    return "\n\n".join(filter(None, [*attachments, prompt]))
