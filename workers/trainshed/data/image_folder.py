"""Images in one folder for each class."""

import json
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from typing import Any

import torch
from PIL import Image

from trainshed.archives import DATA_LIMITS, is_archive, unpack, wrapped_folder
from trainshed.data.array_source import ArraySource, as_floats
from trainshed.data.base import Data, DataInfo
from trainshed.data.cache import cached
from trainshed.data.collation import Collator
from trainshed.data.dataset_source import DatasetSource
from trainshed.data.files import LocalFile
from trainshed.data.images import SUFFIXES, ImageFiles, Size, as_input
from trainshed.data.npy import as_tensor, mapped, write_header
from trainshed.data.predictions import Predictions
from trainshed.data.request import Request
from trainshed.usercode import call_factory
from trainshed_core.config.data import ImageFolder
from trainshed_core.errors import JobError, did_you_mean
from trainshed_core.folders import is_litter

MAX_DECODED_BYTES = 2**31
"""Images that need no transform and take no more than this are decoded once and cached."""
MIXED_SIDE = 224
"""Images of mixed sizes are brought to their median size, with no side longer than this."""

_SPLIT_NAME = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?)|"
    r"(?P<validation>val(?:id(?:ation|ate)?)?|dev|eval(?:uation)?|hold-?out))"
    r"(?:set|data|images)?(?![a-z])"
)

Transform = Callable[[Image.Image], Any]


@dataclass(frozen=True, slots=True)
class _Folder:
    files: ImageFiles
    version: object
    """Changes when any of the files does."""


@dataclass(frozen=True, slots=True)
class _Rows:
    files: ImageFiles
    labels: list[int] | None
    mode: str
    size: Size | None
    transform: Transform | None

    def __len__(self) -> int:
        return len(self.files.names)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        if self.transform:
            inputs = as_input(self.transform(self.files.image(index, self.mode, self.size)))
        else:
            inputs = as_floats(torch.from_numpy(self.files.pixels(index, self.mode, self.size)))
        return (inputs,) if self.labels is None else (inputs, self.labels[index])


def load(request: Request) -> Data:
    config = request.config.data
    assert isinstance(config, ImageFolder)
    keep_depth = request.fitted.get("images", {"keep_depth": True}).get("keep_depth", False)
    folders = request.read(lambda file: _list(file, keep_depth, request.cache_dir))
    first = next(iter(folders))
    mode, size = _format(folders[first], config, request)
    known = request.fitted_info
    classes = known.classes if known else None
    if classes is None and first != "predict":
        classes = _fit_classes(folders[first].files)
    transforms = {"train": _transform(config, "transform")}
    transforms["other"] = _transform(config, "validation_transform") or transforms["train"]

    def source_of(folder: str, split: str) -> ArraySource | DatasetSource:
        files = folders[folder].files
        labels = None if split == "predict" else _labels(files, classes or ())
        rows = _Rows(files, labels, mode, size, transforms.get(split, transforms["other"]))
        return _batch_source(rows, folders[folder], request)

    sources = {split: source_of(split, split) for split in folders}
    if "train" in sources and (held := request.hold_out(sources["train"].rows)):
        sources["train"] = sources["train"].select(held[0])
        sources["validation"] = source_of("train", "validation").select(held[1])
    info = DataInfo(_input_shape(sources[first]), len(classes) if classes else None, classes)
    predictions = Predictions(keys=lambda: {"file": folders["predict"].files.names})
    images = {"mode": mode, "size": size and [*size], "keep_depth": keep_depth}
    return request.data(sources, info, predictions, images=images)


def _list(source: LocalFile, keep_depth: bool, cache_dir: Path) -> _Folder:
    root = source.path
    if root.is_file() and root.suffix.lower() in SUFFIXES and source.field == "data.predict":
        root, found = root.parent, [(root.name, root.stat().st_size, root.stat().st_mtime_ns)]
    else:
        if root.is_file():
            if not is_archive(root):
                raise source.error("give a folder of images, or a zip or tar of one")
            root = unpack(source, DATA_LIMITS, cache_dir)
        root = _unwrapped(root, labelled=source.field != "data.predict")
        found = sorted(_walk(str(root), "", {root.resolve()}))
    if not found:
        raise source.error(f"it holds no images, which are files ending in {' '.join(SUFFIXES)}")
    files = ImageFiles(source, str(root), [name for name, _, _ in found], keep_depth)
    return _Folder(files, (root, found))


def _unwrapped(folder: Path, labelled: bool) -> Path:
    """The folder that wraps the classes' folders is no class, but a lone one of images is."""
    while inner := wrapped_folder(folder, _is_image):
        if labelled and not any(e.is_dir() and not is_litter(e.name) for e in inner.iterdir()):
            break
        folder = inner
    return folder


def _is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not is_litter(name)


def _walk(folder: str, prefix: str, above: set[Path]) -> Iterator[tuple[str, int, int]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                real = Path(entry.path).resolve()
                if not is_litter(entry.name) and real not in above:
                    yield from _walk(entry.path, f"{prefix}{entry.name}/", {*above, real})
            elif _is_image(entry.name) and entry.is_file():
                status = entry.stat()
                yield prefix + entry.name, status.st_size, status.st_mtime_ns


def _fit_classes(files: ImageFiles) -> tuple[str, ...]:
    names = sorted({name.partition("/")[0] for name in files.names if "/" in name})
    if len(names) < 2:
        raise files.source.error(
            "it needs one folder of images for each class, and at least two classes"
        )
    if _are_splits(names, files.names):
        raise files.source.error(
            f"its folders ({', '.join(names)}) are splits, not classes; give each split by itself"
        )
    return tuple(names)


def _are_splits(folders: list[str], paths: list[str]) -> bool:
    """Whether two are named for different splits. `train station` must hold folders to count."""
    nested = {path.partition("/")[0] for path in paths if path.count("/") > 1}
    splits = set()
    for folder in folders:
        find = _SPLIT_NAME.search if folder in nested else _SPLIT_NAME.fullmatch
        if found := find(folder.lower()):
            splits.add(found.lastgroup)
    return len(splits) > 1


def _labels(files: ImageFiles, classes: tuple[str, ...]) -> list[int]:
    indices, labels = {name: index for index, name in enumerate(classes)}, []
    for name in files.names:
        folder, slash, _ = name.partition("/")
        if not slash:
            raise files.source.error(f"{name} lies in no class's folder; move or remove it")
        if folder not in indices:
            raise files.source.error(
                f'the folder "{folder}" is not a class of the training images'
                f"{did_you_mean(folder, classes)}"
            )
        labels.append(indices[folder])
    return labels


def _format(folder: _Folder, config: ImageFolder, request: Request) -> tuple[str, Size | None]:
    """The mode and size that all images are brought to: as configured, as fitted, or as found."""
    if (found := request.fitted.get("images")) is None:
        match request.fitted.get("input_shape"):
            case [1 | 3 as channels, height, width]:  # The model was trained on arrays.
                found = {"mode": "L" if channels == 1 else "RGB", "size": [height, width]}
            case _:
                found = _survey(folder, request.cache_dir)
                if config.transform is not None:  # Sizes are then the transform's business.
                    found["size"] = None
    size = (config.size,) * 2 if isinstance(config.size, int) else config.size or found["size"]
    mode = {"auto": found["mode"], "gray": "L", "rgb": "RGB"}[config.mode]
    return mode, size and (size[0], size[1])


def _survey(folder: _Folder, cache_dir: Path) -> dict[str, Any]:
    def fill(entry: Path) -> None:
        headers = map(folder.files.survey, range(len(folder.files.names)))
        heights, widths, grays, deep = zip(*headers, strict=True)
        size = [median_low(heights), median_low(widths)]
        if len({*heights}) + len({*widths}) > 2 and max(size) > MIXED_SIDE:
            size = [max(1, round(side * MIXED_SIDE / max(size))) for side in size]
        found = {"mode": "L" if all(grays) else "RGB", "size": size, "deep": any(deep)}
        (entry / "found.json").write_text(json.dumps(found))

    entry = cached(cache_dir, "survey", folder.version, fill)
    return dict(json.loads((entry / "found.json").read_text()))


def _transform(config: ImageFolder, name: str) -> Transform | None:
    if (component := getattr(config, name)) is None:
        return None
    transform: Transform = call_factory(component, f"data.{name}")
    if not callable(transform):
        raise JobError(f"data.{name}.factory: it must return a callable that takes a PIL image")
    return transform


def _batch_source(rows: _Rows, folder: _Folder, request: Request) -> ArraySource | DatasetSource:
    shape = (len(rows), len(rows.mode), *(rows.size or ()))
    values = torch.Size(shape).numel()
    as_array = not rows.transform and rows.size and values <= MAX_DECODED_BYTES
    deep = as_array and rows.files.keep_depth and _survey(folder, request.cache_dir)["deep"]
    if not as_array or (deep and 4 * values > MAX_DECODED_BYTES):
        remedy = "set `data.size`, or have the transform return tensors of one size"
        return DatasetSource(rows, Collator(remedy=remedy), request.source.workers)

    def decode(start: int) -> bytes:
        indices = range(start, min(start + 16, len(rows)))
        images = [rows.files.pixels(index, rows.mode, rows.size) for index in indices]
        if deep:
            images = [as_floats(torch.from_numpy(image)).numpy() for image in images]
        return b"".join(image.tobytes() for image in images)

    def fill(entry: Path) -> None:
        # The node's other ranks wait for this, so their cores are free.
        devices = request.config.devices
        threads = min(devices.count * devices.cpus_per_device, os.cpu_count() or 1)
        with (entry / "x.npy").open("wb") as file, ThreadPoolExecutor(threads) as pool:
            write_header(file, "f4" if deep else "u1", shape)
            file.writelines(pool.map(decode, range(0, len(rows), 16)))

    entry = cached(request.cache_dir, "images", (folder.version, shape, deep), fill)
    labels = None if rows.labels is None else torch.tensor(rows.labels)
    return ArraySource((as_tensor(mapped(entry / "x.npy")),), labels, as_floats)


def _input_shape(source: ArraySource | DatasetSource) -> tuple[int, ...] | None:
    args = source.inputs if isinstance(source, ArraySource) else source.batch([0]).args
    return tuple(args[0].shape[1:]) if args and isinstance(args[0], torch.Tensor) else None
