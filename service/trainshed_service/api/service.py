"""Calls about the service itself."""

from functools import cache
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import Field

from trainshed_core.config.base import Section
from trainshed_core.config.json_schema import schema_document
from trainshed_core.schemas.cluster import Cluster
from trainshed_core.schemas.service import Access, Health, Identity, Role, Ticket
from trainshed_service.api import examples
from trainshed_service.api.bodies import Document
from trainshed_service.api.dependencies import Api, ForViewers
from trainshed_service.api.openapi import also
from trainshed_service.errors import Unavailable

_MAX_TICKET_REQUEST_BYTES = 8192
_config_schema = cache(schema_document)

router = APIRouter(tags=["service"])


class TicketRequest(Section):
    path: Annotated[str, Field(pattern=r"^/v1/jobs/", max_length=4096)]
    """What to download, with its query."""


@router.get("/healthz", responses=also(503))
async def check_health(request: Request) -> Health:
    """Whether the service is alive, and has not failed again and again to start its own Ray."""
    api: Api = request.app.state.api
    if fault := api.backend.scheduler.fault:
        raise Unavailable(fault)
    return Health(status="alive")


@router.get("/readyz", responses=also(503))
async def check_readiness(request: Request) -> Health:
    """Whether a job can start without delay."""
    api: Api = request.app.state.api  # Probes have no token.
    cluster = api.backend.scheduler.cluster
    if not cluster.ready:
        raise Unavailable(cluster.reason or "the devices are not ready yet")

    def ping() -> None:
        try:
            api.store.database.ping()
        except Unavailable:
            # Without the database's address, since this call takes no token.
            raise Unavailable("the database does not answer, or is read-only") from None

    await api.read(ping)
    return Health(status="ready")


@router.get("/v1/cluster", responses=also(304))
async def get_cluster(api: ForViewers) -> Cluster:
    """The nodes, the devices, and which job holds each."""
    return api.backend.scheduler.cluster


@router.get("/metrics", response_class=Response, responses=also(files=["text/plain"]))
async def get_metrics(api: ForViewers) -> Response:
    """Jobs, devices and requests, for Prometheus."""
    text = await api.read(lambda: api.metrics.render(api.backend))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/v1/schema", responses=also(304))
def get_config_schema() -> dict[str, Any]:
    """The config's JSON Schema, for editors."""
    return _config_schema()


@router.get("/v1/whoami")
async def get_identity(api: ForViewers) -> Identity:
    """Whose the token is, and what it may do."""
    caller = api.caller
    assert caller.role
    access: Access = "write" if caller.may(Role.MEMBER) else "read"
    return Identity(access=access, name=caller.name, role=caller.role)


@router.post("/v1/tickets")
async def make_ticket(
    api: ForViewers,
    asked: Annotated[
        TicketRequest, Depends(Document(TicketRequest, examples.TICKETS, _MAX_TICKET_REQUEST_BYTES))
    ],
) -> Ticket:
    """A link for one download without the token. It opens only what its maker may read."""
    return Ticket(url=api.tickets.issue(asked.path, api.caller))
