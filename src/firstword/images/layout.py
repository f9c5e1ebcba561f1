"""Says how an image is cut up for a tower, and where the tower's vectors stand in a prompt."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from firstword.images.decoding import ImageFile

Size = tuple[int, int]  # a width and a height


class View(NamedTuple):
    """What the tower sees at once: a part of the resized image, scaled to `size`."""

    size: Size
    box: tuple[int, int, int, int] | None = None  # left, top, right and bottom; None for all


@dataclass(frozen=True)
class Layout:
    resizes: tuple[Size, ...]  # the image is scaled to each of these in turn
    views: tuple[View, ...]
    text: str  # it stands for the image in the prompt, and has a placeholder for each view


@dataclass(frozen=True)
class Markers:
    """The tokens with which a family writes an image."""

    placeholder: str  # a chat template writes it once for each image
    inline: str  # all that a template writes for an image
    row: str  # a prompt has it once for each of the tower's vectors
    keeps_placeholder: bool = False  # the rows follow it, instead of taking its place


@dataclass(frozen=True)
class Picture:
    """An image that was checked. Its digest also covers its layout and the tower that reads it."""

    digest: bytes
    file: "ImageFile" = field(compare=False)
    layout: Layout = field(compare=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageSpan:
    """The tokens start:end of a prompt, which stand for one view of a picture."""

    picture: Picture
    number: int  # the picture's number in its prompt
    view: int  # an index into the views of the picture's layout
    start: int
    end: int
    stand_in: int  # the token id that a step is given for these rows
    is_whole: bool  # its rows see each other, so they must share a step
    columns: int  # if it is not 0, RoPE places the rows on a grid of this width

    @property
    def digest(self) -> bytes:
        return self.picture.digest + self.view.to_bytes(2)
