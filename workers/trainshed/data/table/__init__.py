"""CSV, TSV, JSON Lines and Parquet. Each file is parsed once a node, into arrays in the cache."""

from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from trainshed.data.array_source import ArraySource
from trainshed.data.base import Data, DataInfo
from trainshed.data.cache import cached, fingerprint
from trainshed.data.files import MAX_DATA_BYTES, LocalFile
from trainshed.data.npy import as_tensor, mapped
from trainshed.data.predictions import Predictions
from trainshed.data.ranks import note
from trainshed.data.request import Request
from trainshed.data.table.categories import are_booleans
from trainshed.data.table.encoding import encode, id_columns
from trainshed.data.table.fitted import Categories, Dates, Feature, Fitted, Numbers
from trainshed.data.table.fitting import Fitter
from trainshed.data.table.names import key, listed, quoted
from trainshed.data.table.numbers import NumberReader
from trainshed.data.table.reading import read_sheet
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
        if split == "train" and request.config.operation == "training":
            _note_types(fitted, file)
        for text in msgspec.json.decode((folder / "notes.json").read_bytes(), type=list[str]):
            note(f"{file.where}: {text}")
        arrays = {path.stem: as_tensor(mapped(path)) for path in folder.glob("*.npy")}
        inputs = (arrays["numbers"], arrays["places"])
        sources[split] = ArraySource(inputs, arrays.get("y"), fitted.expand)
    assert fitted is not None
    info = _describe(fitted)

    def ids() -> dict[str, list[str]]:
        text = (folders["predict"] / "ids.json").read_bytes()
        return msgspec.json.decode(text, type=dict[str, list[str]])

    names = [each.name for each in fitted.targets]
    return request.data(
        request.with_held_out(sources),
        info,
        Predictions(names, info.target_scaling, ids),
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
    kinds = {"drop": None, "categorical": Categories, "numeric": Numbers, "dates": Dates}
    for field, kind in kinds.items():
        for name in getattr(config, field):
            if (found := inputs.get(key(name))) and type(found) is not kind:
                raise JobError(
                    f"data.{field}: the model was trained on {quoted(name)} as "
                    f"{type(found).__name__.lower()}; to change that, fork with `weights_only`"
                )
    return fitted


def _encoded(file: LocalFile, targets: list[str], fitted: Fitted | None, request: Request) -> Path:
    """The cache's folder with the file's arrays, what was fitted, and the notes on it."""
    job = request.config
    config = job.data
    assert isinstance(config, Table)
    file.expect_file("a CSV, TSV, JSON Lines or Parquet file")

    def fill(folder: Path) -> None:
        with TemporaryDirectory(dir=folder) as scratch:
            wanted = targets or [each.name for each in (fitted.features if fitted else [])]
            absent = [each.name for each in fitted.targets] if fitted and not targets else []
            sheet = read_sheet(file, wanted, absent, config, Path(scratch))
            width = len(fitted.features) if fitted else len(sheet.names) - len(config.drop)
            file.expect_room(8 * sheet.rows * max(width, 1), MAX_DATA_BYTES, folder)
            reader = NumberReader(config)
            used = fitted or Fitter(sheet, reader, targets, config, request).fit()
            notes = encode(sheet, reader, used, targets, config, folder)
            ids = {} if targets else id_columns(sheet, used)
        for name, value in (("fitted", used), ("notes", notes), ("ids", ids)):
            (folder / f"{name}.json").write_bytes(msgspec.json.encode(value))

    unused = {"train", "validation", "predict", "shuffle", "workers", "drop_last"}
    options = config.model_dump(exclude=unused)
    # All of the job that fitting looks at; a sweep over anything else shares the entry.
    split_seed = request.split_seed if config.validation_fraction else None
    evaluators = [each.type for each in job.evaluators]
    fitting = (request.loss, evaluators, request.builtin_model, split_seed)
    depends_on = (fingerprint(file.path), targets, options, fitted or fitting)
    return cached(request.cache_dir, "table", depends_on, fill)


def _note_types(fitted: Fitted, file: LocalFile) -> None:
    names: dict[str, list[str]] = {}
    for each in fitted.features:
        names.setdefault(_type_of(each), []).append(each.name)
    types = "; ".join(f"{kind}: {listed(same)}" for kind, same in names.items())
    note(f"{file.where}: {types}")
    if fitted.ids:
        note(
            f"{file.where}: left out as ids: {listed(fitted.ids)}. To train on such a column, list "
            "it in `data.numeric`; to leave it out without this note, list it in `data.drop`"
        )
    if fitted.constants:
        note(f"{file.where}: left out, as all rows have the same cell: {listed(fitted.constants)}")


def _type_of(feature: Feature) -> str:
    if isinstance(feature, Numbers):
        return "percentages" if feature.spelling == "percent" else "numbers"
    if isinstance(feature, Dates):
        orders = {"dmy": "dates, day first", "mdy": "dates, month first"}
        return orders.get(feature.order or "", "dates")
    return "booleans" if are_booleans(feature.names) else "categories"


def _describe(fitted: Fitted) -> DataInfo:
    shape, target = (fitted.offsets[-1],), fitted.targets[0]
    if isinstance(target, Categories):
        return DataInfo(shape, len(target.names), tuple(target.names))
    numbers = [each for each in fitted.targets if isinstance(each, Numbers)]
    scaling = tuple(each.mean for each in numbers), tuple(each.deviation for each in numbers)
    return DataInfo(shape, len(numbers), None, scaling)
