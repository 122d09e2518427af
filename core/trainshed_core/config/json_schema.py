"""The JSON Schema of a config as it may be posted."""

from typing import Any

from trainshed_core.config.job import JobConfig
from trainshed_core.config.sweep import SweepSettings


class SweepConfig(JobConfig):
    """A job's config with a `sweep`, which may supply keys that the job leaves out."""

    sweep: SweepSettings
    """Run it many times, with other values at some keys."""


def schema_document() -> dict[str, Any]:
    """The schema as a file of its own, for editors."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schema = posted_sweep_schema("#/$defs/{model}")
    schema["required"].remove("sweep")
    return dialect | schema | {"title": "JobConfig", "description": JobConfig.__doc__}


def posted_sweep_schema(ref_template: str) -> dict[str, Any]:
    return posted_schema(ref_template, SweepConfig)


def posted_schema(ref_template: str, model: type[JobConfig] = JobConfig) -> dict[str, Any]:
    """A job that starts from another one may leave out all that it inherits, `data.type` too."""
    schema = model.model_json_schema(ref_template=ref_template)
    partial_data = {"type": "object", "not": {"required": ["type"]}}
    schema["properties"]["data"] = {"anyOf": [schema["properties"]["data"], partial_data]}
    schema["anyOf"] = [
        {"required": ["model", "data"], "properties": {"data": {"required": ["type"]}}},
        {"required": ["script"]},
        {"required": ["init_from"], "not": {"required": ["model"]}},
    ]
    return schema
