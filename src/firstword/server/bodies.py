"""Reads a request's JSON body within the server's limits, and describes it in /openapi.json."""

import re
from typing import Any, ClassVar, Self, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.exceptions import HTTPException

from firstword.server.failures import MalformedBodyError
from firstword.server.reply import Framing
from firstword.server.state import account_of, visit_of
from firstword.text.json_size import structure_bytes

MAX_BODY_BYTES = 16 << 20
MAX_CHAT_BYTES = 96 << 20  # a chat may hold photos
MAX_BODY_VALUES = 1_000_000  # parsing holds the GIL, which stalls the engine
_TEXT_COPIES = 8  # a parsed body is charged for these, and for its structure
_IMAGE_COPIES = 3  # or for these, if it is too large to be mostly text
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
# This matches the escape of a high surrogate that no low one follows, and the other way round.
_LONE_SURROGATE = re.compile(
    rb"\\ud(?:[89ab][\da-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab][\da-f]{2}\\ud)[c-f][\da-f]{2})",
    re.IGNORECASE,
)


class Body(BaseModel):
    """The base of every request body. Unknown fields are kept in `model_extra`."""

    model_config = ConfigDict(extra="allow")
    most_bytes: ClassVar[int] = MAX_BODY_BYTES

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data.removeprefix(_BYTE_ORDER_MARK))
        except ValidationError as failure:
            error = failure.errors()[0]
            if error["type"] == "json_invalid" and (mended := _without_lone_surrogates(data)):
                return cls.parse(mended)
            param = str(error["loc"][0]) if error["loc"] else None
            raise MalformedBodyError(f"{param or 'The body'}: {error['msg']}.", param) from None


def _without_lone_surrogates(data: bytes) -> bytes | None:
    """Returns JSON with U+FFFD for each lone surrogate, or None if it has none.

    JavaScript leaves one behind when it cuts a string in the middle of an emoji.
    """
    if b"\0" in data:
        return None
    # Valid JSON has no NUL, so that can hide the backslashes which do not start an escape.
    mended, count = _LONE_SURROGATE.subn("\ufffd".encode(), data.replace(b"\\\\", b"\0"))
    return mended.replace(b"\0", b"\\\\") if count else None


B = TypeVar("B", bound=Body)


async def read_body(request: Request, kind: type[B]) -> B:
    """Parses the body as JSON whatever its content type, since `curl -d` labels it a form."""
    data, account = bytearray(), account_of(request)
    async for part in request.stream():
        account.charge(len(part))
        data += part
        if len(data) > kind.most_bytes:
            raise HTTPException(413, f"The body is larger than {kind.most_bytes >> 20} MiB.")
    if data.count(b",") + data.count(b"[") > MAX_BODY_VALUES:
        raise HTTPException(413, f"The body has more than {MAX_BODY_VALUES:,} values or commas.")
    copies = max(min(len(data), MAX_BODY_BYTES) * _TEXT_COPIES, len(data) * _IMAGE_COPIES)
    account.charge(copies - len(data))
    text = bytes(data)
    account.charge(structure_bytes(text))
    body = kind.parse(text)
    visit_of(request).model_name = getattr(body, "model", None)
    return body


def describe_body(
    kind: type[Body], example: dict[str, object], stream: Framing | None = None
) -> dict[str, Any]:
    """Returns the `openapi_extra` of a route that calls `read_body`, which FastAPI cannot see."""
    schema = kind.model_json_schema(union_format="primitive_type_array")
    schema["properties"].setdefault("model", {"type": "string"})  # `read_body` takes it from any
    # Nested models are inlined, because `#/$defs` would point into the whole OpenAPI document.
    for name, part in schema.pop("$defs", {}).items():
        reference = {"$ref": f"#/$defs/{name}"}
        for field in schema["properties"].values():
            if reference in field.get("anyOf", ()):
                field["anyOf"][field["anyOf"].index(reference)] = part
    content = {"application/json": {"schema": schema, "example": example}}
    described: dict[str, Any] = {"requestBody": {"required": True, "content": content}}
    if stream:
        described["responses"] = {"200": {"content": {stream.media_type: {}}}}
    return described
