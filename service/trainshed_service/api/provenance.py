"""What a job was made from."""

from typing import Annotated

from fastapi import APIRouter, Depends, Header

from trainshed_core.schemas.provenance import GIT_HEADER, Git, Provenance
from trainshed_service.api.dependencies import ForViewers, JobId
from trainshed_service.api.openapi import also

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["jobs"])


async def _git(
    state: Annotated[
        str | None,
        Header(
            alias=GIT_HEADER,
            pattern="^[0-9a-f]{7,64}(-dirty)?$",
            description="The commit that it is submitted from, with `-dirty` if the tree differs.",
        ),
    ] = None,
) -> Git | None:
    if state is None:
        return None
    return Git(commit=state.removesuffix("-dirty"), dirty=state.endswith("-dirty"))


GitState = Annotated[Git | None, Depends(_git)]


@router.get("/provenance", responses=also(304))
async def get_provenance(api: ForViewers, job_id: JobId) -> Provenance:
    """Its inputs' names and hashes, its git commit and the versions of its packages."""
    return await api.read(lambda: api.store.provenance.of(job_id))
