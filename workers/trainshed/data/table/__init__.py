"""CSV, TSV and Parquet files. Each is parsed once for each node, into arrays in the cache."""

from pathlib import Path

import msgspec
import numpy as np

from trainshed.data.array_source import ArraySource
from trainshed.data.base import Data, DataInfo
from trainshed.data.cache import cached, fingerprint
from trainshed.data.files import LocalFile
from trainshed.data.npy import as_tensor, mapped
from trainshed.data.predictions import Predictions
from trainshed.data.request import Request
from trainshed.data.table.fitted import Categories, Fitted, Numbers
from trainshed.data.table.names import key, listed, quoted
from trainshed_core.config.data import Table
from trainshed_core.errors import JobError


def load(request: Request) -> Data:
    config = request.config.data
    assert isinstance(config, Table)
    targets = [config.target] if isinstance(config.target, str) else config.target or []
    fitted = _given(request, config, targets)
    targets = targets or [each.name for each in (fitted.targets if fitted else [])]
    sources, folders = {}, {}
    for split, file in request.read(lambda file: file).items():
        if fitted is None and (split != "train" or not targets):
            raise JobError(
                "data: nothing says how this table's columns become the model's inputs. Use "
                "`init_from` a job that trained on a table, or give `data.train` and `data.target`"
            )
        folder = _encoded(file, [] if split == "predict" else targets, fitted, request)
        folders[split] = folder
        fitted = fitted or msgspec.json.decode((folder / "fitted.json").read_bytes(), type=Fitted)
        arrays = {path.stem: as_tensor(mapped(path)) for path in folder.glob("*.npy")}
        inputs = (arrays["numbers"], arrays["places"])
        sources[split] = ArraySource(inputs, arrays.get("y"), fitted.expand)
    assert fitted is not None
    if fitted.ids and request.config.operation == "training":
        print(
            f"data.train: left out as ids: {listed(fitted.ids)}. To train on such a column, "
            "rename it; to leave it out without this note, list it in `data.drop`"
        )
    info = _describe(fitted)

    def ids() -> dict[str, list[str]]:
        text = (folders["predict"] / "ids.json").read_bytes()
        return msgspec.json.decode(text, type=dict[str, list[str]])

    names = [each.name for each in fitted.targets]
    return request.data(
        request.with_held_out(sources),
        info,
        Predictions(info.classes, names, info.target_scaling, ids),
        table=msgspec.json.decode(msgspec.json.encode(fitted)),
    )


def _given(request: Request, config: Table, targets: list[str]) -> Fitted | None:
    if "table" not in request.fitted:
        return None
    fitted = msgspec.convert(request.fitted["table"], Fitted)
    retargeted = list(map(key, targets)) != [key(each.name) for each in fitted.targets]
    if retargeted and request.config.operation == "training":
        return None
    if targets and len(targets) != len(fitted.targets):
        raise JobError(f"data.target: the model predicts {len(fitted.targets)} columns")
    inputs = {key(each.name): each for each in fitted.features}
    for field, unfit in (("drop", Numbers | Categories), ("categorical", Numbers)):
        for name in getattr(config, field):
            if isinstance(found := inputs.get(key(name)), unfit):
                raise JobError(
                    f"data.{field}: the model was trained on {quoted(name)} as "
                    f"{type(found).__name__.lower()}; to change that, fork with `weights_only`"
                )
    return fitted


def _encoded(file: LocalFile, targets: list[str], fitted: Fitted | None, request: Request) -> Path:
    job = request.config
    config = job.data
    assert isinstance(config, Table)
    file.expect_file("a CSV, TSV or Parquet file")

    def fill(folder: Path) -> None:
        # Importing Arrow starts a thread, so the process that forks attempts must not do it.
        from trainshed.data.table.encoding import Encoder
        from trainshed.data.table.reading import read_sheet

        wanted = targets or [each.name for each in (fitted.features if fitted else [])]
        encoder = Encoder(read_sheet(file, wanted, config), targets, config)
        used = fitted or encoder.fit(request)
        for name, array in encoder.encode(used).items():
            np.save(folder / name, array)
        (folder / "fitted.json").write_bytes(msgspec.json.encode(used))
        if not targets:
            (folder / "ids.json").write_bytes(msgspec.json.encode(encoder.ids(used)))

    options = config.model_dump(exclude={"train", "validation", "predict", "shuffle", "workers"})
    # All of the job that fitting looks at; a sweep over anything else shares the entry.
    split_seed = request.split_seed if config.validation_fraction else None
    fitting = (request.loss, [each.type for each in job.evaluators], split_seed)
    depends_on = (fingerprint(file.path), targets, options, fitted or fitting)
    return cached(request.cache_dir, "table", depends_on, fill)


def _describe(fitted: Fitted) -> DataInfo:
    shape, target = (fitted.offsets[-1],), fitted.targets[0]
    if isinstance(target, Categories):
        return DataInfo(shape, len(target.names), tuple(target.names))
    numbers = [each for each in fitted.targets if isinstance(each, Numbers)]
    scaling = tuple(each.mean for each in numbers), tuple(each.deviation for each in numbers)
    return DataInfo(shape, len(numbers), None, scaling)
