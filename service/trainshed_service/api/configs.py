"""Stored configs as YAML. JSON would lose the difference of 1.0 and 1 on its way to a browser."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from trainshed_core.config import JobConfig
from trainshed_core.config.sweep import SweepSettings
from trainshed_core.config.validation import validate
from trainshed_core.config.writing import tidy, to_yaml
from trainshed_service.api.dependencies import ForViewers, JobId
from trainshed_service.api.sweeps import SweepId

YAML_TYPE = "application/yaml"

router = APIRouter(prefix="/v1")
Defaults = Annotated[bool, Query(description="Also write the keys that have their default.")]
_YAML: dict[int | str, Any] = {200: {"content": {YAML_TYPE: {"schema": {"type": "object"}}}}}


@router.get("/jobs/{job_id}/config", response_class=Response, responses=_YAML, tags=["jobs"])
async def get_job_config(api: ForViewers, job_id: JobId, defaults: Defaults = False) -> Response:
    """YAML that makes the same job again, with its present name and labels."""

    def write() -> str:
        job = api.store.jobs.get(job_id)
        config = validate(JobConfig, job.config | {"name": job.name, "labels": job.labels})
        # Without the key `model`, it would inherit from `init_from` what it leaves out.
        is_script_fork = config.init_from and config.model is None
        return to_yaml(
            tidy(config, defaults=defaults) | ({"model": None} if is_script_fork else {})
        )

    return Response(await api.read(write), media_type=YAML_TYPE)


@router.get("/sweeps/{sweep_id}/config", response_class=Response, responses=_YAML, tags=["sweeps"])
async def get_sweep_config(
    api: ForViewers, sweep_id: SweepId, defaults: Defaults = False
) -> Response:
    """YAML that makes the same sweep again. `defaults` are those of its key `sweep`."""

    def write() -> str:
        config = api.store.sweeps.get(sweep_id).config
        settings = validate(SweepSettings, config["sweep"])
        return to_yaml(config | {"sweep": tidy(settings, defaults=defaults)})

    return Response(await api.read(write), media_type=YAML_TYPE)
