"""A job's data from an array of inputs and one of targets for each split, as npz and idx give."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainshed.data.array_source import ArraySource, as_floats
from trainshed.data.base import Data, DataInfo
from trainshed.data.files import LocalFile
from trainshed.data.npy import as_tensor
from trainshed.data.predictions import Predictions
from trainshed.data.request import Request
from trainshed.data.targets import Targets, describe, encode
from trainshed_core.config.models import Cnn, Mlp


@dataclass(frozen=True, slots=True)
class Arrays:
    x: NDArray[Any]
    y: NDArray[Any] | None
    file: LocalFile

    @property
    def targets(self) -> Targets | None:
        return None if self.y is None else Targets(self.y, self.file.where)


def array_data(splits: dict[str, Arrays], request: Request) -> Data:
    for split, arrays in splits.items():
        _check(arrays, split, request)
    prepare = {split: _preparer(arrays.x, request) for split, arrays in splits.items()}
    shapes = {
        split: tuple(prepare[split](as_tensor(arrays.x)[:1].clone()).shape[1:])
        for split, arrays in splits.items()
    }
    info = request.fitted_info or _fit(splits, shapes, request)
    sources = {}
    for split, arrays in splits.items():
        _check_shape(shapes[split], info, arrays.file, request)
        target = None
        if split != "predict" and (targets := arrays.targets):
            target = as_tensor(encode(targets, info.classes, request))
        sources[split] = ArraySource((as_tensor(arrays.x),), target, prepare[split])
    return request.data(request.with_held_out(sources), info, Predictions())


def _check(arrays: Arrays, split: str, request: Request) -> None:
    if arrays.x.dtype.kind == "U":
        raise arrays.file.error("the inputs are text; save them as numbers")
    if split == "predict":
        return
    if arrays.y is None:
        if request.builtin_model or request.task != "auto":
            raise arrays.file.error("it has no array `y` of targets; save it with x=... and y=...")
    elif len(arrays.x) != len(arrays.y):
        raise arrays.file.error(
            f"it has {len(arrays.x):,} rows of inputs (x) but {len(arrays.y):,} of targets (y); "
            "each row needs both"
        )


def _fit(
    splits: dict[str, Arrays], shapes: dict[str, tuple[int, ...]], request: Request
) -> DataInfo:
    first = next(iter(splits))
    targets = [each for split in splits if split != "predict" and (each := splits[split].targets)]
    outputs, classes = describe(targets[0], targets[1:], request) if targets else (None, None)
    return DataInfo(shapes[first], outputs, classes)


def _check_shape(shape: tuple[int, ...], info: DataInfo, file: LocalFile, request: Request) -> None:
    # A model of the job's own may well take other lengths or image sizes than it was trained on.
    trained = info.input_shape
    if trained is None or not request.builtin_model:
        return
    same = math.prod(shape) == math.prod(trained) and isinstance(request.config.model, Mlp)
    if shape != trained and not same:
        raise file.error(
            f"its rows have the shape {list(shape)}, but the training rows have {list(trained)}"
        )


def _preparer(x: NDArray[Any], request: Request) -> Callable[[torch.Tensor], torch.Tensor]:
    if x.dtype.kind == "i" and not request.builtin_model:
        return torch.Tensor.long  # Token ids and the like.
    if x.ndim == 1:
        return lambda batch: as_floats(batch)[:, None]
    is_image = x.ndim == 4 and (x.dtype == np.uint8 or isinstance(request.config.model, Cnn))
    if is_image and x.shape[3] in (1, 3, 4) and x.shape[1] not in (1, 3, 4):
        return lambda batch: as_floats(batch.permute(0, 3, 1, 2).contiguous())
    return as_floats
