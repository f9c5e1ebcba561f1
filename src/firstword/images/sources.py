"""Takes an image out of a message's part, in any of the shapes that clients give it."""

import base64
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from firstword.errors import RequestError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGES = 100  # in one chat
MAX_FILE_BYTES = 48 << 20
PART_TYPES = ("image", "image_url", "input_image")
_KEYS = ("image_url", "source", "image", "url", "path", "base64", "data")
_DETAILS = ("auto", "low", "high", "original")
_URL = re.compile(r"[a-z][a-z\d+.-]{1,20}://", re.IGNORECASE)
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SEND_THE_FILE = "Send the file's bytes in base64, as in data:image/png;base64,iVBOR..."


@dataclass(frozen=True)
class GivenImage:
    """An image as a caller gave it. Nothing of it has been checked yet."""

    source: object = field(repr=False)
    where: str  # its place in the request, for error messages
    low_detail: bool = False

    @classmethod
    def of_part(cls, part: Mapping[str, Any], where: str) -> "GivenImage":
        source: Any = part
        detail = None
        for _ in range(2):  # OpenAI and Anthropic put the image one level down
            if isinstance(source, Mapping):
                detail = source.get("detail") or detail
                source = next((source[key] for key in _KEYS if source.get(key) is not None), None)
        if detail not in (None, *_DETAILS):
            raise RequestError(f"The detail of {where} must be auto, low or high.", where)
        return cls(source, where, detail == "low")

    @property
    def param(self) -> str:
        """The field of the request that lists the image."""
        return re.sub(r"\[\d+\]$", "", self.where)

    def refuse(self, problem: str) -> NoReturn:
        name = os.fspath(self.source) if isinstance(self.source, os.PathLike) else self.where
        raise RequestError(
            f"The image at {name} {problem}", self.param, code="invalid_image"
        ) from None

    def contents(self, opens_paths: bool) -> "bytes | Image":
        """Gives the bytes of the image's file, or the Pillow image that it was given as."""
        from PIL.Image import Image

        source = self.source
        if isinstance(source, Image):
            return source
        if isinstance(source, os.PathLike):
            data = self._read(Path(source))
        elif isinstance(source, str):
            if opens_paths and (_is_path(source) or os.path.isfile(source[:4096])):
                return GivenImage(Path(source), self.where).contents(opens_paths)
            data = self._decode(source)
        elif isinstance(source, bytes | bytearray | memoryview):
            data = bytes(source)
        else:
            self.refuse(f"has no data. {_SEND_THE_FILE}")
        if len(data) > MAX_FILE_BYTES:
            self.refuse(f"is larger than {MAX_FILE_BYTES >> 20} MiB. Save it smaller.")
        return data

    def _read(self, path: Path) -> bytes:
        try:
            with open(os.path.expanduser(path), "rb") as file:
                return file.read(MAX_FILE_BYTES + 1)
        except (OSError, ValueError) as cause:
            self.refuse(f"cannot be read: {getattr(cause, 'strerror', cause)}.")

    def _decode(self, text: str) -> bytes:
        if _URL.match(text):
            self.refuse(f"is a URL, and firstword fetches none. {_SEND_THE_FILE}")
        if prefix := _DATA_URL.match(text):
            text = text[prefix.end() :]
        elif _is_path(text):
            self.refuse(f"looks like a path, and the server opens none. {_SEND_THE_FILE}")
        try:
            data = text.encode("ascii").translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
            return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
        except ValueError:
            self.refuse(f"is not valid base64. {_SEND_THE_FILE}")


def _is_path(text: str) -> bool:
    """Tells a path from base64, which has no dot and needs dozens of characters for any image."""
    if _URL.match(text) or text[:5].lower() == "data:":
        return False
    return 0 < len(text) < 40 or (len(text) < 4096 and "." in text)
