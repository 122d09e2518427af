"""One image file: what it is, and its pixels as a model takes them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from trainshed.data.array_source import as_floats
from trainshed.data.files import LocalFile

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
"""No others are opened, whatever a file's name says: Pillow runs a program for some."""
SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm"),
)

_QUARTER_TURNS = (5, 6, 7, 8)


@dataclass(frozen=True, slots=True)
class ImageFiles:
    source: LocalFile
    root: str
    names: list[str]
    """Paths from `root`."""

    @contextmanager
    def open(self, index: int) -> Iterator[Image.Image]:
        try:
            with Image.open(f"{self.root}/{self.names[index]}", formats=FORMATS) as image:
                yield image
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            cause = str(error).replace(f"{self.root}/", "")
            raise self.source.error(
                f"cannot read the image {self.names[index]} ({cause}). Repair or remove it"
            ) from None

    def survey(self, index: int) -> tuple[int, int, bool]:
        """An image's upright height and width, and whether it is gray, from its header."""
        with self.open(index) as image:
            # A PNG's own `getexif` decodes all its pixels first.
            turn = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            width, height = image.size[::-1] if turn in _QUARTER_TURNS else image.size
            return height, width, image.mode != "P" and Image.getmodebase(image.mode) == "L"

    def decode(self, index: int, mode: str, size: tuple[int, int] | None) -> Image.Image:
        """The image upright, in `mode`, and scaled and centre-cropped to `(height, width)`."""
        with self.open(index) as file:
            if size is not None:
                file.draft(None, (2 * max(size),) * 2)  # A JPEG decodes far quicker when smaller.
            image = _in_mode(ImageOps.exif_transpose(file), mode)
        if size is None or image.size == size[::-1]:
            return image
        return ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip rather than scale.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # What lies under transparent pixels is arbitrary.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def channels_first(image: Image.Image) -> np.ndarray[Any, Any]:
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def as_input(result: Any) -> Any:
    """What a transform returned, as the model's input."""
    if isinstance(result, Image.Image):
        result = channels_first(result)
    elif isinstance(result, np.ndarray) and result.ndim in (2, 3):
        result = np.atleast_3d(result)
        if result.shape[2] in (1, 3, 4) and result.shape[0] not in (1, 3, 4):
            result = result.transpose(2, 0, 1)
    if isinstance(result, np.ndarray):
        result = torch.from_numpy(result.copy())
    return as_floats(result) if isinstance(result, torch.Tensor) else result
