"""Where a job runs code of its own. That decides which shortcuts the loop may take."""

from dataclasses import dataclass
from typing import Any

from trainshed_core.config import JobConfig


@dataclass(frozen=True, slots=True)
class JobCode:
    in_loop: bool
    """It has listeners or a step, which may read or change anything between two updates."""
    in_model: bool
    """Its model, loss, initializer or optimizer is its own, and so may be of any make."""

    @classmethod
    def of(cls, config: JobConfig) -> "JobCode":
        def among(*keys: str) -> bool:
            return _has_factory(config.model_dump(include=set(keys)))

        return cls(among("listeners", "step"), among("model", "loss", "initializer", "optimizer"))

    @property
    def anywhere(self) -> bool:
        return self.in_loop or self.in_model


def _has_factory(value: Any) -> bool:
    if isinstance(value, dict):
        return "factory" in value or any(map(_has_factory, value.values()))
    return isinstance(value, list) and any(map(_has_factory, value))
