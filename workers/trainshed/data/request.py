"""What a job asks of its data, in the terms that every source shares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import torch

from trainshed.data.base import BatchSource, Data, DataInfo
from trainshed.data.files import LocalFile, locate
from trainshed.data.predictions import Predictions
from trainshed.data.splitting import permutation
from trainshed_core.config.base import Python
from trainshed_core.config.data import DataConfig
from trainshed_core.config.job import JobConfig
from trainshed_core.config.losses import Composite, Penalty, main_loss
from trainshed_core.config.task import DEFAULT_LOSSES
from trainshed_core.errors import JobError

NUMBER_LOSSES = ("mse", "l1", "huber", "quantile")
CLASS_LOSSES = ("cross_entropy", "bce_with_logits", "hinge")


class Selectable(Protocol):
    @property
    def rows(self) -> int: ...

    def select(self, rows: torch.Tensor) -> Self:
        """A source of just these rows."""


S = TypeVar("S", bound=Selectable)
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Request:
    config: JobConfig
    fitted: dict[str, Any]
    """What an earlier job or attempt learnt from its training rows. Empty if there was none."""
    cache_dir: Path

    @property
    def source(self) -> DataConfig:
        assert self.config.data is not None
        return self.config.data

    @property
    def splits(self) -> list[str]:
        """Which of `train`, `validation` and `predict` must be read. The others need not exist."""
        data, operation = self.source, self.config.operation
        if operation == "training" or (operation == "evaluation" and data.validation is None):
            return ["train", "validation"]
        wanted = "validation" if operation == "evaluation" else "predict"
        return [wanted] if self.fitted else ["train", wanted]

    def read(self, reader: Callable[[LocalFile], T]) -> dict[str, T]:
        """What `reader` makes of the file of each split that is given and must be read."""
        files = {split: getattr(self.config.data, split) for split in self.splits}
        return {
            split: reader(locate(file, f"data.{split}", self.cache_dir))
            for split, file in files.items()
            if file is not None
        }

    @property
    def builtin_model(self) -> bool:
        return not isinstance(self.config.model, Python)

    @property
    def loss(self) -> str | None:
        """The type of the loss that says what the targets are; `composite` if no one term does."""
        loss = self.config.loss
        if isinstance(loss, Composite) and not self.builtin_model:
            terms = [term for term in loss.terms if not isinstance(term.loss, Penalty)]
            if len(terms) > 1 or terms[0].target is not None:
                return loss.type
        return main.type if (main := main_loss(loss)) else DEFAULT_LOSSES.get(self.config.task.kind)

    @property
    def ignore_index(self) -> int:
        of_loss = getattr(main_loss(self.config.loss), "ignore_index", -100)
        of_task = self.config.task.ignore_index
        return of_task if of_loss == -100 and of_task is not None else of_loss

    @property
    def task(self) -> str:
        """`classification` or `regression` where the config implies one, else `auto`."""
        if (task := getattr(self.config.data, "task", "auto")) != "auto":
            return str(task)
        if self.loss in NUMBER_LOSSES:
            return "regression"
        return "classification" if self.loss in CLASS_LOSSES else "auto"

    @property
    def fitted_info(self) -> DataInfo | None:
        if "outputs" not in self.fitted:
            return None
        shape, classes = self.fitted["input_shape"], self.fitted["classes"]
        return DataInfo(
            None if shape is None else tuple(shape),
            self.fitted["outputs"],
            None if classes is None else tuple(classes),
        )

    @property
    def split_seed(self) -> int:
        """A model keeps its first, or another `seed` would validate it on its training rows."""
        return int(self.fitted.get("split_seed", self.config.seed))

    def hold_out(self, rows: int) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The training rows and the validation rows, each in file order, if some are held out."""
        if (fraction := self.source.validation_fraction) is None:
            return None
        if rows < 2:
            raise JobError("data.validation_fraction: one row cannot be split; give more rows")
        held = min(max(round(rows * fraction), 1), rows - 1)
        chosen = torch.zeros(rows, dtype=torch.bool)
        chosen[permutation(rows, "validation", self.split_seed)[:held]] = True
        return (~chosen).nonzero()[:, 0], chosen.nonzero()[:, 0]

    def with_held_out(self, sources: dict[str, S]) -> dict[str, S]:
        """`sources`, with validation rows held out of the training rows if the config says so."""
        train = sources.get("train")
        if train is None or (rows := self.hold_out(train.rows)) is None:
            return sources
        return {**sources, "train": train.select(rows[0]), "validation": train.select(rows[1])}

    def data(
        self,
        sources: Mapping[str, BatchSource],
        info: DataInfo,
        predictions: Predictions,
        **fitted: Any,
    ) -> Data:
        """All sources fit the same first keys, so that a model can go from one to another."""
        shared = {
            "input_shape": None if info.input_shape is None else list(info.input_shape),
            "outputs": info.outputs,
            "classes": None if info.classes is None else list(info.classes),
            "split_seed": self.split_seed,
        }
        train, validation, predict = map(sources.get, ("train", "validation", "predict"))
        return Data(train, validation, predict, info, shared | fitted, predictions)
