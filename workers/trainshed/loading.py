"""`trainshed.load`, which imports torch only when it is called."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainshed.predictor import Predictor


def load(path: str | os.PathLike[str], config: Mapping[str, Any] | None = None) -> "Predictor":
    """A downloaded built-in model, ready to `predict` in this process as an inference job would.

    `config` is its job's config. Only a model of version 0.1.0 needs it, and one whose images go
    through a `transform`. Raises `JobError` for a file that holds no built-in model.
    """
    from trainshed.predictor import Predictor

    return Predictor(path, config)
