"""Makes the inputs of a tower's step from an image's pixels."""

import functools
import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from firstword.arrays import Floats
from firstword.images.layout import Picture
from firstword.models.vision.tower import PIXELS, POSITION_VECTORS, Tower
from firstword.step import ROPE_SHIFTS, CacheGroup, GivenRows, Passage, StepPlan

if TYPE_CHECKING:
    from PIL.Image import Image


class PatchPlanner:
    """Cuts views into patches. Its arithmetic is elementwise, so bit-identical on every machine."""

    def __init__(self, tower: Tower, position_grid: Floats | None) -> None:
        self._tower, self._position_grid = tower, position_grid
        colours, values = tower.colours, np.arange(256, dtype=np.float32)[:, None] / np.float32(255)
        means, deviations = (np.array(x, np.float32) for x in (colours.means, colours.deviations))
        self._normalized = (values - means) / deviations  # [value, channel]
        # A picture's tiles are cut one after another, perhaps in turns with those of another.
        self._resized = functools.lru_cache(2)(functools.partial(_resized, colours.resampling))

    def plan(self, picture: Picture, view_number: int, groups: list[CacheGroup]) -> StepPlan:
        """Plans one view's step. Its logit rows list each token's patches together."""
        tower, view = self._tower, picture.layout.views[view_number]
        image = self._resized(picture).crop(view.box).resize(view.size, tower.colours.resampling)
        size, merge = tower.patch_size, tower.merge
        columns, rows = image.width // size, image.height // size
        pixels = self._normalized[np.asarray(image)[: rows * size, : columns * size], np.arange(3)]
        order = (0, 2, 1, 3, 4) if tower.channels_last else (0, 2, 4, 1, 3)
        patches = pixels.reshape(rows, size, columns, size, 3).transpose(order)

        index = np.arange(rows * columns)
        y, x = np.divmod(index, columns)
        given = {
            PIXELS: patches.reshape(len(index), -1),
            ROPE_SHIFTS: np.stack([0 * index, y - index, x - index], axis=1).astype(np.float32),
        }
        if self._position_grid is not None:
            given[POSITION_VECTORS] = _interpolated(self._position_grid, rows, columns)
        by_token = index.reshape(rows // merge, merge, columns // merge, merge).swapaxes(1, 2)
        return replace(
            StepPlan.of_passages(groups, [Passage(x.tolist(), y.tolist())]),
            logit_rows=by_token.ravel().tolist(),
            given=[GivenRows(name, 0, values) for name, values in given.items()],
        )


def _resized(resampling: int, picture: Picture) -> "Image":
    image = picture.file.pixels()
    for size in picture.layout.resizes or [picture.layout.views[0].size]:
        image = image.resize(size, resampling)
    return image


def _interpolated(table: Floats, rows: int, columns: int) -> Floats:
    """Stretches a square of vectors bilinearly to a grid, whose corners keep the square's."""
    side = math.isqrt(len(table))
    grid = table.reshape(side, side, -1)
    for count in rows, columns:
        places = np.arange(count, dtype=np.float32) * (side - 1) / np.float32(max(1, count - 1))
        before = np.floor(places)
        share, first = (places - before)[:, None, None], before.astype(int)
        stretched = grid[first] * (1 - share) + grid[np.minimum(first + 1, side - 1)] * share
        grid = stretched.swapaxes(0, 1)
    return grid.reshape(rows * columns, -1)
