"""The images and texts that a job has logged."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Response

from trainshed_core.at import Operation
from trainshed_core.schemas.media import MAX_MEDIA_PAGE, MediaPage, MediaSeriesList
from trainshed_service.api.dependencies import After, ForViewers, JobId, Rank
from trainshed_service.api.openapi import also
from trainshed_service.store.media import MAX_ID

_TYPES = {"image": "image/png", "text": "text/plain"}

router = APIRouter(prefix="/v1/jobs/{job_id}/media", tags=["media"])


@router.get("", responses=also(304))
async def list_media_series(api: ForViewers, job_id: JobId) -> MediaSeriesList:
    """The names under which the job has logged images and texts."""
    return MediaSeriesList(series=await api.read(lambda: api.store.media.series(job_id)))


@router.get("/items", responses=also(304))
async def list_media(
    api: ForViewers,
    job_id: JobId,
    name: Annotated[str | None, Query(max_length=200, description="Only this name's.")] = None,
    operation: Annotated[Operation | None, Query(description="Only this operation's.")] = None,
    rank: Rank = None,
    after: After = None,
    limit: Annotated[
        int, Query(ge=1, le=MAX_MEDIA_PAGE, description="The most items in the page.")
    ] = 1000,
) -> MediaPage:
    """Images and texts, without their content. A restart drops those after its checkpoint."""
    return await api.read(lambda: api.store.media.page(job_id, name, operation, rank, after, limit))


@router.get("/items/{item_id}", response_class=Response, responses=also(files=[*_TYPES.values()]))
async def get_media(
    api: ForViewers,
    job_id: JobId,
    item_id: Annotated[int, Path(ge=0, le=MAX_ID, description="The item's `id`.")],
) -> Response:
    """An image as PNG, or a text in UTF-8."""
    kind, data = await api.read(lambda: api.store.media.content(job_id, item_id))
    # The bytes are the job's own, so a browser must not take them for anything else.
    headers = {
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "private, max-age=86400",
        "Vary": "Authorization",
    }
    return Response(data, media_type=_TYPES[kind], headers=headers)
