"""From a posted config to a queued job."""

from contextlib import suppress
from typing import Any, NamedTuple

from trainshed_core.config import JobConfig
from trainshed_core.config.base import Python
from trainshed_core.config.inheritance import inherit
from trainshed_core.config.job import Devices, InitFrom
from trainshed_core.config.parsing import Parsed
from trainshed_core.config.problems import ConfigError
from trainshed_core.config.uploads import find_texts, find_uploads
from trainshed_core.config.validation import validate
from trainshed_core.errors import Problem
from trainshed_core.protocol import FileInfo
from trainshed_core.schemas.jobs import Job
from trainshed_core.schemas.provenance import Git
from trainshed_core.tensor_files import MODEL, belongs_to
from trainshed_service import housekeeping, layout
from trainshed_service.api.callers import Caller
from trainshed_service.backend import Backend
from trainshed_service.columns import missing_targets
from trainshed_service.errors import Conflict, Invalid, NotFound
from trainshed_service.scheduler.policy import never_fits, shape_of
from trainshed_service.script_checks import check_same_kind, check_script_is_there
from trainshed_service.store.checkpoints import StoredCheckpoint
from trainshed_service.store.jobs import Idempotency, new_job_id
from trainshed_service.store.store import Store
from trainshed_service.store.trials import NewTrial
from trainshed_service.store.uploads import NO_SUCH_UPLOAD
from trainshed_service.webhooks import check_notify

_COPY_TRIES = 3
_REPLACED = "A job replaces its older checkpoints as it goes, so name one of those, or `latest`"


class _Start(NamedTuple):
    """The checkpoint in `init_from`."""

    iteration: int
    folder: str
    files: list[FileInfo]
    keeper: str
    """The job that has the files: their own, or a fork that has outlasted them."""


def submit(
    backend: Backend,
    caller: Caller,
    posted: Parsed,
    key: str | None = None,
    dry_run: bool = False,
    git: Git | None = None,
) -> Job:
    """Queue the job that `posted` describes, or give the one that has this Idempotency-Key."""
    values, lines = posted
    idempotency = Idempotency.of(caller.name, key, values) if key and not dry_run else None
    # First, since what made the earlier request valid, such as a checkpoint, may be gone by now.
    if idempotency and (earlier := backend.store.jobs.repeated(idempotency)):
        return earlier
    try:
        if dry_run:
            return backend.store.jobs.preview(preview(backend, caller, values), caller.name)
        return _create(
            backend, _allowed(backend, caller, values), caller.name, idempotency, git=git
        )
    except ConfigError as error:
        raise error.with_lines(lines) from None


def submit_trial(backend: Backend, values: dict[str, Any], trial: NewTrial, owner: str) -> Job:
    """Its owner was allowed the sweep. Limits that were set since then make the trial wait."""
    return _create(backend, _checked(backend, values), owner, None, trial)


def preview(backend: Backend, caller: Caller, values: dict[str, Any]) -> dict[str, Any]:
    """The config that a job would be stored with. Raises `ConfigError`."""
    config = _allowed(backend, caller, values)
    return _pinned(config, _start_of(backend.store, config))


def upload_problems(store: Store, caller: Caller, values: dict[str, Any]) -> list[Problem]:
    """An upload that is private to others is refused as if it were not there."""
    wanted = find_uploads(values)
    private = store.uploads.private(set(wanted.values())) if wanted else {}
    return [
        Problem(field, NO_SUCH_UPLOAD)
        for field, sha256 in wanted.items()
        if not caller.may_use_upload(private.get(sha256))
    ]


def priority_problem(store: Store, caller: Caller, priority: int) -> str | None:
    highest = store.users.account(caller.name).max_priority
    if highest is None or priority <= highest:
        return None
    return f"is above your max_priority of {highest}; lower it, or ask an admin"


def _devices_problem(backend: Backend, caller: Caller, devices: Devices) -> Problem | None:
    most, least = (
        backend.store.users.account(caller.name).max_devices,
        devices.min_count or devices.count,
    )
    if most is None:
        return None
    why = f"above your max_devices of {most}; ask for fewer, or ask an admin"
    if least > most:
        return Problem("devices.min_count" if devices.min_count else "devices.count", f"is {why}")
    nodes = backend.scheduler.cluster.nodes  # Until they are known, the scheduler alone decides.
    weight = least * shape_of(devices, not nodes or any(node.gpus for node in nodes)).weight
    if weight > most:
        return Problem("devices.cpus_per_device", f"makes the job count as {weight} devices, {why}")
    return None


def _allowed(backend: Backend, caller: Caller, values: dict[str, Any]) -> JobConfig:
    """The config, if it is valid and this caller may submit it."""
    config, store = _checked(backend, values), backend.store
    check_notify(config.notify, backend.settings)
    problems = upload_problems(store, caller, config.model_dump(mode="json"))
    if not problems:  # The refusal names the file's columns, which only its users may see.
        problems += missing_targets(backend.storage, config)
    if "priority" in values and (why := priority_problem(store, caller, config.priority)):
        problems.append(Problem("priority", why))
    if problem := _devices_problem(backend, caller, config.devices):
        problems.append(problem)
    if problems:
        raise ConfigError(problems)
    return config


def _checked(backend: Backend, values: dict[str, Any]) -> JobConfig:
    if "sweep" in values:
        raise ConfigError.at("sweep", "makes this a sweep's config; post it to /v1/sweeps")
    config = validate(JobConfig, inherited(backend.store, values))
    _check(backend, config)
    check_script_is_there(backend, config)
    return config


def inherited(store: Store, values: dict[str, Any]) -> dict[str, Any]:
    """Fill a config that has `init_from` and no `model` from the job that it starts from."""
    if values.get("init_from") is None:
        return values
    init_from = validate(InitFrom, values["init_from"], at=("init_from",))
    source = _source(store, init_from, or_a_fork="model" in values)
    check_same_kind(source, values)
    return values if "model" in values else inherit(source.config, values)


def _source(store: Store, init_from: InitFrom, or_a_fork: bool = False) -> Job:
    try:
        return store.jobs.get(init_from.job)
    except NotFound as error:
        if or_a_fork and (fork := _fork_with_copy(store, init_from, weights_only=True)):
            return store.jobs.get(fork)
        raise ConfigError.at("init_from.job", str(error)) from None


def _check(backend: Backend, config: JobConfig) -> None:
    """What the config alone cannot tell."""
    values = config.model_dump(mode="json")
    broken = "not a whole upload ref; use the `ref` that POST /v1/uploads gives"
    problems = [Problem(text.field, broken) for text in find_texts(values) if text.is_broken_ref]
    try:
        backend.store.uploads.of(values)
    except Invalid as error:
        problems += error.problems
    if why := never_fits(config.devices, backend.scheduler.cluster):
        problems.append(Problem("devices.count", f"{why}; ask for fewer devices, or other ones"))
    gpus = config.environment.vars.get("CUDA_VISIBLE_DEVICES")
    if gpus is not None and (gpus or config.devices.kind != "cpu"):
        why = "the service sets it to the job's GPUs; remove it, and ask for them under `devices`"
        problems.append(Problem("environment.vars.CUDA_VISIBLE_DEVICES", why))
    is_built_in = config.model is not None and not isinstance(config.model, Python)
    if config.operation != "training" and is_built_in and config.init_from is None:
        why = f"a built-in model has only random weights, so an {config.operation} job needs it"
        problems.append(Problem("init_from", f"is missing: {why}; name the job that trained it"))
    if problems:
        raise ConfigError(problems)


def _start_of(store: Store, config: JobConfig) -> _Start | None:
    init_from = config.init_from
    if init_from is None:
        return None
    try:
        start = store.checkpoints.find(init_from.job, init_from.checkpoint)
    except NotFound as error:
        if fork := _fork_with_copy(store, init_from, _takes_weights_only(config)):
            assert isinstance(init_from.checkpoint, int)
            return _Start(
                init_from.checkpoint, layout.init(fork), store.files.of(fork, "init"), fork
            )
        _source(store, init_from)
        is_replaced = isinstance(init_from.checkpoint, int) and store.checkpoints.of(init_from.job)
        why = f"{error}. {_REPLACED}" if is_replaced else str(error)
        raise ConfigError.at("init_from.checkpoint", why) from None
    if not _takes_weights_only(config):
        _expect_work_left(config, _source(store, init_from), start)
    return _Start(start.iteration, start.folder, start.files, init_from.job)


def _takes_weights_only(config: JobConfig) -> bool:
    return config.operation != "training" or bool(
        config.init_from and config.init_from.weights_only
    )


def _fork_with_copy(store: Store, init_from: InitFrom, weights_only: bool) -> str | None:
    """A job that started from this very checkpoint, and so has a copy of what is needed of it."""
    for job_id, config in store.files.forks_of(init_from.job):
        is_whole = config["operation"] == "training" and not config["init_from"]["weights_only"]
        if config["init_from"]["checkpoint"] == init_from.checkpoint and (is_whole or weights_only):
            return job_id
    return None


def _expect_work_left(config: JobConfig, source: Job, start: StoredCheckpoint) -> None:
    """As far as the rows tell: only at a job's end do they say that an epoch is complete."""
    iterations = start.iteration + 1
    at_end = iterations == source.total_iterations and source.config["iterations"] is None
    for field, done in (("iterations", iterations), ("epochs", start.epoch + at_end)):
        if (limit := getattr(config, field)) is not None and limit <= done:
            why = f"the checkpoint has done {done:,} already, and they count"
            remedy = "raise it, or set init_from.weights_only to count from 0"
            raise ConfigError.at(field, f"{why}; {remedy}")


def _pinned(config: JobConfig, start: _Start | None) -> dict[str, Any]:
    """The config to store, in which `latest` and `best` have become an iteration."""
    values = config.model_dump(mode="json")
    if start:
        values["init_from"]["checkpoint"] = start.iteration
    return values


def _create(
    backend: Backend,
    config: JobConfig,
    owner: str,
    idempotency: Idempotency | None,
    trial: NewTrial | None = None,
    git: Git | None = None,
) -> Job:
    job_id = new_job_id()
    if config.init_from is None:
        return backend.store.jobs.create(
            job_id, _pinned(config, None), idempotency, trial=trial, owner=owner, git=git
        )
    weights_only = _takes_weights_only(config)
    # The job gets a copy of its own, so that the source may be deleted before it starts.
    for _ in range(_COPY_TRIES):
        start = _start_of(backend.store, config)
        assert start is not None
        files = [file for file in start.files if belongs_to(MODEL, file.name) or not weights_only]
        store, storage, folder = backend.store, backend.storage, layout.job(job_id)
        # A source that is still running may replace that checkpoint meanwhile.
        with suppress(FileNotFoundError), housekeeping.awaiting_job(store, storage, folder):
            copies = {layout.checkpoint_file(job_id, layout.init(job_id), f): f for f in files}
            for path, file in copies.items():
                storage.copy(layout.checkpoint_file(start.keeper, start.folder, file), path)
            scale = 1.0 if weights_only else store.jobs.scale_after(start.keeper, start.iteration)
            return store.jobs.create(
                job_id, _pinned(config, start), idempotency, files, scale, trial, owner, git
            )
    raise Conflict(
        f"the files of job {config.init_from.job}'s checkpoint are gone; pause that job if it is "
        "running, or name another checkpoint"
    )
