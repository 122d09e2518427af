"""Where a job's rows come from."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    field_validator,
    model_validator,
)

from trainshed_core.config.base import File, Python, Section
from trainshed_core.config.problems import ConfigError

Column = Annotated[str, Field(min_length=1, max_length=1000, coerce_numbers_to_str=True)]
Columns = Annotated[list[Column], Field(max_length=100_000)]
Cell = Annotated[str, Field(max_length=200, coerce_numbers_to_str=True)]
Side = Annotated[int, Field(ge=1, le=16_384)]
Task = Literal["auto", "classification", "regression"]
SERIAL_DATES = "serial"
"""The format of dates as a spreadsheet counts them: days since 30 December 1899."""


class Source(Section):
    """What all sources have in common."""

    train: Any = None
    validation: Any = None
    predict: Any = None
    shuffle: bool = True
    """Take the training rows in a new order in each epoch. A stream keeps its own order."""
    drop_last: bool = False
    """Leave out the training rows at an epoch's end that make no whole batch."""
    workers: Annotated[int, Field(ge=0, le=256)] = 0
    """Loader processes for each device. Rows that are already in memory need none and use none."""
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Hold out this share of the training rows for validation, chosen by `seed`."""
    positive_class: Cell | StrictBool | None = None
    """Of two classes, the one that `pos_weight`, F1, recall and thresholds are about."""

    @model_validator(mode="after")
    def _has_one_validation_set(self) -> Self:
        if self.validation is not None and self.validation_fraction is not None:
            raise ValueError("give either `validation` or `validation_fraction`, not both")
        return self

    def check_for(self, operation: str) -> None:
        """Raise if a job of this operation needs a key that is not given."""
        if operation == "training" and self.train is None:
            raise ConfigError.at("data.train", "a training job needs the rows to train on")
        if operation == "inference" and self.predict is None:
            raise ConfigError.at("data.predict", "an inference job needs the rows to predict for")
        held_out = self.train is not None and self.validation_fraction is not None
        if operation == "evaluation" and self.validation is None and not held_out:
            raise ConfigError.at("data.validation", "an evaluation job needs the rows to score")


class Npz(Source):
    """NumPy `.npz` files, each with the inputs in an array `x` and the targets in `y`."""

    type: Literal["npz"]
    train: File | None = None
    """The rows to train on."""
    validation: File | None = None
    """The rows to validate or evaluate on."""
    predict: File | None = None
    """The rows to predict for. It needs no `y`."""
    task: Task = "auto"
    """Whether `y` holds classes or numbers. `auto` goes by the loss, evaluators or `y`'s type."""


class IdxFiles(Section):
    """An images file and its labels file, each gzipped or not."""

    images: File
    """The inputs."""
    labels: File | None = None
    """Default: the file beside `images` that has `labels-idx1` in place of `images-idx3`."""


def idx_labels_beside(images: str) -> list[str]:
    """Where the labels of this images file may lie. Nowhere, unless it is named as MNIST's are."""
    pattern = r"images([-._]idx)3(?=[^/]*$)"
    name, found = re.subn(pattern, r"labels\g<1>1", images.removesuffix(".gz"))
    return [f"{name}.gz", name] if found else []


class Idx(Source):
    """Files in the format of MNIST."""

    type: Literal["idx"]
    train: IdxFiles | File | None = None
    """The rows to train on: `{images, labels}`, or an images file with its labels beside it."""
    validation: IdxFiles | File | None = None
    """The rows to validate or evaluate on."""
    predict: IdxFiles | File | None = None
    """The images to predict for."""


def _is_date_format(form: str) -> str:
    if form == SERIAL_DATES:
        return form
    try:
        datetime.strptime(datetime.now(UTC).strftime(form), form)  # noqa: DTZ007
    except (ValueError, re.error):
        pass
    else:
        if re.search("%[YyGcx]", form):
            return form
    raise ValueError('should be a `strptime` format with a year, such as "%d/%m/%Y", or `serial`')


DateFormat = Annotated[str, Field(max_length=100), AfterValidator(_is_date_format)]


class Table(Source):
    """CSV, TSV, JSON Lines or Parquet files. Column names match whatever their letter case."""

    type: Literal["table"]
    train: File | None = None
    """The rows to train on, and to fit the scaling, categories and class names on."""
    validation: File | None = None
    """The rows to validate or evaluate on."""
    predict: File | None = None
    """The rows to predict for. It needs no target column."""
    target: Column | Annotated[list[Column], Field(min_length=1, max_length=10_000)] | None = None
    """The column to predict, or several columns of numbers. Default: the one of `init_from`."""
    task: Task = "auto"
    """Whether the target is classes or numbers. `auto` goes by the loss, evaluators or values."""
    scale_target: bool = True
    """Train on standardised target numbers. Evaluators and predictions keep the column's units."""
    columns: Columns = Field(default=[])
    """The names of all columns, in order, for CSV and TSV files that have no header."""
    drop: Columns = Field(default=[])
    """Columns to leave out, such as ids."""
    categorical: Columns = Field(default=[])
    """Columns to take as categories even though they hold numbers or very many values."""
    numeric: Columns = Field(default=[])
    """Columns to take as numbers even though they look like codes, dates or ids."""
    dates: Annotated[dict[Column, DateFormat], Field(max_length=1000)] = Field(default={})
    """By column, the `strptime` format of its dates, or `serial` for a spreadsheet's day counts."""
    na_values: Annotated[list[Cell], Field(max_length=1000)] = Field(default=[])
    """Cells that mean "missing", besides empty ones and, among numbers, `NA`, `NaN` and `null`."""
    separator: Annotated[str, Field(pattern=r"^[\t !#-~]$")] | None = None
    """Default: whichever of comma, semicolon, tab and `|` the header has."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Default: the one that the numbers show; where they do not, it is needed."""
    encoding: Annotated[str, Field(min_length=1, max_length=50)] | None = None
    """The text encoding, where it is none of UTF-8, UTF-16 and Windows-1252."""

    @field_validator("separator", mode="before")
    @classmethod
    def _tab_may_be_spelt_out(cls, value: Any) -> Any:
        return "\t" if value in ("tab", r"\t") else value

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError("no such text encoding; one is, for example, `shift_jis`") from None
        return name

    @model_validator(mode="after")
    def _columns_have_one_type(self) -> Self:
        typed: dict[str, str] = {}
        for field in ("categorical", "numeric", "dates"):
            for name in getattr(self, field):
                if (other := typed.setdefault(name.casefold(), field)) != field:
                    raise ConfigError.at(field, f'"{name}" is in `{other}` too; keep it in one')
        for name in [self.target] if isinstance(self.target, str) else self.target or []:
            if typed.get(name.casefold()) == "dates":
                raise ConfigError.at("dates", f'"{name}" is the target, which cannot be dates')
        return self

    def check_for(self, operation: str) -> None:
        if operation == "training" and self.target is None:
            raise ConfigError.at("data.target", "a table needs the column to predict")
        super().check_for(operation)


def _as_component(value: Any) -> Any:
    """A transform can only be a factory, so its `type` may be left out."""
    if isinstance(value, str):
        return {"type": "python", "factory": value}
    return {"type": "python", **value} if isinstance(value, dict) else value


Transform = Annotated[Python, BeforeValidator(_as_component)]


class ImageFolder(Source):
    """Images in one folder for each class. Each file is a folder, or a zip or tar of one."""

    type: Literal["image_folder"]
    train: File | None = None
    """The images to train on. The folders' names are the classes."""
    validation: File | None = None
    """The images to validate or evaluate on."""
    predict: File | None = None
    """The images to predict for, in folders or not."""
    size: Side | tuple[Side, Side] | None = None
    """Scale and centre-crop each image to this side, or `[height, width]`, before any transform."""
    mode: Literal["auto", "rgb", "gray"] = "auto"
    """Three channels or one. `auto` is `gray` where all the training images are."""
    transform: Transform | None = None
    """Makes the callable that turns a training image, a PIL image, into the model's input."""
    validation_transform: Transform | None = None
    """The same for validation, evaluation and inference. Default: `transform`."""


class PythonData(Source, Python):
    """Rows from your own code.

    The factory returns a `Dataset` or an `IterableDataset`, or a mapping with any of `train`,
    `validation`, `predict` and `collate`.
    """

    train: File | None = None
    """If given, it is passed to the factory as `train=`."""
    validation: File | None = None
    """If given, it is passed to the factory as `validation=`."""
    predict: File | None = None
    """If given, it is passed to the factory as `predict=`."""
    sharded: bool | None = None
    """Whether a stream gives each rank rows of its own. Default: what its first rows show."""

    def check_for(self, operation: str) -> None:
        """The factory may need no file."""


DataConfig = Annotated[Npz | Idx | Table | ImageFolder | PythonData, Field(discriminator="type")]
