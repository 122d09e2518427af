"""The JSON Schema of a config as it may be posted."""

from typing import Any

from trainshed_core.config.job import JobConfig


def schema_document() -> dict[str, Any]:
    """The schema as a file of its own, for editors."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | posted_schema("#/$defs/{model}")


def posted_schema(ref_template: str) -> dict[str, Any]:
    """A job that starts from another one may leave out all that it inherits, `data.type` too."""
    schema = JobConfig.model_json_schema(ref_template=ref_template)
    partial_data = {"type": "object", "not": {"required": ["type"]}}
    schema["properties"]["data"] = {"anyOf": [schema["properties"]["data"], partial_data]}
    schema["anyOf"] = [
        {"required": ["model", "data"], "properties": {"data": {"required": ["type"]}}},
        {"required": ["script"]},
        {"required": ["init_from"], "not": {"required": ["model"]}},
    ]
    return schema
