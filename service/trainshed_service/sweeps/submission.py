"""From a posted config with a `sweep` key to a stored sweep."""

from typing import Any

from trainshed_core.config import JobConfig
from trainshed_core.config.parsing import Parsed
from trainshed_core.config.problems import ConfigError
from trainshed_core.config.trials import check_sweep
from trainshed_core.schemas.provenance import Git
from trainshed_core.schemas.sweeps import Sweep
from trainshed_service import submission
from trainshed_service.api.callers import Caller
from trainshed_service.backend import Backend
from trainshed_service.store.jobs import Idempotency
from trainshed_service.sweeps.reconciler import Reconciler


def submit(
    backend: Backend,
    caller: Caller,
    posted: Parsed,
    key: str | None,
    dry_run: bool,
    git: Git | None = None,
) -> Sweep:
    """Store the sweep that `posted` describes, or give the one that has this Idempotency-Key."""
    values, lines = posted
    sweeps = backend.store.sweeps
    idempotency = Idempotency.of(caller.name, key, values) if key and not dry_run else None
    if idempotency and (earlier := sweeps.repeated(idempotency)):
        return earlier
    try:
        config, example = _settled(backend, caller, values)
    except ConfigError as error:
        raise error.with_lines(lines) from None
    if dry_run:
        return sweeps.preview(config, caller.name)
    sweep = sweeps.create(
        config, example.devices.model_dump(mode="json"), idempotency, caller.name, git
    )
    if example.init_from is None:
        return sweep
    # Its first trial copies the checkpoint before we answer, so the source may go right after.
    Reconciler(backend).reconcile([sweep.id])
    return sweeps.get(sweep.id, caller.acts_for)


def _settled(
    backend: Backend, caller: Caller, values: dict[str, Any]
) -> tuple[dict[str, Any], JobConfig]:
    """The config to store, which means the same for the last trial as for the first."""

    def check(trial: dict[str, Any]) -> JobConfig:
        return JobConfig.model_validate(submission.preview(backend, caller, trial))

    # First, so that a parameter changes one key of an inherited section and keeps the others.
    values = submission.inherited(backend.store, values)
    settings, example = check_sweep(values, check)
    config = values | {"sweep": settings.model_dump(mode="json")}
    # The sweep keeps, and so shares, even an upload that every trial replaces.
    if problems := submission.upload_problems(backend.store, caller, config):
        raise ConfigError(problems)
    if example.notify:
        config["notify"] = example.notify.model_dump(mode="json")
    return config, example
