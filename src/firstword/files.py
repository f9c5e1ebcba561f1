"""Reads text in the encodings that people save it in, and replaces files atomically."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from firstword.errors import FirstwordError, ModelError


def decode_text(data: bytes, source: str, error: type[FirstwordError]) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, with or without a BOM, and normalizes line ends.

    Invalid bytes raise `error`, with a message that calls the data `source`.
    """
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as cause:
        raise error(
            f"{source} is not valid {cause.encoding.upper()} at byte {cause.start}. "
            "Save it as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def read_text(path: Path, error: type[FirstwordError]) -> str:
    try:
        return decode_text(path.read_bytes(), str(path), error)
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}.") from None


def refuse_placeholder(path: Path, start: bytes) -> None:
    """Raises if a file's first bytes show that a failed download left it in a model's place."""
    if not start:
        raise ModelError(f"{path} is empty. Download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(
            f"{path.name} is a Git LFS pointer, not the file itself. "
            f"Run `git lfs pull` in {path.parent}."
        )
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        raise ModelError(
            f"{path} is an HTML page, not a model file. Download it again from its raw link."
        )


def read_json(path: Path) -> Any:
    text = read_text(path, ModelError)
    refuse_placeholder(path, text[:64].encode())
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise ModelError(f"{path} is not valid JSON: {cause}.") from None


def read_model_json(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return value


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file, which replaces `path` atomically if the block succeeds.

    It has the mode of the file that it replaces.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{secrets.token_hex(4)}.part")
    try:
        with temporary.open("w+b") as file:
            with suppress(OSError):
                shutil.copymode(path, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
