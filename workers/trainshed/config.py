"""The type of `run.config`, which `Client.submit` takes too."""

from trainshed_core.config import JobConfig

__all__ = ["JobConfig"]
