"""The one place where errors become RFC 9457 problem documents."""

import errno
from collections.abc import Callable, Coroutine, Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import compile_path

from trainshed_core.config.problems import ConfigError
from trainshed_core.config.validation import MAX_PROBLEMS, Error, describe
from trainshed_core.errors import Problem, in_one_line
from trainshed_core.schemas import service
from trainshed_service import errors
from trainshed_service.dashboard import routes as dashboard

PROBLEM_TYPE = "application/problem+json"

_STATUSES = {
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.TooLarge: 413,
    errors.Unavailable: 503,
    errors.DiskFull: 507,
}


def problem_response(
    status: int,
    detail: str,
    problems: Sequence[Problem] = (),
    headers: Mapping[str, str] | None = None,
) -> Response:
    document = service.ProblemDocument(
        title=HTTPStatus(status).phrase,
        status=status,
        detail=_encodable(detail),
        errors=[
            service.FieldError(field=_encodable(field), message=_encodable(message), line=line)
            for field, message, line in problems
        ],
    )
    retry = {"Retry-After": "1"} if status == 503 else {}
    body = document.model_dump_json(exclude_none=True)
    return Response(body, status, {**retry, **(headers or {})}, PROBLEM_TYPE)


def _encodable(text: str) -> str:
    """A message may quote the very surrogate that it complains of."""
    return text.encode(errors="backslashreplace").decode()


def _invalid(problems: Sequence[Problem]) -> Response:
    listed = problems[:MAX_PROBLEMS]
    return problem_response(422, in_one_line(listed), listed)


async def _refused(_: Request, error: errors.ServiceError) -> Response:
    return problem_response(_STATUSES[type(error)], str(error))


async def _bad_input(_: Request, error: ConfigError | errors.Invalid) -> Response:
    return _invalid(error.problems)


async def _bad_parameters(_: Request, error: RequestValidationError) -> Response:
    by_name: dict[str, list[Error]] = {}
    for found in error.errors():
        by_name.setdefault(found["loc"][1], []).append(found)
    return _invalid([Problem(name, describe(found)) for name, found in by_name.items()])


async def _no_route(request: Request, error: HTTPException) -> Response:
    call = f"{request.method} {request.scope['path'][:200]}"
    if error.status_code == 404 and dashboard.is_for_a_person(request):
        return dashboard.unknown_view()
    if error.status_code == 404:
        return problem_response(404, f"there is no call {call}; /openapi.json lists them all")
    if error.status_code == 405:
        # The router names only the methods of the first route that has this path.
        allowed = ", ".join(_methods_of(request)) or (error.headers or {})["Allow"]
        return problem_response(405, f"{call} is no call; use {allowed}", (), {"Allow": allowed})
    return problem_response(error.status_code, error.detail, (), error.headers)


def _methods_of(request: Request) -> list[str]:
    return [
        method.upper()
        for path, operations in request.app.openapi()["paths"].items()
        if compile_path(path)[0].match(request.scope["path"])
        for method in operations
    ]


async def _cut_off(_: Request, __: ClientDisconnect) -> Response:
    return problem_response(400, "the connection closed before the whole body had come")


async def _storage_failed(_: Request, error: OSError) -> Response:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return problem_response(507, "the storage is full; free some space or delete old jobs")
    if error.errno == errno.EROFS or isinstance(error, PermissionError):
        why = "is read-only" if error.errno == errno.EROFS else "denies the service access"
        return problem_response(507, f"the storage {why}; make it writable, then try again")
    raise error


async def _crashed(_: Request, __: Exception) -> Response:
    # The server logs the error and then drops the connection, which the caller must not reuse.
    detail = "the service has a fault; its log has the cause"
    return problem_response(500, detail, headers={"Connection": "close"})


HANDLERS: dict[int | type[Exception], Callable[[Request, Any], Coroutine[Any, Any, Response]]] = {
    **dict.fromkeys(_STATUSES, _refused),
    ConfigError: _bad_input,
    errors.Invalid: _bad_input,
    RequestValidationError: _bad_parameters,
    HTTPException: _no_route,
    ClientDisconnect: _cut_off,
    OSError: _storage_failed,
    Exception: _crashed,
}
