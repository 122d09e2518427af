"""From a job's config to its data."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainshed.data import idx, image_folder, npz, python, table
from trainshed.data.base import Data
from trainshed.data.ranks import note
from trainshed.data.request import Request
from trainshed_core.config.job import JobConfig
from trainshed_core.errors import JobError

_SOURCES: dict[str, Callable[[Request], Data]] = {
    "npz": npz.load,
    "idx": idx.load,
    "table": table.load,
    "image_folder": image_folder.load,
    "python": python.load,
}


def load_data(config: JobConfig, fitted: dict[str, Any] | None, cache_dir: Path) -> Data:
    """The sources that the job's operation needs. Every rank calls this, and gets the same.

    `fitted` is an earlier `Data.fitted`. With it, nothing is learnt from the training rows again,
    and an evaluation or inference job does not open them.
    """
    request = Request(config, fitted or {}, cache_dir)
    load = _SOURCES[request.source.type]
    weights_only = config.init_from is not None and config.init_from.weights_only
    if fitted and weights_only and config.operation == "training":
        return _fine_tuning(load, request)
    return load(request)


def _fine_tuning(load: Callable[[Request], Data], request: Request) -> Data:
    """Fine-tuning may bring other classes or columns. What was fitted is kept if it still fits."""
    had = "classification" if request.fitted.get("classes") else "regression"
    afresh = replace(request, fitted={"split_seed": request.split_seed})
    # A factory's rows cannot all be checked, and fitting them again changes none of them.
    if request.task in ("auto", had) and request.source.type != "python":
        try:
            return load(request)
        except JobError as misfit:
            data = load(afresh)
            note(f"The data is fitted anew, as it is unlike that of `init_from`: {misfit}")
            return data
    return load(afresh)
