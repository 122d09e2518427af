"""The schema as the code sees it. A test holds the migrations to it."""

from trainshed_service.store.tables import events, jobs, media, sweeps, users
from trainshed_service.store.tables.base import metadata

__all__ = ["events", "jobs", "media", "metadata", "sweeps", "users"]
