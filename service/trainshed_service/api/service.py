"""Calls about the service itself."""

from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import Field

from trainshed_core.config.base import Section
from trainshed_core.config.parsing import parse_config_text
from trainshed_core.config.validation import validate
from trainshed_core.schemas.cluster import Cluster
from trainshed_core.schemas.service import Health, Identity, Ticket
from trainshed_service.api import examples
from trainshed_service.api.bodies import small_body
from trainshed_service.api.context import Api, Context
from trainshed_service.api.guard import ACCESS
from trainshed_service.api.openapi import answers, config_schema, takes
from trainshed_service.api.replies import Body, json_reply, read_reply
from trainshed_service.errors import Unavailable

_MAX_TICKET_REQUEST_BYTES = 8192

router = APIRouter(tags=["service"])


class TicketRequest(Section):
    path: Annotated[str, Field(pattern=r"^/v1/jobs/", max_length=4096)]
    """What to download, with its query."""


@router.get("/healthz", responses=answers(Health))
async def check_health() -> Response:
    """Whether the service is alive."""
    return json_reply(Health(status="alive"))


@router.get("/readyz", responses=answers(Health, 503))
async def check_readiness(request: Request) -> Response:
    """Whether a job can start without delay."""
    # Not by `Api`, since probes add parameters of their own.
    api: Context = request.app.state.context
    cluster = api.backend.scheduler.cluster
    if not cluster.ready:
        raise Unavailable(cluster.reason or "the devices are not ready yet")

    def ping() -> None:
        try:
            with api.store.database.read():
                pass
        except Unavailable:
            # Without the database's address, since this call takes no token.
            raise Unavailable("the database does not answer") from None

    await api.reader.run(ping)
    return json_reply(Health(status="ready"))


@router.get("/v1/cluster", responses=answers(Cluster, 304))
async def get_cluster(api: Api, request: Request) -> Response:
    """The nodes, the devices, and which job holds each."""
    return read_reply(request, Body.of(api.backend.scheduler.cluster))


@router.get("/metrics", responses=answers({}, files=["text/plain"]))
async def get_metrics(api: Api) -> Response:
    """Jobs, devices and requests, for Prometheus."""
    text = await api.reader.run(lambda: api.metrics.render(api.backend))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/v1/schema", responses=answers(dict[str, Any], 304))
def get_config_schema(request: Request) -> Response:
    """The config's JSON Schema, for editors."""
    return read_reply(request, config_schema())


@router.get("/v1/whoami", responses=answers(Identity))
async def get_identity(_: Api, request: Request) -> Response:
    """What the token may do."""
    return json_reply(Identity(access=request.scope[ACCESS]))


@router.post(
    "/v1/tickets", responses=answers(Ticket), openapi_extra=takes(TicketRequest, examples.TICKETS)
)
async def make_ticket(api: Api, request: Request) -> Response:
    """A link for one download without the token. The read token may ask for one too."""
    body = await small_body(request, _MAX_TICKET_REQUEST_BYTES)
    values = await to_thread.run_sync(parse_config_text, body)
    return json_reply(Ticket(url=api.tickets.issue(validate(TicketRequest, values).path)))
