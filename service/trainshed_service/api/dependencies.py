"""What routes declare: who may call them, and the parameters that several of them share.

A route's first parameter is `api: ForViewers`, `ForMembers`, `ForOwners` or `ForAdmins`. That is
its only way to the store, so it cannot leave its permission out.
"""

import asyncio
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Path, Query, Request
from fastapi.openapi.models import HTTPBearer
from fastapi.security.base import SecurityBase

from trainshed_core.config.base import MAX_COUNT
from trainshed_core.config.validation import unknown
from trainshed_core.schemas.service import Role
from trainshed_service.api.callers import STRANGER, Caller
from trainshed_service.api.metrics import Metrics
from trainshed_service.api.replies import BodyCache
from trainshed_service.api.tickets import Tickets
from trainshed_service.backend import Backend
from trainshed_service.errors import Invalid
from trainshed_service.store.store import Store

READING_THREADS = 4
"""Reads mostly compute, so more threads would only fight over the interpreter's lock."""
POLLING_THREADS = 2
"""For shared reads. The fewer that run at once, the more requests share each."""

T = TypeVar("T")


@dataclass(frozen=True)
class Api:
    """The backend, the API's own state, and who is calling. Each request gets a shallow copy."""

    backend: Backend
    caller: Caller = STRANGER
    tickets: Tickets = field(default_factory=Tickets)
    cache: BodyCache = field(default_factory=BodyCache)
    metrics: Metrics = field(default_factory=Metrics)
    _readers: Executor = field(default_factory=lambda: ThreadPoolExecutor(READING_THREADS))
    _pollers: Executor = field(default_factory=lambda: ThreadPoolExecutor(POLLING_THREADS))
    _waiting: dict[Hashable, asyncio.Future[Any]] = field(default_factory=dict)
    _joining: threading.Lock = field(default_factory=threading.Lock)

    @property
    def store(self) -> Store:
        return self.backend.store

    async def read(self, query: Callable[[], T]) -> T:
        """Run `query` in the threads kept for reads, which no writer or transfer can hold up."""
        return await asyncio.wrap_future(self._readers.submit(query))

    async def read_shared(self, key: Hashable, query: Callable[[], T]) -> T:
        """As `read`, but requests with the same `key` join one query, until that begins.

        So no answer is older than its request, and the busier the service, the more share one.
        The answer must follow from the key alone, whoever asks.
        """

        def begin() -> T:
            with self._joining:
                del self._waiting[key]
            return query()

        with self._joining:
            if (answer := self._waiting.get(key)) is None:
                answer = self._waiting[key] = asyncio.wrap_future(self._pollers.submit(begin))
        shared: T = await asyncio.shield(answer)
        return shared

    def changed(self, job_id: str) -> None:
        self.backend.scheduler.wake(job_id)
        self.backend.changes.notify(job_id)


class Permission(SecurityBase):
    """The dependency that gives the `Api` to callers of at least this role, and refuses others.

    With `owned`, the job or sweep in the path must also be theirs.
    """

    model = HTTPBearer()
    scheme_name = "token"

    def __init__(self, role: Role, owned: bool = False) -> None:
        self.role = role
        self.owned = owned

    async def __call__(self, request: Request) -> Api:
        caller: Caller = request.user
        api: Api = request.app.state.api
        caller.require(self.role)
        if self.owned and not caller.may(Role.ADMIN):
            caller.require(self.role, await api.read(lambda: _owner(api.store, request)))
        _refuse_unknown_parameters(request)
        return replace(api, caller=caller)


def _owner(store: Store, request: Request) -> str:
    if job_id := request.path_params.get("job_id"):
        return store.jobs.owner(job_id)
    return store.sweeps.owner(request.path_params["sweep_id"])


def _refuse_unknown_parameters(request: Request) -> None:
    """FastAPI ignores them, so a misspelt filter would silently match everything."""
    known = [parameter.alias for parameter in request.scope["route"].dependant.query_params]
    if names := [name for name in request.query_params if name not in known]:
        raise Invalid({name: unknown("parameter", name, known) for name in names[:10]})


ForViewers = Annotated[Api, Depends(Permission(Role.VIEWER))]
ForMembers = Annotated[Api, Depends(Permission(Role.MEMBER))]
ForOwners = Annotated[Api, Depends(Permission(Role.MEMBER, owned=True))]
ForAdmins = Annotated[Api, Depends(Permission(Role.ADMIN))]

_MAX_INDEX = 2**31 - 1
JobId = Annotated[str, Path(description="The job's `id`.", examples=["j3f9c2a41b07"])]
Owner = Annotated[str | None, Query(max_length=100, description="Only this user's.")]
After = Annotated[str | None, Query(max_length=1000, description="The last page's `cursor`.")]
Cursor = Annotated[str | None, Query(max_length=1000, description="The same as `after`.")]
Before = Annotated[str | None, Query(max_length=1000, description="The next page's `previous`.")]
Rank = Annotated[int | None, Query(ge=0, le=_MAX_INDEX, description="Only this rank's.")]
Attempt = Annotated[int | None, Query(ge=0, le=_MAX_INDEX, description="Only this attempt's.")]
Epoch = Annotated[int | None, Query(ge=0, le=_MAX_INDEX, description="Only this epoch's.")]
Iteration = Annotated[int | None, Query(ge=0, le=MAX_COUNT, description="An iteration, inclusive.")]
