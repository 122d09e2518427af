"""Answers that turn into a pandas or Arrow table. Each library loads when it is asked for."""

from importlib import import_module
from types import ModuleType
from typing import Any


class Tabular:
    def columns(self) -> dict[str, list[Any]]:
        """Lists of one length, by name."""
        raise NotImplementedError

    def to_pandas(self) -> Any:
        """As a `pandas.DataFrame`."""
        return _library("pandas").DataFrame(self.columns())

    def to_arrow(self) -> Any:
        """As a `pyarrow.Table`."""
        return _library("pyarrow").table(self.columns())


def _library(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"this table needs {name}: pip install {name}") from error
