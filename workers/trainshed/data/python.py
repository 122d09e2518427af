"""Rows from the job's own code."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from trainshed.data.array_source import ArraySource, as_floats
from trainshed.data.base import Batch, BatchingSpec, Data, DataInfo
from trainshed.data.collation import Collator
from trainshed.data.dataset_source import DatasetSource
from trainshed.data.files import locate
from trainshed.data.npy import check_finite
from trainshed.data.predictions import Predictions
from trainshed.data.ranks import gather
from trainshed.data.request import Request
from trainshed.data.stream_source import StreamSource
from trainshed.data.targets import Targets, check_labels, describe
from trainshed.usercode import call_factory
from trainshed_core.config.data import PythonData
from trainshed_core.errors import JobError, did_you_mean

SAMPLE_ROWS = 10_000
"""How far a stream is read to count its classes for a built-in model."""

_READ_ROWS = 250
_SPLITS = ("train", "validation", "predict")
_KEYS = (*_SPLITS, "collate", "classes")
_NEEDED_BY = {"training": "train", "evaluation": "validation", "inference": "predict"}

AnySource = ArraySource | DatasetSource | StreamSource


def load(request: Request) -> Data:
    made = _call_factory(request)
    sources = {
        split: _batch_source(made[split], split, made.get("collate"), request)
        for split in _SPLITS
        if made.get(split) is not None and split in request.splits
    }
    if "train" in sources and isinstance(sources["train"], StreamSource):
        _check_stream(request)
    if request.source.validation_fraction is not None and "validation" in sources:
        raise JobError("data.validation_fraction: the factory returns `validation`; keep only one")
    sized = {
        split: source for split, source in sources.items() if not isinstance(source, StreamSource)
    }
    with_held_out = sources | request.with_held_out(sized)
    if (needed := _NEEDED_BY[request.config.operation]) not in with_held_out:
        raise JobError(
            f"data.factory: for {request.config.operation} it must return a dataset, "
            f"or a mapping with `{needed}`"
        )
    info = request.fitted_info
    if info is None:
        first = _first_batch(next(iter(sources.values())), request)
        names = made.get("classes") or getattr(made.get("train"), "classes", None)
        info = _describe(sources, first, names, request)
    _check_arrays(sources, info, request)
    return request.data(with_held_out, info, Predictions(), may_shard=_may_shard(request))


def _call_factory(request: Request) -> Mapping[str, Any]:
    config = request.config.data
    assert isinstance(config, PythonData)
    files = {
        split: str(locate(file, f"data.{split}", request.cache_dir).path)
        for split in _SPLITS
        if (file := getattr(config, split)) is not None
    }
    made = call_factory(config.model_copy(update={"args": config.args | files}), "data")
    if not isinstance(made, Mapping):
        held_out = request.config.operation == "evaluation" and config.validation_fraction
        return {"train" if held_out else _NEEDED_BY[request.config.operation]: made}
    for key in made:
        if key not in _KEYS:
            raise JobError(
                f'data.factory: it returns the key "{key}", but the keys are {", ".join(_KEYS)}'
                f"{did_you_mean(str(key), _KEYS)}"
            )
    return made


def _batch_source(dataset: Any, split: str, collate: Any, request: Request) -> AnySource:
    field, workers = f"data.factory's `{split}`", request.source.workers
    prepare = _as_float_batch if request.builtin_model else None
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, DataLoader):
        raise JobError(f"{field} is a DataLoader; return its dataset, and the job makes batches")
    if isinstance(dataset, tuple) and all(isinstance(part, torch.Tensor) for part in dataset):
        raise JobError(f"{field} is a tuple of tensors; return TensorDataset(*tensors)")
    if isinstance(dataset, IterableDataset) or (isinstance(dataset, Iterable) and not indexed):
        if isinstance(dataset, Iterator) and not isinstance(dataset, IterableDataset):
            raise JobError(f"{field} can be read only once; wrap it in an IterableDataset")
        config = request.source
        assert isinstance(config, PythonData)
        # Shards would lose the order of predictions, and the place at a change of device count.
        elastic = request.config.devices.min_count not in (None, request.config.devices.count)
        may_shard = _may_shard(request) and split != "predict" and not elastic
        collator = Collator(collate, prepare)
        return StreamSource(dataset, collator, field, workers, config.sharded, may_shard)
    if not indexed or isinstance(dataset, str):
        raise JobError(
            f"{field} is of type {type(dataset).__name__}; it must be a Dataset, with `__len__` "
            "and `__getitem__`, or an IterableDataset"
        )
    if len(dataset) == 0:
        raise JobError(f"{field} is empty: it has no rows")
    if collate is None and (source := _array_source(dataset)):
        return replace(source, prepare=prepare if len(source.inputs) == 1 else None)
    return DatasetSource(dataset, Collator(collate, prepare), workers)


def _may_shard(request: Request) -> bool:
    """A job of version 0.1.0 counts its place in the whole stream, and so do its forks."""
    return bool(request.fitted.get("may_shard", request.fitted_info is None))


def _as_float_batch(inputs: Any) -> Any:
    if not isinstance(inputs, torch.Tensor):
        return inputs
    return as_floats(inputs[:, None] if inputs.ndim == 1 else inputs)


def _array_source(dataset: Any) -> ArraySource | None:
    """The quick source, for just these classes: a subclass may change its rows."""
    if type(dataset) is Subset and (whole := _array_source(dataset.dataset)):
        indices = torch.as_tensor(dataset.indices, dtype=torch.int64)
        if (beyond := indices[(indices < -whole.rows) | (indices >= whole.rows)]).numel():
            raise JobError(
                f"data.factory: a Subset has the index {beyond[0].item()}, and its dataset has "
                f"only {whole.rows:,} rows; correct its indices"
            )
        return whole.select(indices % whole.rows)
    if type(dataset) is not TensorDataset:
        return None
    tensors = tuple(tensor.detach() for tensor in dataset.tensors)
    if any(tensor.layout != torch.strided or not tensor.is_cpu for tensor in tensors):
        return None
    return (
        ArraySource(tensors, None) if len(tensors) == 1 else ArraySource(tensors[:-1], tensors[-1])
    )


def _check_stream(request: Request) -> None:
    if request.config.operation == "training" and request.config.iterations is None:
        raise JobError("iterations: a stream has no known length, so the job needs `iterations`")
    if request.source.validation_fraction is not None:
        raise JobError(
            "data.validation_fraction: a stream cannot be split; have the factory return "
            "`validation` too"
        )


def _first_batch(source: AnySource, request: Request) -> Batch:
    """Starting a stream may take long, so it is done only for a model that must be sized."""
    if isinstance(source, StreamSource) and not request.builtin_model:
        return Batch((), {}, None, 0)
    if (first := _without_loaders(source).first_batch(_spec(1, request))) is None:
        raise JobError("data.factory: its stream has no rows")
    return first


def _without_loaders(source: AnySource) -> AnySource:
    return replace(source, workers=0) if isinstance(source, DatasetSource) else source


def _describe(
    sources: dict[str, AnySource], first: Batch, names: Any, request: Request
) -> DataInfo:
    """Reading rows may be slow, so only a built-in model has all their labels read."""
    source, validation = next(iter(sources.values())), sources.get("validation")
    inputs = first.args[0] if len(first.args) == 1 else None
    shape = tuple(inputs.shape[1:]) if isinstance(inputs, torch.Tensor) else None
    if isinstance(names, list | tuple) and names:
        return DataInfo(shape, len(names), tuple(map(str, names)))
    if not isinstance(first.target, torch.Tensor) or first.target.ndim == 0:
        return DataInfo(shape, None, None)
    if (own := _own_targets(source)) is not None:
        values = own
    elif first.target.is_floating_point() and request.task != "classification":
        values = first.target
    elif request.builtin_model:
        values = _read_targets(source, request)
    else:
        return DataInfo(shape, None, None)
    targets = _targets(values, "data.factory")
    more = _own_targets(validation)
    outputs, classes = describe(targets, [] if more is None else [_targets(more, "")], request)
    if classes is not None and classes[0] == "0":
        check_labels(targets, len(classes), request)
    return DataInfo(shape, outputs, classes)


def _own_targets(source: AnySource | None) -> torch.Tensor | None:
    """All of a source's targets, where they lie in a tensor. A subset's others do not count."""
    if not isinstance(source, ArraySource) or source.target is None:
        return None
    return source.target if source.subset is None else source.target[source.subset]


def _read_targets(source: AnySource, request: Request) -> torch.Tensor:
    """All of a dataset's, or the first of every rank's stream, since those may differ."""
    if not isinstance(source, StreamSource):
        local_batches = _without_loaders(source).local_batches(_spec(_READ_ROWS, request), epoch=0)
        return torch.cat([local.batches[0].target for local in local_batches])
    own = [batch.target for batch in source.sample(SAMPLE_ROWS, _READ_ROWS, request.config.seed)]
    return torch.cat([target for targets in gather(own) for target in targets])


def _spec(size: int, request: Request) -> BatchingSpec:
    return BatchingSpec(size, None, 0, 1, False, request.config.seed, torch.device("cpu"))


def _targets(values: torch.Tensor, where: str) -> Targets:
    return Targets(
        values.numpy() if values.dtype != torch.bfloat16 else values.float().numpy(), where
    )


def _check_arrays(sources: dict[str, AnySource], info: DataInfo, request: Request) -> None:
    """A model of the job's own may expect NaN, or have outputs for more classes."""
    for split, source in sources.items():
        if not request.builtin_model or not isinstance(source, ArraySource):
            continue
        where = f"data.factory's `{split}`"
        check_finite(_targets(source.inputs[0], where).values, f"{where}: the inputs")
        if split != "predict" and (own := _own_targets(source)) is not None:
            targets = _targets(own, where)
            check_finite(targets.values, f"{where}: the targets")
            if info.classes is not None and info.classes[0] != "-1":
                check_labels(targets, len(info.classes), request)
