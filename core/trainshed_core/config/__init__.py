"""The training config: what a client posts."""

from trainshed_core.config.job import JobConfig

__all__ = ["JobConfig"]
