"""What each job was made from: its inputs, its commit and its packages."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from msgspec import to_builtins
from sqlalchemy import Connection, select

from trainshed_core.config.uploads import find_texts, find_uploads
from trainshed_core.protocol import PackageVersions, Used
from trainshed_core.schemas.provenance import JobInput, Provenance
from trainshed_service.store.database import Database
from trainshed_service.store.ownership import hold_attempt, job_row
from trainshed_service.store.states import change
from trainshed_service.store.tables.jobs import job_uploads, jobs, package_sets, uploads
from trainshed_service.store.tables.sweeps import sweeps

MAX_PATHS = 1000


def inherited_git(connection: Connection, config: dict[str, Any], sweep: str | None) -> Any:
    """A trial has its sweep's commit, and a job that runs its source's code has that one's."""
    if sweep and (git := connection.scalar(select(sweeps.c.git).where(sweeps.c.id == sweep))):
        return git
    if not (start := config.get("init_from")):
        return None
    found = select(jobs.c.git, jobs.c.config).where(jobs.c.id == start["job"])
    source = connection.execute(found).first()
    return source.git if source and source.config["code"] == config["code"] else None


class ProvenanceStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def record(self, job_id: str, attempt: int, reports: Iterable[Used]) -> None:
        with self._database.write() as connection:
            key = hold_attempt(connection, job_id, attempt)
            for report in reports:
                if isinstance(report, PackageVersions):
                    change(connection, key, packages=self._keep(connection, report.versions))
                else:
                    change(connection, key, paths_read=to_builtins(report.inputs[:MAX_PATHS]))

    def of(self, job_id: str) -> Provenance:
        stored = select(uploads.c.sha256, uploads.c.size, job_uploads.c.names).join(job_uploads)
        with self._database.read() as connection:
            job = job_row(connection, job_id)
            files = {
                r.sha256: r for r in connection.execute(stored.where(job_uploads.c.job == job.key))
            }
            versions = select(package_sets.c.versions).where(package_sets.c.sha256 == job.packages)
            packages = connection.scalar(versions) or {}
        inputs = [
            JobInput(field=field, name=file.names[0], uploaded=True, size=file.size, sha256=sha256)
            for field, sha256 in find_uploads(job.config).items()
            if (file := files.get(sha256))
        ]
        named = {text.field: text.value for text in find_texts(job.config)}
        for path in job.paths_read or ():
            name = named.get(path["field"], "the file beside the images")
            inputs.append(JobInput(name=name, uploaded=False, **path))
        return Provenance(inputs=inputs, git=job.git, packages=packages)

    def _keep(self, connection: Connection, versions: dict[str, str]) -> str:
        sha256 = hashlib.sha256(json.dumps(versions).encode()).hexdigest()
        statement = self._database.insert(package_sets).on_conflict_do_nothing()
        connection.execute(statement, {"sha256": sha256, "versions": versions})
        return sha256
