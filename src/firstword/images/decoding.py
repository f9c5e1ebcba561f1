"""Turns an image's file into the RGB pixels that a person sees when they open it."""

import hashlib
import io
import math
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, UnidentifiedImageError

from firstword.arrays import Floats
from firstword.errors import RequestError
from firstword.images.sources import GivenImage

# Phones make JPEGs of up to 200 million pixels. Such a file can be decoded at a fraction of its
# size, and no other kind can, not even a progressive JPEG.
MAX_JPEG_PIXELS, MAX_PIXELS = 256_000_000, 64_000_000
MAX_SIDE = 65_535
_TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FORMATS = ("PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_FOREIGN = {b"ftyphei": "HEIC", b"ftypmif1": "HEIC", b"%PDF": "PDF", b"<svg": "SVG"}


@dataclass(frozen=True)
class ImageFile:
    given: GivenImage
    contents: bytes | Image.Image = field(repr=False)
    digest: bytes

    @classmethod
    def read(cls, given: GivenImage, opens_paths: bool) -> "ImageFile":
        """Hashes a file undecoded. A Pillow image is copied, since its owner may change it."""
        contents = given.contents(opens_paths)
        if isinstance(contents, bytes):
            return cls(given, contents, hashlib.sha256(b"file:" + contents).digest())
        pixels = cls(given, contents, b"").pixels()
        digest = hashlib.sha256(f"pixels:{pixels.size}".encode())
        digest.update(pixels.tobytes())
        return cls(given, pixels, digest.digest())

    @property
    def nbytes(self) -> int:
        contents = self.contents
        return len(contents) if isinstance(contents, bytes) else 4 * math.prod(contents.size)

    def pixels(self) -> Image.Image:
        """Gives the first frame, upright and on white. Its size is checked before it is decoded."""
        try:
            image = self._open()
            self._check_size(image)
            return _as_seen(image)
        except Image.DecompressionBombError:
            self.given.refuse(f"has more than {MAX_PIXELS:,} pixels. Scale it down.")
        except UnidentifiedImageError:
            assert isinstance(self.contents, bytes)
            start = self.contents[:512]
            kind = next((name for mark, name in _FOREIGN.items() if mark in start), None)
            problem = f"is {kind}, which is not supported" if kind else "is damaged, or is no image"
            self.given.refuse(f"{problem}. Give JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF.")
        except (RequestError, MemoryError):
            raise
        except Exception as cause:  # Pillow's decoders have no common error
            self.given.refuse(
                f"is damaged, or cannot be decoded ({cause}). Download it again, or save a copy "
                "without metadata."
            )

    def _open(self) -> Image.Image:
        if not isinstance(self.contents, bytes):
            return self.contents
        if not self.contents.startswith(b"\xff\xd8\xff"):
            Image.init()
            return Image.open(io.BytesIO(self.contents), formats=_FORMATS)
        # Image.open would refuse the largest photos, by a limit that all its users share.
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(self.contents))
        self._check_size(image)
        if math.prod(image.size) > MAX_PIXELS:
            image.draft(None, (image.width // 2, image.height // 2))
        return image

    def _check_size(self, image: Image.Image) -> None:
        is_plain_jpeg = image.format == "JPEG" and not image.info.get("progressive")
        most = MAX_JPEG_PIXELS if is_plain_jpeg else MAX_PIXELS
        if not 0 < math.prod(image.size) <= most or max(image.size) > MAX_SIDE:
            self.given.refuse(
                f"has {image.width:,} by {image.height:,} pixels, but the limits are "
                f"{most:,} in all and {MAX_SIDE:,} a side. Scale it down."
            )


def _as_seen(stored: Image.Image) -> Image.Image:
    """Decodes an image to RGB, and turns it upright as its EXIF data says."""
    stored.load()
    image, turn = _in_rgb(stored), None
    # ImageOps.exif_transpose would write all the tags again, and fail on any that is mistyped.
    with suppress(Exception):
        turn = _TURNS.get(stored.getexif().get(ExifTags.Base.Orientation, 1))
    image.info = {}  # a caller's Pillow image comes through here twice, and must turn only once
    return image if turn is None else image.transpose(turn)


def _in_rgb(image: Image.Image) -> Image.Image:
    """Converts to 8-bit RGB on white. The result is always a new image."""
    if image.mode.startswith(("I", "F")):  # Pillow would cut these off at 255
        values = np.nan_to_num(np.array(image, np.float32), copy=False)
        white = 65535 if image.mode.startswith("I;16") else _white_of(values)
        if (transparent := image.info.get("transparency")) is not None:
            values[values == transparent] = white
        values *= 255 / white
        image = Image.fromarray(np.rint(values, values).clip(0, 255, values).astype(np.uint8))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):  # a viewer too ignores a profile that does not fit
            inks, screen = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    elif image.has_transparency_data:
        paper = Image.new("RGB", image.size, "white")
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        paper.paste(image, mask=image)
        return paper
    return image.convert("RGB")


def _white_of(values: Floats) -> float:
    """Guesses the value of white in 32-bit pixels, which have no fixed range.

    It takes the smallest usual range that fits, allowing for a few highlights above white.
    """
    largest = float(values.max())
    return next((white for white in (1, 255, 65535) if largest <= 1.5 * white), largest)
