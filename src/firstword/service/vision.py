"""A model's way of reading images. Its tower is loaded when the first one arrives."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Generator
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING

from firstword.arrays import Floats
from firstword.checkpoint.checkpoint import TowerFiles
from firstword.checkpoint.hub import without_downloads
from firstword.config import EngineOptions
from firstword.devices.device import Pace
from firstword.errors import ModelError, OptionError, RequestError, UnavailableError
from firstword.images.layout import ImageSpan, Markers, Picture, Size
from firstword.images.sources import GivenImage
from firstword.worker.model_files import ModelFiles

if TYPE_CHECKING:
    from firstword.images.decoding import ImageFile
    from firstword.worker.tower import TowerRunner

_KEPT_SIZES = 4096


def download_tower(files: TowerFiles) -> None:
    """Fetches a tower's files. After a failure text still works, and the first image says why."""
    with suppress(ModelError):
        files.image_processor()  # of a GGUF model, that is all of the mmproj file


class Vision:
    """The `ImageReader` of a model that has a tower. It is safe on any thread."""

    def __init__(self, files: ModelFiles, options: EngineOptions, image_rows: int) -> None:
        assert files.tower
        self._files, self._config, self._options = files.tower, files.config, options
        self._image_rows = image_rows
        # A server's requests may neither open a path nor start a download, but a program's may.
        self.trusts_callers = False
        self._runner: TowerRunner | None = None
        self._is_closed = False
        self._loading, self._decoding = threading.Lock(), threading.Lock()
        self._sizes: OrderedDict[tuple[str | None, bytes], Size] = OrderedDict()

    def load(self, may_download: bool = False) -> "TowerRunner":
        from firstword.worker.tower import TowerRunner

        may_download = may_download or self.trusts_callers
        with self._loading, nullcontext() if may_download else without_downloads():
            if self._is_closed:
                raise UnavailableError("The engine has been shut down.")
            try:
                self._runner = self._runner or TowerRunner(self._files, self._config, self._options)
            except (ModelError, OptionError) as cause:  # the model can still answer text
                raise RequestError(f"This model cannot read images. {cause}", "messages") from None
            return self._runner

    def download(self) -> None:
        download_tower(self._files)

    def close(self) -> None:
        self._is_closed, self._runner = True, None

    @property
    def markers(self) -> Markers:
        return self.load().tower.markers

    def read(self, given: GivenImage, salt: str | None) -> Picture:
        from firstword.images.decoding import ImageFile

        runner, bound = self.load(), self._options.image_tokens
        file, cutter = ImageFile.read(given, self.trusts_callers), runner.tower.cutter
        if given.low_detail:
            bound = min(bound or cutter.low_detail_tokens, cutter.low_detail_tokens)
        layout = cutter.layout(*self._checked_size(file, salt), bound)
        digest = hashlib.sha256(file.digest + runner.identity + repr(layout).encode()).digest()
        return Picture(digest, file, layout)

    def _checked_size(self, file: "ImageFile", salt: str | None) -> Size:
        """Decodes a new file, so that damage is found before its answer starts.

        Every later turn of a chat sends the file again. Only one is decoded at a time, since a
        photo's pixels take hundreds of megabytes.
        """
        key = salt, file.digest
        if size := self._sizes.get(key):
            return size
        with self._decoding:
            self._sizes[key] = size = file.pixels().size
            if len(self._sizes) > _KEPT_SIZES:
                self._sizes.popitem(last=False)
        return size

    def span(self, picture: Picture, number: int, view: int, start: int) -> ImageSpan:
        tower = self.load().tower
        columns, rows = (
            n // tower.patch_size // tower.merge for n in picture.layout.views[view].size
        )
        return ImageSpan(
            picture=picture,
            number=number,
            view=view,
            start=start,
            end=start + columns * rows,
            stand_in=tower.stand_in,
            is_whole=self._image_rows > 0,
            columns=columns if tower.on_grid else 0,
        )

    def encode(self, span: ImageSpan, pace: Pace) -> Generator[None, None, Floats]:
        return (yield from self.load().encode(span, pace))
