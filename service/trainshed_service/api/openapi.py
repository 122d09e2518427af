"""The OpenAPI document. Routes only note their types; schemas are built when it is asked for."""

import json
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, TypeAdapter

from trainshed_core.config import JobConfig
from trainshed_core.config.json_schema import posted_schema, schema_document
from trainshed_core.schemas.service import Problem
from trainshed_service.api import examples
from trainshed_service.api.guard import needs_token
from trainshed_service.api.problems import PROBLEM_TYPE
from trainshed_service.api.replies import JSON_TYPE, Body

BINARY_TYPE = "application/octet-stream"
_BINARY = {"schema": {"type": "string", "format": "binary"}}
BINARY_BODY = {"requestBody": {"required": True, "content": {BINARY_TYPE: _BINARY}}}

_SCHEMAS = "#/components/schemas/"
_MEANINGS = {
    200: "The answer.",
    201: "Created.",
    206: "The part of the file that `Range` asks for.",
    304: "Nothing has changed since the `ETag` in `If-None-Match`.",
    401: "The token is missing or wrong.",
    403: "The read token may only read.",
    404: "There is no such job or file.",
    409: "The job's state forbids it.",
    413: "The body is past its limit.",
    415: "The body is a form or is compressed.",
    416: "`Range` lies outside the file.",
    422: "The request is at fault, in the fields that `errors` names.",
    503: "Not just now. Try again after `Retry-After` seconds.",
    507: "The disk is full.",
}
_answer_types: dict[str, Any] = {}
_body_types: dict[str, type[BaseModel]] = {}


def answers(success: Any, *others: int, files: Iterable[str] = ()) -> dict[int | str, Any]:
    """A route's `responses`: the type of a 200, or a type for each status, and further statuses.

    FastAPI's `response_model` would build every schema at start-up, and check each answer again.
    """
    types = success if isinstance(success, dict) else {200: success}
    contents = {status: {JSON_TYPE: _noted(kind)} for status, kind in types.items()}
    for media_type in files:
        for status in {200, 206} & {200, *others}:
            contents.setdefault(status, {})[media_type] = _BINARY
    return {status: _response(status) for status in others} | {
        status: {"description": _MEANINGS[status], "content": content}
        for status, content in contents.items()
    }


def takes(model: type[BaseModel], samples: dict[str, Any]) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its own body, in JSON or YAML."""
    _body_types[model.__name__] = model
    content = {
        "schema": {"$ref": _SCHEMAS + model.__name__},
        "examples": {name: {"value": value} for name, value in samples.items()},
    }
    media = dict.fromkeys([JSON_TYPE, "application/yaml"], content)
    return {"requestBody": {"required": True, "content": media}}


@cache
def config_schema() -> Body:
    return Body(json.dumps(schema_document()).encode())


class DocumentedApp(FastAPI):
    _document: dict[str, Any] | None = None

    def openapi(self) -> dict[str, Any]:
        if self._document is None:
            self.title, self.version = "Trainshed", version("trainshed")
            self.summary = "Post a config, train on one Ray actor per device, read every loss."
            self._document = _complete(super().openapi())
        return self._document


def _noted(kind: Any) -> dict[str, Any]:
    """A stand-in for the schema of `kind`, which `_complete` replaces."""
    _answer_types[repr(kind)] = kind
    return {"schema": {"title": repr(kind)}}


def _response(status: int) -> dict[str, Any]:
    problem = {"content": {PROBLEM_TYPE: {"schema": {"$ref": _SCHEMAS + "Problem"}}}}
    return {"description": _MEANINGS[status]} | (problem if status >= 400 else {})


def _body_schema(model: type[BaseModel], ref_template: str) -> dict[str, Any]:
    if model is JobConfig:
        return posted_schema(ref_template)
    return model.model_json_schema(ref_template=ref_template)


def _complete(document: dict[str, Any]) -> dict[str, Any]:
    kinds = _answer_types | {"": Problem}
    refs, definitions = TypeAdapter.json_schemas(
        [(key, "serialization", TypeAdapter(kind)) for key, kind in kinds.items()],
        ref_template=_SCHEMAS + "{model}",
    )
    schemas = document.setdefault("components", {}).setdefault("schemas", {})
    for name in ("HTTPValidationError", "ValidationError"):
        schemas.pop(name, None)
    schemas |= definitions["$defs"]
    for name, example in examples.ANSWERS.items():
        schemas[name]["examples"] = [example]
    for name, model in _body_types.items():
        # With a prefix, since `Checkpoints` is both a part of the config and an answer.
        schemas[name] = _body_schema(model, _SCHEMAS + "config.{model}")
        schemas |= {f"config.{k}": v for k, v in schemas[name].pop("$defs", {}).items()}
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}

    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            operation["operationId"] = operation["summary"].lower().replace(" ", "_")
            responses = operation["responses"]
            for content in (response.get("content", {}) for response in responses.values()):
                if key := content.get(JSON_TYPE, {}).get("schema", {}).get("title"):
                    content[JSON_TYPE] = {"schema": refs[key, "serialization"]}
                else:
                    content.pop(JSON_TYPE, None)
            if needs_token(path):
                operation["security"] = [{"token": []}]
                statuses = _common_statuses(path, method, operation)
                responses |= {str(status): _response(status) for status in statuses}
            operation["responses"] = dict(sorted(responses.items()))
    return document


def _common_statuses(path: str, method: str, operation: dict[str, Any]) -> list[int]:
    return [
        *(401, 422, 503),
        *([404] if "{" in path else []),
        *([403, 507] if method != "get" else []),
        *([413, 415] if "requestBody" in operation else []),
    ]
