"""One image file: what it is, and its pixels as a model takes them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from PIL.ImageFile import ImageFile

from trainshed.data.array_source import as_floats
from trainshed.data.files import LocalFile

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
"""No others are opened, whatever a file's name says: Pillow runs a program for some."""
SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm"),
)

Size = tuple[int, int]
"""Height and width."""

_QUARTER_TURNS = (5, 6, 7, 8)
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
_OTHER_BYTE = {
    f"{mode};16{order}": f"{mode};16{other}"
    for mode in ("RGB", "RGBA", "RGBX")
    for order, other in ("BL", "LB", "NB" if sys.byteorder == "little" else "NL")
}


@dataclass(frozen=True, slots=True)
class ImageFiles:
    source: LocalFile
    root: str
    names: list[str]
    """Paths from `root`."""
    keep_depth: bool
    """False for a model that was trained on images cut to 8 bits, as version 0.1.0 cut them."""

    @contextmanager
    def open(self, index: int) -> Iterator[ImageFile]:
        try:
            with Image.open(f"{self.root}/{self.names[index]}", formats=FORMATS) as image:
                yield image
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            cause = str(error).replace(f"{self.root}/", "")
            raise self.source.error(
                f"cannot read the image {self.names[index]} ({cause}). Repair or remove it"
            ) from None

    def survey(self, index: int) -> tuple[int, int, bool, bool]:
        """An image's upright height and width, and whether it is gray and deep, from its header."""
        with self.open(index) as image:
            # A PNG's own `getexif` decodes all its pixels first.
            turn = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            width, height = image.size[::-1] if turn in _QUARTER_TURNS else image.size
            gray = image.mode != "P" and Image.getmodebase(image.mode) == "L"
            return height, width, gray, _is_deep(image)

    def pixels(self, index: int, mode: str, size: Size | None) -> NDArray[Any]:
        """Upright, in `mode`, scaled and centre-cropped to `size`, and with channels first.

        They are bytes, or float32 for an image of more than 8 bits.
        """
        planes = self._planes(index, mode, size)
        pixels = np.concatenate([channels_first(plane) for plane in planes])
        return pixels if len(pixels) == len(mode) else pixels.repeat(len(mode), axis=0)

    def image(self, index: int, mode: str, size: Size | None) -> Image.Image:
        """The same for a transform. A deep image is of mode F, or has 8 bits if it must be RGB."""
        planes = self._planes(index, mode, size)
        if planes[0].mode != "F" or mode == "L":
            return planes[0]
        pixels = np.stack([np.asarray(plane) for plane in planes] * (3 // len(planes)), axis=2)
        if pixels.min() < 0 or pixels.max() > 1:
            raise self.source.error(
                f"the image {self.names[index]} has values outside 0 to 1, which an RGB image for "
                "a transform cannot hold. Set `data.mode: gray`, and add channels in the transform"
            )
        return Image.fromarray((pixels * 255).round().astype(np.uint8))

    def _planes(self, index: int, mode: str, size: Size | None) -> list[Image.Image]:
        """One image in `mode`, or an image of mode F for each channel of a deep one."""
        with self.open(index) as file:
            if self.keep_depth and _is_deep(file):
                planes = self._deep_planes(index, file, mode)
            else:
                if size is not None:
                    file.draft(None, (2 * max(size),) * 2)  # A smaller JPEG decodes far quicker.
                planes = [_in_mode(ImageOps.exif_transpose(file), mode)]
        if size is None or planes[0].size == size[::-1]:
            return planes
        return [ImageOps.fit(plane, size[::-1], Image.Resampling.BILINEAR) for plane in planes]

    def _deep_planes(self, index: int, file: ImageFile, mode: str) -> list[Image.Image]:
        """Floats stay as they are, and whole numbers are divided by 65,535."""
        values: NDArray[Any] = np.atleast_3d(np.asarray(ImageOps.exif_transpose(file), np.float32))
        if values.shape[2] > 1:
            with self.open(index) as again:
                _select_low_bytes(again)
                values = values * 256 + np.asarray(ImageOps.exif_transpose(again))
        if file.mode != "F":
            values = values / 65535
        if not np.isfinite(values).all():
            raise ValueError("it has NaN or infinite pixels")
        if values.shape[2] == 4:
            values = values[..., :3] * values[..., 3:] + 1 - values[..., 3:]
        if values.shape[2] == 3 and mode == "L":
            values = values @ _LUMA
        return [Image.fromarray(plane) for plane in values.transpose(2, 0, 1)]


def _is_deep(file: ImageFile) -> bool:
    return file.mode[0] in "IF" or any(_raw_mode(t.args) in _OTHER_BYTE for t in file.tile[:1])


def _raw_mode(args: Any) -> Any:
    return args[0] if isinstance(args, tuple) and args else args


def _select_low_bytes(file: ImageFile) -> None:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low."""
    for index, tile in enumerate(file.tile):
        other = _OTHER_BYTE[_raw_mode(tile.args)]
        args = (other, *tile.args[1:]) if isinstance(tile.args, tuple) else other
        file.tile[index] = tile._replace(args=args)


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip rather than scale.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # What lies under transparent pixels is arbitrary.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def channels_first(image: Image.Image) -> NDArray[Any]:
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
