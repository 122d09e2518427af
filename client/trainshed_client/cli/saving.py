"""A job's results as local files."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from pydantic_core import to_json

from trainshed_client.artifact_paths import local_path
from trainshed_client.client import Client
from trainshed_client.errors import Invalid, NotFound
from trainshed_core.at import Operation
from trainshed_core.schemas.base import Schema
from trainshed_core.schemas.history import MAX_POINTS
from trainshed_core.schemas.jobs import Job, State
from trainshed_core.schemas.sweeps import Sweep

MODEL, HISTORY, EPOCHS, JOB = "model.safetensors", "history.csv", "epochs.json", "job.json"
SWEEP, EVENTS = "sweep.json", "events.csv"
ARTIFACTS, CHECKPOINT = "artifacts", "checkpoint"
PREDICTION_SUFFIXES = (".csv", ".npy")


def save(client: Client, done: Job | Sweep, folder: Path) -> list[Path]:
    """A job; or a sweep's best job, with the sweep and all its trials beside it."""
    if isinstance(done, Job):
        return save_job(client, done, folder)
    best = done.best and done.best.job
    files = save_job(client, client.job(best), folder) if best else []
    folder.mkdir(parents=True, exist_ok=True)
    record = {"sweep": done, "trials": client.sweeps.trials(done, sort="best")}
    (folder / SWEEP).write_bytes(to_json(record, indent=2))
    return [*files, folder / SWEEP]


def save_job(client: Client, job: Job, folder: Path, checkpoint: str | None = None) -> list[Path]:
    """Whatever the job has. Its artifacts get a folder of their own, so that no name can clash.

    What was saved there of another job goes, once this one's files are in place. But that job's
    model may be the only copy, so a job that has none to replace it is saved in a subfolder.
    """
    is_script, kept = bool(job.config.get("script")), client.checkpoints(job)
    has_model = bool(checkpoint or kept) and not is_script
    if not has_model and (folder / MODEL).exists() and saved_job(folder) not in (None, job.id):
        folder /= job.id
    earlier = _saved_files(client, folder)
    files = []
    if has_model:
        files.append(client.download_model(job, folder / MODEL, checkpoint))
    elif checkpoint or kept:
        which = checkpoint or ("best" if any(each.best for each in kept) else "latest")
        files += client.download_checkpoint(job, folder / CHECKPOINT, which)
    if (curves := _curves_file(job)) == HISTORY:
        query = {"operation": Operation.TRAINING, "points": MAX_POINTS}
        files.append(client.export_history(job, folder / HISTORY, "loss", **query))
    elif curves == EVENTS:
        files.append(client.export_events(job, folder / EVENTS))
    folder.mkdir(parents=True, exist_ok=True)
    for name, record in {EPOCHS: client.epochs(job), JOB: job}.items():
        if record:
            (folder / name).write_bytes(to_json(record, indent=2, inf_nan_mode="strings"))
            files.append(folder / name)
    files += client.download_artifacts(job, folder / ARTIFACTS)
    for file in earlier - set(files):
        file.unlink()
    return files


def _curves_file(job: Job) -> str | None:
    """A script without a `loss` has no series that is known to be the main one, so all go."""
    if "loss" in job.latest.get(Operation.TRAINING, {}):
        return HISTORY
    return EVENTS if job.config.get("script") and job.latest else None


class _SavedJob(Schema):
    """What the job.json of every release holds."""

    id: str
    state: State


def saved_job(folder: Path) -> str | None:
    """The id of the job whose results `folder` holds."""
    try:
        return _SavedJob.model_validate_json((folder / JOB).read_bytes()).id
    except (OSError, ValueError):
        return None


def _saved_files(client: Client, folder: Path) -> set[Path]:
    """Of its subfolders only the files that the service names: the user may have added some."""
    if (job_id := saved_job(folder)) is None:
        return set()
    files = {folder / name for name in (HISTORY, EPOCHS, SWEEP)}
    with suppress(NotFound):
        files |= _present(folder / ARTIFACTS, (item.name for item in client.artifacts(job_id)))
        if curves := _curves_file(client.job(job_id)):
            files.add(folder / curves)
        for kept in client.checkpoints(job_id) if (folder / CHECKPOINT).is_dir() else []:
            saved = client.checkpoint_files(job_id, kept.iteration).files
            files |= _present(folder / CHECKPOINT, (file.name for file in saved))
    return set(filter(Path.is_file, files))


def _present(folder: Path, names: Iterable[str]) -> set[Path]:
    return {local_path(folder, name) for name in names}.intersection(folder.rglob("*"))


def save_artifact(
    client: Client, job: Job, name: str, output: Path, checkpoint: str | None = None
) -> Path:
    """Into the file `output`, or the folder if it is one or has no suffix."""
    if is_folder(output):
        output = local_path(output, PurePosixPath(name).name)
    if name == MODEL and all(item.name != name for item in client.artifacts(job)):
        return client.download_model(job, output, checkpoint)
    return client.download_artifact(job, name, output)


def save_predictions(client: Client, job: Job, output: Path) -> list[Path]:
    """A file whose suffix promises another format than the job wrote gets the true one added."""
    names = [item.name for item in client.artifacts(job)]
    files = []
    for name in (name for name in names if PurePosixPath(name).stem == "predictions"):
        suffix = PurePosixPath(name).suffix
        fits = is_folder(output) or output.suffix.lower() == suffix
        target = output if fits else output.with_name(output.name + suffix)
        files.append(save_artifact(client, job, name, target))
    return files


def is_folder(path: Path) -> bool:
    return path.is_dir() or not path.suffix


def check_folder(folder: Path) -> None:
    """Find out now, rather than after hours of training, that nothing can be saved there."""
    if folder.exists() and not folder.is_dir():
        raise Invalid.of({"--output": f"{folder} is a file; give a folder"})
    folder.mkdir(parents=True, exist_ok=True)
