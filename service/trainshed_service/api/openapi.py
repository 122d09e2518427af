"""What FastAPI cannot put in the OpenAPI document itself: YAML bodies, problems and examples."""

from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.routing import iter_route_contexts

from trainshed_core.schemas.service import ProblemDocument, Role
from trainshed_service.api import examples
from trainshed_service.api.bodies import Document
from trainshed_service.api.dependencies import Permission
from trainshed_service.api.problems import PROBLEM_TYPE
from trainshed_service.api.replies import BINARY_TYPE, JSON_TYPE

_BINARY = {"schema": {"type": "string", "format": "binary"}}
BINARY_BODY = {"requestBody": {"required": True, "content": {BINARY_TYPE: _BINARY}}}

_SCHEMAS = "#/components/schemas/"
_MEANINGS = {
    200: "The answer.",
    206: "The part of the file that `Range` asks for.",
    304: "Nothing has changed since the `ETag` in `If-None-Match`.",
    401: "The token is missing, wrong, revoked or expired.",
    403: "The token's role does not allow it, or it belongs to another user.",
    404: "There is no such job or file.",
    409: "The job's state forbids it.",
    413: "The body is past its limit.",
    415: "The body is a form or is compressed.",
    416: "`Range` lies outside the file.",
    422: "The request is at fault, in the fields that `errors` names.",
    503: "Not just now. Try again after `Retry-After` seconds.",
    507: "The disk is full.",
}


def also(*statuses: int, files: Iterable[str] = ()) -> dict[int | str, Any]:
    """A route's `responses`: its further statuses, and the media types of the files that it sends.

    304 gives the route ETags. Statuses that follow from its permission, path or body are implied.
    """
    responses: dict[int | str, Any] = {status: _response(status) for status in statuses}
    if content := dict.fromkeys(files, _BINARY):
        for status in {200, 206} & {200, *statuses}:
            responses[status] = _response(status) | {"content": content}
    return responses


def _response(status: int) -> dict[str, Any]:
    problem = {"content": {PROBLEM_TYPE: {"schema": {"$ref": _SCHEMAS + "ProblemDocument"}}}}
    return {"description": _MEANINGS[status]} | (problem if status >= 400 else {})


class DocumentedApp(FastAPI):
    _document: dict[str, Any] | None = None

    def openapi(self) -> dict[str, Any]:
        if self._document is None:
            self.title, self.version = "Trainshed", version("trainshed")
            self.summary = "Post a config, train on one Ray actor per device, read every loss."
            self._document = self._complete(super().openapi())
        return self._document

    def _complete(self, document: dict[str, Any]) -> dict[str, Any]:
        schemas = document["components"]["schemas"]
        del schemas["HTTPValidationError"], schemas["ValidationError"]
        problem = ProblemDocument.model_json_schema(ref_template=_SCHEMAS + "{model}")
        schemas |= problem.pop("$defs") | {"ProblemDocument": problem}
        for name, example in examples.ANSWERS.items():
            schemas[name]["examples"] = [example]
        for route in iter_route_contexts(self.routes):
            if route.include_in_schema:
                declared = [dependency.call for dependency in route.dependant.dependencies]
                for method in route.methods or ():
                    operation = document["paths"][route.path_format][method.lower()]
                    _describe(operation, route.path_format or "", declared, schemas)
        return document


def _describe(
    operation: dict[str, Any], path: str, dependencies: list[Any], schemas: dict[str, Any]
) -> None:
    """Add to a call's entry what its route's dependencies stand for."""
    statuses = [404] if "{" in path else []
    for dependency in dependencies:
        if isinstance(dependency, Document):
            operation["requestBody"] = _request_body(dependency, schemas)
        elif isinstance(dependency, Permission):
            whose = ", and is for the owner or an admin" if dependency.owned else ""
            operation["description"] += f"\n\nIt needs the role `{dependency.role}`{whose}."
            statuses += [401, 422, 503] + ([] if dependency.role == Role.VIEWER else [403, 507])
    if "requestBody" in operation:
        statuses += [413, 415]
    responses = operation["responses"] | {str(status): _response(status) for status in statuses}
    operation["responses"] = dict(sorted(responses.items()))


def _request_body(body: Document, schemas: dict[str, Any]) -> dict[str, Any]:
    name, schema_of = body.model.__name__, body.schema or body.model.model_json_schema
    # With a prefix, since `Checkpoints` is both a part of the config and an answer.
    schemas[name] = schema_of(ref_template=_SCHEMAS + "config.{model}")
    schemas |= {f"config.{k}": v for k, v in schemas[name].pop("$defs", {}).items()}
    content = {
        "schema": {"$ref": _SCHEMAS + name},
        "examples": {title: {"value": value} for title, value in body.examples.items()},
    }
    return {"required": True, "content": dict.fromkeys([JSON_TYPE, "application/yaml"], content)}
