"""The queries of the job list: its filters, its orders and its best jobs."""

import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, Table, Text, exists, func, select

from trainshed_core.config.validation import unknown
from trainshed_core.results import Mode, mode_of
from trainshed_core.schemas.jobs import Job, State
from trainshed_service.errors import Invalid
from trainshed_service.store.paging import Order
from trainshed_service.store.tables.jobs import job_labels, job_results, jobs
from trainshed_service.store.values import storable

MAX_RANKED_METRICS = 20
"""The most metrics whose best job a page names."""

_SORTED_CHARACTERS = 100  # A cursor holds them, and must fit a URL.
_SORT_VALUES: dict[str, ColumnElement[Any] | None] = {
    "created_at": None,
    "name": func.nullif(func.substr(jobs.c.folded_name, 1, _SORTED_CHARACTERS), "", type_=Text),
    "run_seconds": jobs.c.run_milliseconds,
}


def fold(text: str) -> str:
    """`text` without case or accents. Neither database can do that alike for all of Unicode."""
    letters = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


@dataclass(frozen=True)
class JobFilter:
    states: Collection[State] = ()
    """Any of these."""
    labels: Collection[str] = ()
    """All of these, each `key=value` or `key`."""
    search: str | None = None
    sweep: str | None = None
    """The id of the sweep whose trials they are, or `none`."""
    owner: str | None = None
    ids: Collection[str] = ()
    """Any of these."""

    def conditions(self) -> list[ColumnElement[bool]]:
        conditions = [_has_label(storable(label)) for label in self.labels]
        if self.owner:
            conditions.append(jobs.c.owner == storable(self.owner))
        if self.states:
            conditions.append(jobs.c.state.in_(self.states))
        if self.ids:
            conditions.append(jobs.c.id.in_([storable(job_id) for job_id in self.ids]))
        if self.search:
            conditions.append(is_found(jobs, self.search))
        if self.sweep:
            sweep_id = None if self.sweep == "none" else storable(self.sweep)
            conditions.append(jobs.c.sweep == sweep_id)
        return conditions


def is_found(table: Table, search: str) -> ColumnElement[bool]:
    """Whether `search` is a part of a row's name, or the start of its id."""
    search = fold(storable(search))
    in_name = table.c.folded_name.contains(search, autoescape=True)
    return in_name | table.c.id.startswith(search, autoescape=True)


def _has_label(label: str) -> ColumnElement[bool]:
    key, has_value, value = label.partition("=")
    matches = job_labels.c.name == key
    if has_value:
        matches &= job_labels.c.value == value
    elif ":" in label:  # Either a key that has a colon, or `key:value`.
        matches |= job_labels.c.name + ":" + job_labels.c.value == label
    return exists().where(job_labels.c.job == jobs.c.key, matches)


def sorted_jobs(which: JobFilter, sort: str) -> tuple[Select[Any], Order]:
    """The jobs that match, and the order that `sort` names. Among equals the newest is first."""
    rows = select(jobs.c.key).where(*which.conditions())
    # A `+` in a URL arrives as a space.
    field, descends = sort.lstrip("+- "), sort.startswith("-")
    metric = storable(field.removeprefix("result."))
    if field.startswith("result.") and metric:
        of_metric = (job_results.c.job == jobs.c.key) & (job_results.c.name == metric)
        rows = rows.select_from(jobs.outerjoin(job_results, of_metric))
        return rows, Order(sort, jobs.c.key, True, job_results.c.value, descends)
    if field not in _SORT_VALUES:
        raise Invalid({"sort": unknown("sort", field, [*_SORT_VALUES, "result.METRIC"])})
    value = _SORT_VALUES[field]
    return rows, Order(sort, jobs.c.key, descends or value is not None, value, descends)


def metric_modes(shown: Sequence[Job]) -> dict[str, Mode]:
    """Which way the metrics of these jobs' results improve, where that is known."""
    modes: dict[str, Mode | None] = {}
    for job in shown:
        for metric in job.result.metrics if job.result else ():
            if metric not in modes and len(modes) < MAX_RANKED_METRICS:
                modes[metric] = mode_of(job.config, metric)
    return {metric: mode for metric, mode in modes.items() if mode}


def best_jobs(connection: Connection, which: JobFilter, modes: dict[str, Mode]) -> dict[str, str]:
    """For each of these metrics, the id of the best of all the jobs that match."""
    ranked = select(jobs.c.id).join_from(job_results, jobs).where(*which.conditions()).limit(1)
    best = {}
    for metric, mode in modes.items():
        by_value = job_results.c.value.desc() if mode == "max" else job_results.c.value.asc()
        query = ranked.where(job_results.c.name == metric).order_by(by_value, jobs.c.key.desc())
        if job_id := connection.scalar(query):
            best[metric] = job_id
    return best
