"""Jobs and the cluster, laid out for reading."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import compress

from rich.console import Group, RenderableType
from rich.text import Text

from trainshed_client.cli.terminal import facts, print_table, state_text, table, text
from trainshed_client.cli.text import counted, duration, local_time, number, size, values
from trainshed_core.at import At, Operation
from trainshed_core.schemas.cluster import Cluster
from trainshed_core.schemas.history import Epoch
from trainshed_core.schemas.jobs import (
    Artifact,
    Checkpoint,
    Failure,
    Job,
    TimelineEntry,
)
from trainshed_core.schemas.provenance import Provenance
from trainshed_core.schemas.sweeps import Sweep
from trainshed_core.schemas.users import SERVICE_USER

SHOWN_ROWS = 10
"""How many rows each of a job's tables shows."""

_NAME_WIDTH = 60
_SHOWN_METRICS = 2
_MAIN_PACKAGES = ("python", "torch", "trainshed")
_LOSSES: Container[str] = ("loss", "epoch_loss")


def operation_name(operation: Operation) -> str:
    return operation.removeprefix("training_")


def title(job: Job | Sweep) -> str:
    return f"{job.name} ({job.id})" if job.name else job.id


def state_line(job: Job | Sweep) -> Text:
    line = Text.assemble(text(title(job), "bold"), " ", state_text(job.state))
    line.append_text(text(reason(job)))
    if isinstance(job, Job) and job.started_at and job.ended_at:
        line.append(f" ({duration(job.run_seconds)})", "dim")
    return line


def reason(job: Job | Sweep) -> str:
    """What follows the job's state in a sentence. A failure's message is shown apart."""
    if (isinstance(job, Job) and job.error) or not job.reason:
        return ""
    rest = job.reason.removeprefix(job.state)
    return rest if rest != job.reason else f": {job.reason}"


def progress(job: Job) -> str:
    eta = "" if job.eta_seconds is None else f"{duration(job.eta_seconds)} left"
    return "  ".join(filter(None, [_position(job), eta]))


def _position(job: Job) -> str:
    if job.at is None or (job.progress is None and not job.latest):
        return ""
    if job.at.operation in (Operation.EVALUATION, Operation.INFERENCE):
        return _percent(job)
    total = f"/{job.total_iterations:,}" if job.total_iterations else ""
    epoch = f"epoch {job.at.epoch}  " if job.config.get("data") or job.at.epoch else ""
    return f"{epoch}{job.at.iteration + 1:,}{total} iterations"


def results(job: Job) -> list[tuple[str, str]]:
    """The newest values that say how well it does, and then the scores of its model."""
    latest = dict(job.latest)
    training = latest.pop(Operation.TRAINING, {})
    losses = {name: value for name, value in training.items() if name in _LOSSES}
    named = {Operation.TRAINING: losses} | latest
    rows = [(operation_name(operation), values(its)) for operation, its in named.items() if its]
    if job.result and Operation.EVALUATION not in latest:
        scores = values(job.result.metrics)
        rows = [row for row in rows if row != ("validation", scores)]
        rows.append(("result", f"{scores}  (the model of iteration {job.result.iteration:,})"))
    return rows


def failure(error: Failure, whole: bool = False) -> Text:
    """A `JobError` says all in its message, so only the `whole` form has its traceback."""
    traceback = error.traceback or ""
    if not whole and traceback.rstrip().endswith(f"JobError: {error.message}"):
        traceback = ""
    rank = [] if error.rank is None else [f"rank {error.rank}"]
    place = ", ".join(rank + ([_place(error.at)] if error.at else []))
    lines = [text(line) for line in traceback.splitlines()]
    lines += [text(f"Failed at {place}:", "red")] if place else []
    lines += [text(line, "bold red") for line in error.message.splitlines()]
    return Text("\n").join(lines)


def print_jobs(jobs: Sequence[Job], best: Mapping[str, str], sort: str | None = None) -> None:
    """`best` has the id of each metric's best job, which gets a star."""
    metrics = _shown_metrics(jobs, sort)
    losses = {job.id: job.latest.get(Operation.TRAINING, {}).get("loss") for job in jobs}
    # The training loss stands in for the scores of jobs that have none.
    with_loss = any(job.result is None and losses[job.id] is not None for job in jobs)
    with_owner = any(job.owner != SERVICE_USER for job in jobs)

    def score(job: Job, metric: str) -> Text:
        value = job.result.metrics.get(metric) if job.result else None
        return starred("" if value is None else number(value), best.get(metric) == job.id)

    def row(job: Job) -> list[object]:
        name = text(job.name)
        name.truncate(_NAME_WIDTH, overflow="ellipsis")
        cells: list[object] = [job.id, name, *([job.owner] if with_owner else [])]
        cells += [state_text(job.state), _percent(job)]
        cells += [score(job, metric) for metric in metrics]
        if with_loss:
            cells.append("" if (loss := losses[job.id]) is None else number(loss))
        ran = duration(job.run_seconds) if job.started_at else ""
        eta = duration(job.eta_seconds) if job.eta_seconds is not None else ""
        return [*cells, ran, eta, age(job.created_at)]

    scores = [*metrics, "TRAIN LOSS"] if with_loss else metrics
    owner = ["OWNER"] if with_owner else []
    headers = ["ID", "NAME", *owner, "STATE", "DONE", *scores, "RAN", "ETA", "AGE"]
    print_table(headers, [*map(row, jobs)], "NAME")


def _shown_metrics(jobs: Sequence[Job], sort: str | None) -> list[str]:
    """The one that is sorted by, then the commonest, with the loss last among equals."""
    counts = Counter(metric for job in jobs if job.result for metric in job.result.metrics)
    sorted_by = (sort or "").partition("result.")[2]
    ranked = sorted(counts, key=lambda name: (name != sorted_by, -counts[name], name == "loss"))
    return ranked[:_SHOWN_METRICS]


def starred(value: str, is_best: bool) -> Text:
    return text(f"{value} *", "bold green") if is_best else text(value)


def age(time: datetime) -> str:
    return duration((datetime.now(UTC) - time).total_seconds())


def job_facts(job: Job, provenance: Provenance | None = None) -> RenderableType:
    restarts = f"{job.attempt}, after {counted(job.restarts, 'restart')}"
    git = provenance.git if provenance else None
    return facts(
        [
            ("owner", job.owner != SERVICE_USER and job.owner),
            ("labels", "  ".join(f"{key}={value}" for key, value in job.labels.items())),
            ("sweep", job.sweep),
            ("submitted", local_time(job.created_at)),
            ("progress", progress(job)),
            ("ran for", job.run_seconds and duration(job.run_seconds)),
            ("devices", job.devices),
            ("attempt", job.attempt and restarts),
            ("priority", job.priority),
            ("rate scale", job.learning_rate_scale != 1 and number(job.learning_rate_scale)),
            *results(job),
            ("commit", git and git.commit + " (dirty)" * git.dirty),
            ("packages", provenance and _packages(provenance.packages)),
        ]
    )


def _packages(versions: Mapping[str, str]) -> str:
    main = [f"{name} {versions[name]}" for name in _MAIN_PACKAGES if name in versions]
    more = len(versions) - len(main)
    return "  ".join(main) + (f"  and {more:,} more, which --json lists" if more else "")


def job_records(
    job: Job,
    epochs: Sequence[Epoch],
    checkpoints: Sequence[Checkpoint],
    artifacts: Sequence[Artifact],
    timeline: Sequence[TimelineEntry],
    provenance: Provenance,
) -> Iterator[RenderableType]:
    others = job.latest.get(Operation.TRAINING, {}).items()
    series_rows = [[name, number(value)] for name, value in others if name not in _LOSSES]
    epoch_rows = [
        [epoch.epoch, number(epoch.training["loss"]), values(epoch.training_validation)]
        for epoch in epochs
        if "loss" in epoch.training
    ]
    checkpoint_rows = [
        [label, kept.epoch, size(kept.size), values(kept.metrics)]
        for label, kept in zip(_checkpoint_titles(job, checkpoints), checkpoints, strict=True)
    ]
    timeline_rows = [
        [local_time(entry.time), entry.state or entry.kind, _with_user(entry)]
        for entry in timeline
        if entry.kind != "checkpoint"
    ]
    input_rows = [
        [item.field, size(item.size), (item.sha256 or "")[:12], item.name]
        for item in provenance.inputs
    ]
    sections: list[tuple[list[str], Sequence[Sequence[object]]]] = [
        (["SERIES", "LATEST"], series_rows),
        (["EPOCH", "LOSS", "VALIDATION"], epoch_rows),
        (["CHECKPOINT", "EPOCH", "SIZE", "VALIDATION"], checkpoint_rows),
        (["SIZE", "ARTIFACT"], [[size(item.size), item.name] for item in artifacts]),
        (["INPUT", "SIZE", "SHA-256", "NAME"], input_rows),
        (["TIME", "TIMELINE", "REASON"], timeline_rows),
    ]
    for headers, rows in sections:
        if rows:
            yield Group("", table(headers, rows[-SHOWN_ROWS:], headers[-1]))
        if len(rows) > SHOWN_ROWS:
            yield text(f"the last {SHOWN_ROWS} of {len(rows):,}", "dim")


def _checkpoint_titles(job: Job, checkpoints: Sequence[Checkpoint]) -> Iterator[str]:
    """The best checkpoint is the job's model only where its config says so."""
    from trainshed_core.results import best_rules  # It builds config models, which lists need not.

    chosen = [kept for kept in checkpoints if kept.best and best_rules(job.config)]
    for kept in checkpoints:
        marks = ", ".join(
            compress(("best", "model"), (kept.best, kept is (chosen or checkpoints)[-1]))
        )
        yield f"{kept.iteration} ({marks})" if marks else str(kept.iteration)


def _with_user(entry: TimelineEntry) -> str:
    if entry.by in (None, SERVICE_USER) or entry.reason.endswith(f" by {entry.by}"):
        return entry.reason
    return f"{entry.reason} (by {entry.by})"


def cluster_tables(cluster: Cluster) -> Iterator[RenderableType]:
    yield (
        text("ready", "green") if cluster.ready else text(f"not ready: {cluster.reason}", "yellow")
    )
    hosts = {node.id: node.hostname for node in cluster.nodes}
    nodes = [
        [
            node.hostname,
            node.address,
            f"{node.free_cpus}/{node.cpus}",
            f"{node.free_gpus}/{node.gpus}",
            text(node.problem or node.gpu_problem or "", "red"),
        ]
        for node in cluster.nodes
    ]
    devices = [
        [
            device.id,
            hosts.get(device.node, device.node),
            device.kind,
            device.cpus,
            device.state,
            device.job or "",
            "" if device.rank is None else device.rank,
        ]
        for device in cluster.devices
    ]
    if nodes:
        yield Group("", table(["NODE", "ADDRESS", "FREE CPUS", "FREE GPUS", ""], nodes))
    if devices:
        headers = ["DEVICE", "NODE", "KIND", "CPUS", "STATE", "JOB", "RANK"]
        yield Group("", table(headers, devices, "NODE"))


def _percent(job: Job) -> str:
    return "" if job.progress is None else f"{int(job.progress * 100)}%"


def _place(at: At) -> str:
    frame = f", {at.frame.name} {at.frame.iteration}" if at.frame else ""
    return f"{operation_name(at.operation)}, epoch {at.epoch}, iteration {at.iteration}{frame}"
