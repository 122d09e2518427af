"""The HTTP application."""

from fastapi import FastAPI

from trainshed_service.api import (
    configs,
    curves,
    events,
    files,
    jobs,
    media,
    provenance,
    service,
    sweeps,
    uploads,
    users,
)
from trainshed_service.api.dependencies import Api
from trainshed_service.api.guard import Guard
from trainshed_service.api.middleware import Compression, ETags
from trainshed_service.api.openapi import DocumentedApp
from trainshed_service.api.problems import HANDLERS
from trainshed_service.backend import Backend
from trainshed_service.dashboard import routes as dashboard

_API = (jobs, sweeps, configs, curves, events, media, files, provenance, uploads, users, service)


def create_app(backend: Backend) -> FastAPI:
    app = DocumentedApp(
        exception_handlers=HANDLERS,
        generate_unique_id_function=lambda route: route.name,
        # Both pages would load their scripts from another site.
        docs_url=None,
        redoc_url=None,
        # Else an OTEL_* variable that is meant for something else would open a connection.
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    app.state.api = Api(backend)
    app.add_middleware(ETags)
    app.add_middleware(Compression)
    app.add_middleware(Guard, api=app.state.api)  # The last one is the outermost.
    for module in (*_API, dashboard):
        app.include_router(module.router)
    return app
