"""`Client`: a method for each call of the HTTP API."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import quote

from trainshed_client.address import Finder
from trainshed_client.artifact_paths import paths_inside
from trainshed_client.errors import Invalid, NotFound, Unreachable
from trainshed_client.submissions import Submissions, several
from trainshed_client.sweeps import Sweeps
from trainshed_client.tables import Curves
from trainshed_client.transport import Model, Transport
from trainshed_client.unpacking import save_unpacked
from trainshed_client.uploading import OnProgress, send
from trainshed_client.users import Tokens, Users
from trainshed_core.at import Operation
from trainshed_core.schemas.cluster import Cluster
from trainshed_core.schemas.comparison import Histories
from trainshed_core.schemas.events import MAX_PAGE, Event, EventPage, Rewind
from trainshed_core.schemas.history import Epoch, Epochs, History, Series, SeriesList
from trainshed_core.schemas.jobs import (
    Artifact,
    Artifacts,
    Checkpoint,
    CheckpointFiles,
    Checkpoints,
    Job,
    JobPage,
    Timeline,
    Upload,
)
from trainshed_core.schemas.logs import LogLine, LogPage
from trainshed_core.schemas.media import MediaPage, MediaSeries, MediaSeriesList
from trainshed_core.schemas.provenance import Provenance
from trainshed_core.schemas.sweeps import Sweep

JobRef = Job | str
FilePath = str | os.PathLike[str]
_CHECKPOINT_TRIES = 3


class Client(Submissions[Job]):
    """Calls one Trainshed service. A `job` argument is a `Job` or its id.

    `url` and `token` default to TRAINSHED_URL and TRAINSHED_TOKEN, else to those of `trainshed
    login`, else to the service that runs from the home folder.

    A request that fails on the way is tried `retries` more times, each for up to `timeout` seconds
    of silence. `wait` and `follow` outlast an outage of `outage_seconds`.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        timeout: float = 60,
        retries: int = 4,
        outage_seconds: float = 600,
    ) -> None:
        super().__init__(Job, Transport(Finder(url, token), timeout, retries), outage_seconds)
        self.users = Users(self._transport)
        self.tokens = Tokens(self._transport)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    @property
    def url(self) -> str:
        return self._transport.finder.find().url

    @property
    def sweeps(self) -> Sweeps:
        """The calls about sweeps, such as `client.sweeps.submit(config)`."""
        return Sweeps(Sweep, self._transport, self.outage_seconds)

    def upload(self, path: FilePath, on_progress: OnProgress | None = None) -> Upload:
        """Store a file, or a folder as a tar. A config names it by the result's `ref`."""
        from trainshed_client.packing import Parcel

        return send(self._transport, Parcel(Path(path)), on_progress)

    def job(self, job: JobRef) -> Job:
        return self._read(job)

    def jobs(
        self,
        state: str | Collection[str] = (),
        label: str | Collection[str] = (),
        *,
        search: str | None = None,
        owner: str | None = None,
        sweep: str | None = None,
        sort: str | None = None,
        after: str | None = None,
        before: str | None = None,
        limit: int | None = None,
    ) -> JobPage:
        """Jobs in any of the states with all the labels, each `key=value` or `key`.

        `sort` is `created_at`, `name`, `run_seconds` or `result.METRIC`, with `-` in front for the
        highest first. The default is the newest first. `sweep` is an id, for that sweep's trials,
        or `none` for the jobs that are no trials.
        """
        filters: dict[str, Any] = {"state": several(state), "label": several(label)}
        filters |= {"search": search, "owner": owner, "sweep": sweep}
        paging = {"sort": sort, "after": after, "before": before, "limit": limit}
        return self._get(JobPage, "/v1/jobs", **filters, **paging)

    def update(
        self,
        job: JobRef,
        *,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int | None = None,
        learning_rate_scale: float | None = None,
    ) -> Job:
        """Change what is not None. `labels` replace all the job's labels."""
        return self._update(
            job,
            name=name,
            labels=None if labels is None else dict(labels),
            priority=priority,
            learning_rate_scale=learning_rate_scale,
        )

    def follow(
        self,
        job: JobRef,
        name: str | None = None,
        *,
        after: str | None = None,
        timeout: float | None = None,
        **filters: Any,
    ) -> Iterator[Event | Rewind]:
        """Each event as it is stored, until the job ends. It takes the filters of `events`.

        At a `Rewind`, drop the events that you hold from its iteration on.
        """
        filters.setdefault("limit", MAX_PAGE)

        def get_page(after: str | None, wait: float) -> EventPage:
            return self.events(job, name, after=after, wait=wait, **filters)

        for page in self._poll(job, timeout).pages(get_page, after):
            if page.rewind:
                yield page.rewind
            yield from page.events

    def follow_logs(
        self, job: JobRef, *, after: str | None = None, timeout: float | None = None, **filters: Any
    ) -> Iterator[LogLine]:
        """Each line as it is stored, until the job ends. It takes `rank` and `attempt`."""
        filters.setdefault("limit", MAX_PAGE)

        def get_page(after: str | None, wait: float) -> LogPage:
            return self.logs(job, after=after, wait=wait, **filters)

        for page in self._poll(job, timeout).pages(get_page, after):
            yield from page.lines

    def events(
        self,
        job: JobRef,
        name: str | None = None,
        *,
        operation: str | None = None,
        rank: int | None = None,
        epoch: int | None = None,
        attempt: int | None = None,
        after: str | None = None,
        limit: int | None = None,
        wait: float | None = None,
    ) -> EventPage:
        filters = {"operation": operation, "rank": rank, "epoch": epoch, "attempt": attempt}
        path = self._path(job, "events")
        return self._get(EventPage, path, name=name, **filters, after=after, limit=limit, wait=wait)

    def logs(
        self,
        job: JobRef,
        *,
        rank: int | None = None,
        attempt: int | None = None,
        after: str | None = None,
        limit: int | None = None,
        tail: int | None = None,
        wait: float | None = None,
    ) -> LogPage:
        paging = {"after": after, "limit": limit, "tail": tail, "wait": wait}
        return self._get(LogPage, self._path(job, "logs"), rank=rank, attempt=attempt, **paging)

    def history(
        self,
        job: JobRef,
        name: str = "loss",
        *,
        operation: str | None = None,
        points: int | None = None,
        rank: int | None = None,
        start: int | None = None,
        end: int | None = None,
    ) -> History:
        """A curve of at most `points` points. Without `rank`, the weighted mean over ranks.

        Without `operation`, the first that has the series: training, validation, then the others.
        """
        operation = operation or self._operation_with(name, [job])
        query = {"operation": operation, "points": points, "rank": rank, "start": start, "end": end}
        return self._get(History, self._path(job, "history"), name=name, **query)

    def histories(self, jobs: Iterable[JobRef], name: str = "loss", **query: Any) -> Curves:
        """One curve of each job, by id. It takes the arguments of `history`."""
        ids = [job if isinstance(job, str) else job.id for job in jobs]
        query["operation"] = query.get("operation") or self._operation_with(name, ids)
        return Curves(self._get(Histories, "/v1/history", job=ids, name=name, **query).histories)

    def _operation_with(self, name: str, jobs: Iterable[JobRef]) -> Operation | None:
        for job in jobs:
            if logged := {each.operation for each in self.series(job) if each.name == name}:
                return min(logged, key=list(Operation).index)
        return None

    def epochs(self, job: JobRef) -> list[Epoch]:
        return self._get(Epochs, self._path(job, "epochs")).epochs

    def series(self, job: JobRef) -> list[Series]:
        return self._get(SeriesList, self._path(job, "series")).series

    def media_series(self, job: JobRef) -> list[MediaSeries]:
        """The names under which the job has logged images and texts."""
        return self._get(MediaSeriesList, self._path(job, "media")).series

    def media(
        self,
        job: JobRef,
        name: str | None = None,
        *,
        operation: str | None = None,
        rank: int | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> MediaPage:
        filters = {"name": name, "operation": operation, "rank": rank}
        return self._get(
            MediaPage, self._path(job, "media/items"), **filters, after=after, limit=limit
        )

    def media_content(self, job: JobRef, item: int) -> bytes:
        """The PNG file or the UTF-8 text of the item with this `id`."""
        return self._transport.request("GET", self._path(job, f"media/items/{item:d}")).content

    def checkpoints(self, job: JobRef) -> list[Checkpoint]:
        return self._get(Checkpoints, self._path(job, "checkpoints")).checkpoints

    def checkpoint_files(self, job: JobRef, checkpoint: str | int = "latest") -> CheckpointFiles:
        """What a script saved in its checkpoint: `latest`, `best` or an iteration's."""
        path = self._path(job, f"checkpoints/{quote(str(checkpoint))}/files")
        return self._get(CheckpointFiles, path)

    def artifacts(self, job: JobRef) -> list[Artifact]:
        return self._get(Artifacts, self._path(job, "artifacts")).artifacts

    def timeline(
        self, job: JobRef, *, after: str | None = None, limit: int | None = None
    ) -> Timeline:
        return self._get(Timeline, self._path(job, "timeline"), after=after, limit=limit)

    def provenance(self, job: JobRef) -> Provenance:
        """Its inputs' names and hashes, its git commit and the versions of its packages."""
        return self._get(Provenance, self._path(job, "provenance"))

    def download_inputs(self, job: JobRef, folder: FilePath) -> list[Path]:
        """Save the job's uploads, and a config that runs it again. That is the first path."""
        from trainshed_client.inputs import save_inputs

        def download(sha256: str, file: Path) -> Path:
            return self._transport.download(self._path(job, f"inputs/{sha256}"), {}, file)

        # A script has no use for the built-in loop's defaults.
        query = {"defaults": not self.job(job).config.get("script")}
        config = self._transport.request("GET", self._path(job, "config"), query).content
        return save_inputs(config, self.provenance(job), Path(folder), download)

    def download_model(
        self, job: JobRef, file: FilePath, checkpoint: str | int | None = None
    ) -> Path:
        """Save the weights as safetensors. `checkpoint` is `latest`, `best` or an iteration."""
        return self._transport.download(
            self._path(job, "model"), {"checkpoint": checkpoint}, Path(file)
        )

    def download_pretrained(
        self, job: JobRef, folder: FilePath, checkpoint: str | int | None = None
    ) -> list[Path]:
        """Save a folder that `from_pretrained` loads. Of a PEFT model, it has the adapter alone."""
        query = {"checkpoint": checkpoint, "format": "pretrained"}
        return save_unpacked(
            Path(folder),
            lambda file: self._transport.download(self._path(job, "model"), query, file),
        )

    def download_checkpoint(
        self, job: JobRef, folder: FilePath, checkpoint: str | int = "latest"
    ) -> list[Path]:
        """Save the files of a script's checkpoint: `latest`, `best` or an iteration's."""
        for _ in range(_CHECKPOINT_TRIES - 1):
            with suppress(NotFound):  # A running job may replace the checkpoint meanwhile.
                return self._download_checkpoint(job, Path(folder), checkpoint)
        return self._download_checkpoint(job, Path(folder), checkpoint)

    def _download_checkpoint(self, job: JobRef, folder: Path, checkpoint: str | int) -> list[Path]:
        found = self.checkpoint_files(job, checkpoint)
        below = self._path(job, f"checkpoints/{found.iteration}/files")
        files = paths_inside(folder, (file.name for file in found.files))
        return [
            self._transport.download(f"{below}/{quote(name)}", {}, file)
            for file, name in files.items()
        ]

    def download_artifact(self, job: JobRef, name: str, file: FilePath) -> Path:
        return self._transport.download(self._path(job, f"artifacts/{quote(name)}"), {}, Path(file))

    def download_artifacts(self, job: JobRef, folder: FilePath) -> list[Path]:
        files = paths_inside(Path(folder), (item.name for item in self.artifacts(job)))
        return [self.download_artifact(job, name, file) for file, name in files.items()]

    def export_history(self, job: JobRef, file: FilePath, name: str = "loss", **query: Any) -> Path:
        """Save a curve as CSV, or as Parquet if `file` ends so. It takes `history`'s arguments."""
        query |= {"name": name, "format": _format(file)}
        query["operation"] = query.get("operation") or self._operation_with(name, [job])
        return self._transport.download(self._path(job, "history"), query, Path(file))

    def export_events(self, job: JobRef, file: FilePath, **filters: Any) -> Path:
        """Save all events as CSV, or as Parquet if `file` ends so. It takes `events`' filters."""
        filters["format"] = _format(file)
        return self._transport.download(self._path(job, "events/export"), filters, Path(file))

    def cluster(self) -> Cluster:
        return self._get(Cluster, "/v1/cluster")

    def schema(self) -> dict[str, Any]:
        """The config's JSON Schema."""
        return dict(self._transport.request("GET", "/v1/schema").json())

    def metrics(self) -> str:
        """In the text format of Prometheus."""
        return self._transport.request("GET", "/metrics").text

    def whoami(self) -> Literal["write", "read"]:
        return self.users.me().access

    def healthy(self) -> bool:
        return self._answers("/healthz")

    def ready(self) -> bool:
        """Whether a job would start without delay."""
        return self._answers("/readyz")

    def _answers(self, path: str) -> bool:
        try:
            return self._transport.request("GET", path, retry=False).is_success
        except (Unreachable, NotFound):
            return False

    def _get(self, model: type[Model], path: str, /, **query: Any) -> Model:
        return self._transport.call(model, "GET", path, query)


def _format(file: FilePath) -> str:
    suffix = Path(file).suffix.lower()
    if suffix not in ("", ".csv", ".parquet"):
        raise Invalid.of({"": f"cannot write a {suffix} file; give a .csv or a .parquet"})
    return suffix[1:] or "csv"
