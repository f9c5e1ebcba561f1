"""Carries a chat's images through its template, and finds their places among its tokens."""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from firstword.errors import RequestError
from firstword.images.layout import ImageSpan, Markers, Picture
from firstword.images.sources import MAX_IMAGES, GivenImage
from firstword.text.template import ChatTemplate
from firstword.text.tokenizer import Tokenizer

# Until the template is rendered, an image is a mark in its message's text. No client can spell one.
_MARK = f"\ufdd1{secrets.token_hex(8)}"
_MARKS = re.compile(f"{_MARK}(\\d+)\ufdd1")


class ImageReader(Protocol):
    """What a prompt needs of a model's vision tower."""

    @property
    def markers(self) -> Markers: ...

    def read(self, given: GivenImage, salt: str | None) -> Picture: ...

    def span(self, picture: Picture, number: int, view: int, start: int) -> ImageSpan: ...


class ChatImages:
    """The images of one request. Without a reader, `refusal` says why the model takes none."""

    def __init__(
        self,
        reader: ImageReader | None,
        refusal: str,
        salt: str | None,
        require_room: Callable[[int], None],
    ) -> None:
        self._require_room = require_room
        self._reader, self._refusal, self._salt = reader, refusal, salt
        self._given: list[GivenImage] = []
        self._pictures: dict[int, Picture] = {}
        self._shown: list[Picture] = []  # in the prompt that was rendered last

    def mark(self, given: GivenImage) -> str:
        """Returns the text that stands for the image in its message."""
        if not self._reader:
            raise RequestError(f"{given.where} is an image, but {self._refusal}", given.param)
        if len(self._given) == MAX_IMAGES:
            raise RequestError(f"A chat may hold {MAX_IMAGES} images at most.", "messages")
        self._given.append(given)
        return f"{_MARK}{len(self._given) - 1}\ufdd1"

    def render(
        self, template: ChatTemplate, messages: list[dict[str, Any]], variables: Mapping[str, Any]
    ) -> str:
        """Gives the prompt with each image as its layout spells it."""
        if not (self._given and self._reader):
            return template.render(messages, variables)
        markers, self._shown = self._reader.markers, []
        takes_parts = markers.placeholder in template.prompt_with_an_image
        for message in messages:
            if isinstance(text := message["content"], str) and _MARK in text:
                self._shown += map(self._picture, _MARKS.findall(text))
                # Templates look for images only in the user's messages, if at all.
                as_parts = takes_parts and message["role"] == "user"
                message["content"] = (
                    list(_parts(text)) if as_parts else _MARKS.sub(markers.inline, text)
                )
        first, *rest = template.render(messages, variables).split(markers.placeholder)
        if len(rest) != len(self._shown):
            raise self._miscounted()
        pairs = zip(self._shown, rest, strict=True)
        return first + "".join(picture.layout.text + after for picture, after in pairs)

    def _picture(self, number: str) -> Picture:
        assert self._reader
        if (index := int(number)) not in self._pictures:
            self._require_room(0)  # it raises once the client has left
            self._pictures[index] = self._reader.read(self._given[index], self._salt)
        return self._pictures[index]

    def expand(self, ids: list[int], tokenizer: Tokenizer) -> tuple[list[int], list[ImageSpan]]:
        """Gives each view in the latest prompt a token for each of its vectors."""
        if not (self._shown and self._reader):
            return ids, []
        markers = self._reader.markers
        placeholder, row = map(tokenizer.id_of_text, (markers.placeholder, markers.row))
        views = [(p, n, v) for n, p in enumerate(self._shown) for v in range(len(p.layout.views))]
        places = [place for place, token in enumerate(ids) if token == placeholder]
        if len(places) != len(views):
            raise self._miscounted()
        expanded, spans = ids[: places[0]], []
        for view, place, end in zip(views, places, [*places[1:], len(ids)], strict=True):
            if markers.keeps_placeholder:
                expanded.append(ids[place])
            spans.append(span := self._reader.span(*view, start=len(expanded)))
            expanded += [span.stand_in if row is None else row] * (span.end - span.start)
            expanded += ids[place + 1 : end]
        return expanded, spans

    def _miscounted(self) -> RequestError:
        assert self._reader
        return RequestError(
            f"The prompt must have the token {self._reader.markers.placeholder} once for each "
            "image. The chat template leaves an image out, or the messages spell that token.",
            "messages",
        )


def _parts(text: str) -> Iterator[dict[str, str]]:
    for index, between in enumerate(_MARKS.split(text)[::2]):
        if index:
            yield {"type": "image"}
        if between:
            yield {"type": "text", "text": between}
