"""What every route is given, and the parameters that several of them share."""

from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Path, Query, Request

from trainshed_core.config.base import MAX_COUNT
from trainshed_core.config.validation import unknown
from trainshed_service.api.metrics import Metrics
from trainshed_service.api.reader import Reader
from trainshed_service.api.replies import BodyCache
from trainshed_service.api.tickets import Tickets
from trainshed_service.backend import Backend
from trainshed_service.errors import Invalid
from trainshed_service.store.store import Store


@dataclass(frozen=True)
class Context:
    """The backend, and the state that the API keeps of its own."""

    backend: Backend
    tickets: Tickets = field(default_factory=Tickets)
    cache: BodyCache = field(default_factory=BodyCache)
    metrics: Metrics = field(default_factory=Metrics)
    reader: Reader = field(default_factory=Reader)

    @property
    def store(self) -> Store:
        return self.backend.store

    def changed(self, job_id: str) -> None:
        self.backend.scheduler.wake()
        self.backend.changes.notify(job_id)


async def _context(request: Request) -> Context:
    """Also refuses unknown parameters: a misspelt filter would silently match everything."""
    if request.scope["query_string"]:
        known = [parameter.alias for parameter in request.scope["route"].dependant.query_params]
        if strangers := [name for name in request.query_params if name not in known]:
            raise Invalid({name: unknown("parameter", name, known) for name in strangers[:10]})
    context: Context = request.app.state.context
    return context


Api = Annotated[Context, Depends(_context)]

_MAX_INDEX = 2**31 - 1
JobId = Annotated[str, Path(description="The job's `id`.", examples=["j3f9c2a41b07"])]
After = Annotated[str | None, Query(max_length=200, description="The last page's `cursor`.")]
Cursor = Annotated[str | None, Query(max_length=200, description="The same as `after`.")]
Rank = Annotated[int | None, Query(ge=0, le=_MAX_INDEX, description="Only this rank's.")]
Attempt = Annotated[int | None, Query(ge=0, le=_MAX_INDEX, description="Only this attempt's.")]
Epoch = Annotated[int | None, Query(ge=0, le=_MAX_INDEX, description="Only this epoch's.")]
Iteration = Annotated[int | None, Query(ge=0, le=MAX_COUNT, description="An iteration, inclusive.")]
