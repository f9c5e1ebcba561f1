"""A vision tower: a transformer over an image's patches, and a projector into the text model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, Protocol

from firstword.checkpoint.matching import Naming
from firstword.checkpoint.settings import Settings
from firstword.graph.ops.base import Value
from firstword.graph.ops.columns import Concatenate, Constant
from firstword.graph.tracer import Ops
from firstword.graph.weights import Filter, Matrix, Vector
from firstword.images.layout import Layout, Markers
from firstword.models.layers import Chain, Layer, Linear

# These name the floats that a tower's steps bring.
PIXELS, POSITION_VECTORS, FEATURES = "pixels", "position vectors", "features"
BILINEAR, BICUBIC, LANCZOS = 2, 3, 1  # as Pillow and the processors' configs number them


class Configs(NamedTuple):
    """What a tower is built from."""

    model: Settings
    vision: Settings
    processor: Settings
    text: Settings

    @property
    def text_width(self) -> int:
        return self.text.size("hidden_size")


class Cutter(Protocol):
    """Chooses the size at which a family's processor would show an image to the tower."""

    @property
    def low_detail_tokens(self) -> int:
        """The bound on an image's tokens when a request asks for low detail."""

    def most_view_tokens(self, bound: int | None) -> int:
        """Gives the most tokens that one view can have, if an image may have `bound`."""

    def layout(self, width: int, height: int, bound: int | None) -> Layout:
        """Cuts an image into at most `bound` tokens, or else the fewest that the family allows."""


@dataclass(frozen=True)
class Colours:
    """A pixel's value from 0 to 1 becomes (value - mean) / deviation."""

    means: Sequence[float]
    deviations: Sequence[float]
    resampling: int

    @classmethod
    def read(cls, processor: Settings, resampling: int, normalizes: bool = True) -> "Colours":
        resampling = processor.count("resample", resampling, most=5)
        if not processor.flag("do_normalize", normalizes):
            return cls([0] * 3, [1] * 3, resampling)
        means, deviations = (processor.get(key, [0.5] * 3) for key in ("image_mean", "image_std"))
        for values in means, deviations:
            is_triple = isinstance(values, list) and len(values) == 3
            if not is_triple or not all(type(x) in (int, float) for x in values):
                processor.refuse("image_mean and image_std must be lists of three numbers.")
        if min(deviations) <= 0:
            processor.refuse("image_std must be positive.")
        return cls(means, deviations, resampling)


@dataclass(frozen=True, kw_only=True)
class Tower:
    """A vision encoder with its projector. Each row of its steps is a patch.

    A patch's column in the image is passed as its token id, and its row as its token type.
    """

    cutter: Cutter
    markers: Markers
    colours: Colours
    patch_size: int
    channels_last: bool = False  # a patch is [y, x, channel], and not [channel, y, x]
    embedding: Layer
    # These are interpolated to an image's grid on the host, and brought as POSITION_VECTORS.
    position_grid: Filter | None = None
    blocks: Sequence[Layer] = ()
    taps: Sequence[int] = ()  # the outputs of these blocks are features too, after the last's
    final_norm: Layer = Chain()
    merge: int  # a square of patches with this side becomes one token
    projector: Layer  # it gets the features of that square side by side, row after row
    on_grid: bool = False  # the text model's RoPE places the tokens as they lie in the image
    stand_in: int = 0  # the token that the text model is given for an image's rows
    naming: Naming
    max_context: int = 0  # A tower has none, but the loader of weights asks every model.

    def encode(self, ops: Ops) -> Value:
        """Gives each patch's features."""
        x, tapped = self.embedding(ops, ops.given(PIXELS, 3 * self.patch_size**2)), []
        if self.position_grid:
            x = ops.add(x, ops.given(POSITION_VECTORS, x.width))
        for number, block in enumerate(ops.layers(self.blocks)):
            x = block(ops, x)
            if number in self.taps:
                tapped.append(x)
        return ops.logit_rows(side_by_side(ops, [self.final_norm(ops, x), *tapped]))

    def project(self, ops: Ops, feature_width: int) -> Value:
        """Gives each token's vectors."""
        features = ops.given(FEATURES, feature_width * self.merge**2)
        return ops.logit_rows(self.projector(ops, features))

    def forward(self, ops: Ops) -> Value:
        """Names every weight, for loading. No step runs it."""
        if self.position_grid:
            ops.apply(Constant(self.position_grid))
        return self.project(ops, self.encode(ops).width)


def side_by_side(ops: Ops, values: Sequence[Value]) -> Value:
    return reduce(lambda left, right: ops.apply(Concatenate(1), left, right), values)


@dataclass(frozen=True)
class Average:
    """Takes the mean of the patches that lie side by side in a row."""

    width: int

    def __call__(self, ops: Ops, x: Value) -> Value:
        count = x.width // self.width
        patches = (ops.columns(x, i * self.width, self.width, x.width) for i in range(count))
        return ops.scale(reduce(ops.add, patches), 1 / count)


def patch_linear(name: str, patch_size: int, width: int, bias: bool = True) -> Linear:
    """It keeps floats, so that the pixels are not rounded a second time."""
    weight = Matrix(f"{name}.weight", width, columns=3 * patch_size**2, keep_floats=True)
    return Linear(weight, Vector(f"{name}.bias", width) if bias else None)
