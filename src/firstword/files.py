"""Reads files as people save them (a BOM, UTF-16, Windows line ends), and writes them whole."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from firstword.errors import FirstwordError, ModelError


def decode_text(data: bytes, source: str, error: type[FirstwordError]) -> str:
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
    """Names what a failed download leaves in a model file's place, given its first bytes."""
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


def read_model_json(path: Path) -> dict[str, Any]:
    text = read_text(path, ModelError)
    refuse_placeholder(path, text[:64].encode())
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise ModelError(f"{path} is not valid JSON: {cause}.") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return value


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}.part")
    try:
        with draft.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
