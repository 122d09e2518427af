"""The images and texts that a job has logged."""

from typing import Literal

from trainshed_core.at import At, Operation
from trainshed_core.schemas.base import Schema, Time

MAX_MEDIA_PAGE = 10_000
MediaKind = Literal["image", "text"]


class MediaSeries(Schema):
    name: str
    operation: Operation
    kind: MediaKind
    count: int
    last_iteration: int


class MediaSeriesList(Schema):
    series: list[MediaSeries]


class MediaItem(Schema):
    id: int
    """Names its content, which never changes."""
    name: str
    kind: MediaKind
    at: At
    attempt: int
    time: Time
    caption: str
    size: int


class MediaPage(Schema):
    items: list[MediaItem]
    """In the order that they were stored."""
    cursor: str
    """Pass it as `after` for what follows."""
    more: bool
    """Whether to ask again at once."""
