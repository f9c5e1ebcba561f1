"""Turns an image's file into the RGB pixels that a person sees when they open it."""

import hashlib
import io
import math
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageOps, JpegImagePlugin, UnidentifiedImageError

from firstword.arrays import Floats
from firstword.errors import RequestError
from firstword.images.sources import GivenImage

# Phones make JPEGs of up to 200 million pixels. Such a file can be decoded at a fraction of its
# size, and no other kind can.
MAX_JPEG_PIXELS, MAX_PIXELS = 256_000_000, 64_000_000
_FORMATS = ("PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_FOREIGN = {b"ftyphei": "HEIC", b"ftypmif1": "HEIC", b"%PDF": "PDF", b"<svg": "SVG"}


@dataclass(frozen=True)
class ImageFile:
    given: GivenImage
    contents: bytes | Image.Image = field(repr=False)
    digest: bytes

    @classmethod
    def read(cls, given: GivenImage, opens_paths: bool) -> "ImageFile":
        """It decodes no file. A Pillow image is copied, since its owner may change it."""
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
            self.given.refuse(f"is damaged: {cause}. Save or download it again.")

    def _open(self) -> Image.Image:
        if not isinstance(self.contents, bytes):
            return self.contents
        if not self.contents.startswith(b"\xff\xd8\xff"):
            Image.init()
            return Image.open(io.BytesIO(self.contents), formats=_FORMATS)
        # Image.open would refuse the largest photos, by a limit that all its users share.
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(self.contents))
        if MAX_PIXELS < math.prod(image.size) <= MAX_JPEG_PIXELS:
            image.draft(None, (max(1, image.width // 2), max(1, image.height // 2)))
        return image

    def _check_size(self, image: Image.Image) -> None:
        most = MAX_JPEG_PIXELS if image.format == "JPEG" else MAX_PIXELS
        if not 0 < math.prod(image.size) <= most:
            self.given.refuse(
                f"has {image.width:,} by {image.height:,} pixels, and {most:,} in all are the "
                "limit. Scale it down."
            )


def _as_seen(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would cut these off at 255
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65535 if image.mode.startswith("I;16") else _white_of(values)
        image = Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))
    elif image.mode == "CMYK" and profile:
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):  # a viewer too ignores a profile that does not fit
            inks, screen = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _white_of(values: Floats) -> float:
    """Numbers of 32 bits have no fixed range, so this takes the smallest usual one that fits."""
    largest = float(values.max())
    return next((white for white in (1, 255, 65535) if largest <= white), largest)
