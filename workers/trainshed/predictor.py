"""`trainshed.load`: a downloaded built-in model that predicts in the caller's own process.

Rows in memory are written to a temporary file and read as an inference job reads them, so there is
no second copy of the preprocessing that could give other answers.
"""

import json
import math
import os
import shutil
from collections.abc import Mapping, Sequence, Sized
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import torch
from PIL import Image, ImageOps
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import nn

from trainshed.components.models import RECIPE, build_model
from trainshed.data.base import Batch, BatchingSpec, DataInfo
from trainshed.data.images import SUFFIXES
from trainshed.data.load import load_data
from trainshed.task import Task
from trainshed.task.resolver import TaskResolver
from trainshed.training.precision import Precision
from trainshed_core.config import JobConfig
from trainshed_core.errors import JobError
from trainshed_core.protocol import MODEL_FILE

_BATCHES = BatchingSpec(256, None, 0, 1, shuffle=False, seed=0, device=torch.device("cpu"))
_FILE_KEYS = ("train", "validation", "validation_fraction", "predict")


class Predictor:
    """A built-in model on the CPU, with the preprocessing and the task that it was trained with."""

    module: nn.Module
    """The network, in eval mode. It takes inputs that are already preprocessed."""
    task: Task

    def __init__(self, path: str | os.PathLike[str], config: Mapping[str, Any] | None) -> None:
        file = Path(path, MODEL_FILE) if Path(path).is_dir() else Path(path)
        self._fitted = _read_fitted(file)
        self._recipe = _recipe(file, self._fitted, config)
        self._shape = tuple(self._fitted["input_shape"])
        classes = self._fitted["classes"]
        info = DataInfo(self._shape, self._fitted["outputs"], classes and tuple(classes))
        job = self._job("npz", file)
        with torch.random.fork_rng(devices=[]):  # The first weights are random.
            self.module = build_model(job, info).eval().requires_grad_(False)
        try:
            self.module.load_state_dict(load_file(file))
        except RuntimeError as error:
            raise JobError(
                f"{file}: its weights are not those of the config's model: {error}"
            ) from None
        inputs = torch.zeros(1, *self._shape)
        tasks = TaskResolver(job, self.module, info, before=self._fitted)
        self.task = tasks.resolve(self.module(inputs), Batch((inputs,), {}, None, 1))

    def predict(self, rows: Any) -> Any:
        """The columns of an inference job's `predictions.csv`, as a dict of NumPy arrays.

        `rows` is a file, a DataFrame, an Arrow table, a mapping of columns, a list of rows or
        images, or an array. A DataFrame gives a DataFrame with the same index. One row or image by
        itself gives a dict of plain values.
        """
        with TemporaryDirectory(prefix="trainshed-") as scratch:
            kind, file, is_one_row = self._as_file(rows, Path(scratch))
            columns = self._predict(kind, file, Path(scratch))
        if not _is_path(rows):
            columns.pop("file", None)
        if is_one_row:
            return {name: values.tolist()[0] for name, values in columns.items()}
        if hasattr(rows, "iloc"):
            return import_module("pandas").DataFrame(columns, index=rows.index)
        return columns

    @torch.no_grad()
    def _predict(self, kind: str, file: Path, cache_dir: Path) -> dict[str, Any]:
        job = self._job(kind, file)
        data = load_data(job, self._fitted, cache_dir)
        assert data.predict is not None
        with Precision(job, _BATCHES.device).autocast():
            outputs = [
                self.module(*batch.args)
                for local in data.predict.local_batches(_BATCHES, epoch=0)
                for batch in local.batches
            ]
        keys = {name: np.array(cells, object) for name, cells in data.predictions.keys().items()}
        return keys | dict(data.predictions.columns(torch.cat(outputs), self.task))

    def _job(self, kind: str, file: Path) -> JobConfig:
        """The inference job for this file."""
        trained_on = self._recipe["data"]
        options = trained_on if trained_on["type"] == kind else {}
        data = {key: value for key, value in options.items() if key not in _FILE_KEYS}
        data |= {"type": kind, "predict": str(file)}
        return JobConfig.model_validate(self._recipe | {"operation": "inference", "data": data})

    def _as_file(self, rows: Any, scratch: Path) -> tuple[str, Path, bool]:
        """The type of data, its file, and whether `rows` is one row rather than a list of them."""
        if _is_path(rows):
            return self._kind_of(Path(rows)), Path(rows), False
        if isinstance(rows, Sequence) and not rows:
            raise JobError("predict: there are no rows")
        if "table" in self._fitted:
            names = [feature["name"] for feature in self._fitted["table"]["features"]]
            columns, is_one_row = _as_columns(rows, names)
            return "table", _write_table(columns, scratch / "rows.parquet"), is_one_row
        images = [rows] if isinstance(rows, Image.Image) else rows
        if isinstance(images, Sequence) and (
            _is_path(images[0]) or isinstance(images[0], Image.Image)
        ):
            return "image_folder", _write_images(images, scratch / "images"), images is not rows
        if isinstance(rows, Mapping):
            raise JobError("predict: the model was not trained on named columns; give an array")
        array = _as_array(rows)
        is_one_row = array.ndim <= len(self._shape) and array.size == math.prod(self._shape)
        array = array[None] if is_one_row else array
        if (1, *array.shape[1:]) == self._shape:  # Gray images without an axis for their channel.
            array = array[:, None]
        np.savez(scratch / "rows.npz", x=array)
        return "npz", scratch / "rows.npz", is_one_row

    def _kind_of(self, file: Path) -> str:
        if file.suffix.lower() == ".npz":
            return "npz"
        if file.is_dir() or file.suffix.lower() in SUFFIXES:
            return "image_folder"
        trained_on: str = self._recipe["data"]["type"]
        return "npz" if trained_on == "python" else trained_on


def _read_fitted(file: Path) -> dict[str, Any]:
    try:
        with safe_open(file, "pt") as opened:
            fitted: dict[str, Any] = json.loads((opened.metadata() or {})["trainshed.fitted"])
    except (SafetensorError, KeyError, ValueError):
        raise JobError(
            f"{file}: this is not a model that Trainshed stored; give the file that "
            "`trainshed download JOB` writes"
        ) from None
    return fitted


def _recipe(file: Path, fitted: dict[str, Any], config: Mapping[str, Any] | None) -> dict[str, Any]:
    """The parts of a config that rebuild the model and its inputs."""
    recipe = config or fitted.get(RECIPE)
    if recipe is None and "task" not in fitted:
        raise JobError(
            f"{file}: it does not say what its layers are, as models of version 0.1.0 do not. Pass "
            "its job's config: trainshed.load(path, client.job(JOB).config)"
        )
    if not recipe or not recipe.get("model") or recipe["model"]["type"] == "python":
        raise JobError(
            f"{file}: its model is your own code, so build that and call "
            "safetensors.torch.load_model(model, path)"
        )
    data = recipe["data"]
    if config is None and (data.get("transform") or data.get("validation_transform")):
        raise JobError(  # A file from someone else must not choose what is imported and called.
            f"{file}: its images go through a `transform` of your own. Make that importable, and "
            "pass the job's config: trainshed.load(path, client.job(JOB).config)"
        )
    return {
        key: recipe[key] for key in ("model", "data", "loss", "task", "precision") if key in recipe
    }


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _as_array(rows: Any) -> np.ndarray[Any, Any]:
    try:
        array = np.asarray(rows.detach().cpu() if isinstance(rows, torch.Tensor) else rows)
    except ValueError:
        raise JobError("predict: the rows differ in length") from None
    if array.dtype.kind not in "biuf":
        raise JobError(
            f"predict: the model takes an array of numbers, and this holds {array.dtype}"
        )
    return array


def _as_columns(rows: Any, names: list[str]) -> tuple[dict[Any, Any], bool]:
    """The cells by column, and whether they are one row. Unnamed ones are in the order `names`."""
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return dict(zip(rows.column_names, rows.columns, strict=True)), False
    if hasattr(rows, "items"):  # A mapping, a DataFrame, or one row of one.
        columns = dict(rows.items())
        is_one_row = all(np.ndim(cells) == 0 for cells in columns.values())
        return {k: [v] for k, v in columns.items()} if is_one_row else columns, is_one_row
    rows = rows.tolist() if hasattr(rows, "tolist") else list(rows)
    if all(isinstance(row, Mapping) for row in rows):
        keys = dict.fromkeys(key for row in rows for key in row)
        return {key: [row.get(key) for row in rows] for key in keys}, False
    is_one_row = not isinstance(rows[0], list | tuple | np.ndarray)
    rows = [rows] if is_one_row else rows
    if any(len(row) != len(names) for row in rows):
        raise JobError(
            f"predict: a row without names needs {len(names)} values, in the order "
            f"{', '.join(names)}; or give each row as a mapping"
        )
    return dict(zip(names, zip(*rows, strict=True), strict=True)), is_one_row


def _write_table(columns: dict[Any, Any], file: Path) -> Path:
    if len({len(cells) if isinstance(cells, Sized) else None for cells in columns.values()}) > 1:
        raise JobError("predict: the columns differ in length")
    arrays = {}
    for name, cells in columns.items():
        try:
            arrays[str(name)] = pa.array(cells, from_pandas=True)
        except pa.ArrowException:  # Numbers among text, which a CSV file would hold as text too.
            arrays[str(name)] = pa.array([None if c is None else str(c) for c in cells])
    pyarrow.parquet.write_table(pa.table(arrays), file)
    return file


def _write_images(images: Sequence[Any], folder: Path) -> Path:
    """Under names that sort as the images are ordered."""
    folder.mkdir()
    for index, image in enumerate(images):
        name = f"{index:09}"
        if not _is_path(image):
            suffix = ".png" if image.mode == "P" else ".tif"  # Both lose nothing.
            ImageOps.exif_transpose(image).save(folder / f"{name}{suffix}")
        elif Path(image).suffix.lower() in SUFFIXES:
            shutil.copyfile(image, folder / f"{name}-{Path(image).name}")
        else:
            raise JobError(
                f"predict: {image} is no image; its name must end in {' '.join(SUFFIXES)}"
            )
    return folder
