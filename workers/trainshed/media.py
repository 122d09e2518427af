"""Whatever job code calls an image, as a PNG file."""

import io
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from trainshed_core.limits import MAX_IMAGE_SIDE

_CHANNELS = (1, 3, 4)
_GAP = 2
"""The pixels between the images of a grid."""


def to_png(image: Any) -> bytes:
    """A larger image is scaled down to `MAX_IMAGE_SIDE`. Raises `ValueError` for what is none."""
    file = io.BytesIO()
    if hasattr(image, "savefig"):
        image.savefig(figure := io.BytesIO(), format="png")
        image = Image.open(figure)
    if isinstance(image, Image.Image) and image.mode[0] not in "IF":
        picture = image.convert("RGBA" if image.has_transparency_data else "RGB")
    else:
        picture = Image.fromarray(_grid(_as_bytes(_as_batch(image))))
    picture.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
    picture.save(file, "PNG", compress_level=3)
    return file.getvalue()


def _as_batch(image: Any) -> NDArray[Any]:
    """Images, rows, columns and channels. Where a shape fits both, a tensor has channels first."""
    is_tensor = isinstance(image, torch.Tensor)
    if is_tensor:
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image
    elif not isinstance(image, np.ndarray | Image.Image):
        raise ValueError(
            f"a {type(image).__name__} is no image; give a PIL image, figure, tensor or array"
        )
    array = np.asarray(image)
    if array.ndim in (2, 3, 4) and array.size and array.dtype.kind in "biuf":
        if array.ndim == 2:
            return array[None, :, :, None]
        batch = array if array.ndim == 4 else array[None]
        for axis in (1, 3) if is_tensor else (3, 1):
            if batch.shape[axis] in _CHANNELS:
                return np.moveaxis(batch, axis, 3)
        if array.ndim == 3:
            return array[..., None]
    raise ValueError(
        f"{array.dtype} of shape {array.shape} is no image; give numbers of shape (H, W), "
        "(C, H, W) or (H, W, C) with 1, 3 or 4 channels, or a batch of those"
    )


def _as_bytes(batch: NDArray[Any]) -> NDArray[np.uint8]:
    """White is 255 for integers and otherwise 1. Values past black or white stretch that range."""
    if batch.dtype == np.uint8:
        return batch
    white = 255 if batch.dtype.kind in "iu" else 1
    values = batch.astype(np.float64)
    finite = np.isfinite(values)
    low, high = values.min(where=finite, initial=0), values.max(where=finite, initial=white)
    scaled = np.where(finite, (values - low) / (high - low), 0)
    return (255 * scaled).round().astype(np.uint8)


def _grid(batch: NDArray[np.uint8]) -> NDArray[np.uint8]:
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    down, across = height + _GAP, width + _GAP
    grid = np.zeros((rows * down - _GAP, columns * across - _GAP, channels), np.uint8)
    for index, image in enumerate(batch):
        top, left = index // columns * down, index % columns * across
        grid[top : top + height, left : left + width] = image
    return grid[..., 0] if channels == 1 else grid
