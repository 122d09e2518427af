"""`trainshed run --local`: hands a config to the full package's loop, in this very process."""

import sys
import tempfile
from importlib import import_module
from pathlib import Path

from trainshed_client import full_package
from trainshed_client.cli import saving
from trainshed_client.draft import Draft
from trainshed_client.errors import Invalid, TrainshedError
from trainshed_client.packing import Parcel
from trainshed_core.config import JobConfig
from trainshed_core.config.parsing import parse_config_text
from trainshed_core.config.uploads import find_uploads
from trainshed_core.config.validation import validate
from trainshed_core.errors import JobError


def run_here(draft: Draft, source: Path, output: Path | None, as_json: bool) -> int:
    """Gives the exit code. `source` is the file that `draft` was read from."""
    full_package.require("`trainshed run --local`")
    problems = {}
    if draft.values.get("init_from"):
        problems["init_from"] = "another job's checkpoint is in the service; leave out --local"
    for field in find_uploads(draft.values):
        problems[field] = "an upload is in the service; with --local, give the file's path"
    model = draft.values.get("model")
    is_built_in = isinstance(model, dict) and "factory" not in model
    if is_built_in and draft.values.get("operation") in ("evaluation", "inference"):
        problems["operation"] = "a built-in model's weights are in the service; leave out --local"
    if problems:
        raise Invalid.of(problems)
    draft.check()
    if output:
        saving.check_folder(output)
    values = parse_config_text(draft.json(lambda parcel: str(parcel.path)))
    # The one place where the client loads the workers: a profiler or debugger would not follow
    # it into another process.
    local = import_module("trainshed.local.run")
    # A pipe cannot be read again, and a program that calls `main` must not be started again.
    may_restart = source.is_file() and "--local" in sys.orig_argv
    try:
        local.set_up_process(validate(JobConfig, values), may_restart)
        with tempfile.TemporaryDirectory() as folder:
            code = draft.values.get("code")
            if values.get("script") and isinstance(code, Parcel) and code.is_folder:
                values["code"] = str(_pack(code, Path(folder)))
            status: int = local.run_job(validate(JobConfig, values), output, as_json)
    except JobError as error:
        raise TrainshedError(str(error)) from None
    if output and status == 0 and saving.saved_job(output):
        for name in (saving.HISTORY, saving.EPOCHS, saving.JOB):  # They tell of an earlier model.
            (output / name).unlink(missing_ok=True)
    return status


def _pack(code: Parcel, folder: Path) -> Path:
    """A script runs in a copy of its folder, which must hold only what would be uploaded."""
    with (folder / code.name).open("wb") as file:
        file.writelines(code.chunks())
    return folder / code.name
