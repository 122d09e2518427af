"""The tables of jobs and their files. Times are milliseconds since 1970, UTC."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    Table,
    Text,
    false,
    true,
)

from trainshed_service.store.tables.base import metadata

Json = JSON(none_as_null=True)

jobs = Table(
    "jobs",
    metadata,
    Column("key", Integer, primary_key=True),  # in order of submission, and never used again
    Column("id", Text, nullable=False, unique=True),
    Column("name", Text, nullable=False),
    Column("folded_name", Text, nullable=False),  # without case or accents, to search and sort by
    Column("owner", Text, nullable=False),
    Column("labels", Json, nullable=False),
    Column("config", Json, nullable=False),
    Column("sweep", Text),  # the id of the sweep that it is a trial of
    Column("notify", Json),  # that part of the config, kept apart since its URL is a secret
    Column("from_fenced", Boolean, nullable=False, server_default=false()),  # see store/trust.py
    Column("git", Json),
    Column("packages", Text),  # the hash of a row of `package_sets`
    Column("paths_read", Json),
    Column("idempotency_key", Text, unique=True),
    Column("request_hash", Text),
    Column("state", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("error", Json),  # the last failure, kept after a restart to tell when it repeats
    Column("attempt", Integer, nullable=False),
    Column("restarts", Integer, nullable=False),
    Column("priority", Integer, nullable=False),
    Column("learning_rate_scale", Double, nullable=False),
    Column("pausing", Boolean, nullable=False),
    Column("pausable", Boolean, nullable=False, server_default=true()),
    Column("stop_reason", Text),  # set once it is asked to finish early
    Column("devices", Integer, nullable=False),
    Column("device_kind", Text),  # what `auto` came to at the first start
    Column("at", Json),
    Column("progress", Double),
    Column("total_iterations", BigInteger),
    Column("eta_seconds", Double),
    Column("result", Json),
    Column("run_milliseconds", BigInteger, nullable=False),
    Column("counted_at", BigInteger),  # up to when run_milliseconds has been counted
    Column("uncharged_milliseconds", BigInteger, nullable=False),  # of devices: see store/usage.py
    Column("not_before", BigInteger, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("started_at", BigInteger),
    Column("ended_at", BigInteger),
    Index(None, "state", "key"),
    Index(None, "owner", "key"),
    Index(None, "sweep", "key"),
    sqlite_autoincrement=True,
)


def job_column(*, primary_key: bool = True) -> Column[int]:
    """The column that ties a row to its job, and deletes it with the job."""
    return Column(
        "job", ForeignKey(jobs.c.key, ondelete="CASCADE"), primary_key=primary_key, nullable=False
    )


# Most jobs have the same versions, so each set is stored once.
package_sets = Table(
    "package_sets",
    metadata,
    Column("sha256", Text, primary_key=True),
    Column("versions", Json, nullable=False),
)

job_labels = Table(
    "job_labels",
    metadata,
    job_column(),
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
    Index(None, "name", "value"),
)

# The finite metrics of each job's result, to sort by.
job_results = Table(
    "job_results",
    metadata,
    job_column(),
    Column("name", Text, primary_key=True),
    Column("value", Double, nullable=False),
    Index(None, "name", "value"),
)

timeline = Table(
    "timeline",
    metadata,
    job_column(),
    Column("number", Integer, primary_key=True),
    Column("time", BigInteger, nullable=False),
    Column("kind", Text, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("state", Text),
    Column("at", Json),
    Column("reason", Text, nullable=False),
    Column("user_name", Text),  # whose request it was
    Column("rank", Integer),
    Column("traceback", Text),
)

scale_changes = Table(
    "scale_changes",
    metadata,
    job_column(),
    Column("number", Integer, primary_key=True),
    Column("scale", Double, nullable=False),
    Column("at", Json),  # null until the ranks have taken it
)

checkpoints = Table(
    "checkpoints",
    metadata,
    job_column(),
    Column("iteration", BigInteger, primary_key=True),
    Column("epoch", BigInteger, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("folder", Text, nullable=False),
    Column("files", Json, nullable=False),
    Column("events", Json, nullable=False),  # how many each rank had logged in that attempt
    Column("media", Json, nullable=False, server_default="[]"),  # and how many images and texts
    Column("best", Boolean, nullable=False),
    Column("metrics", Json, nullable=False),
    Column("time", BigInteger, nullable=False),
)

# The artifacts as they were at each kept checkpoint. `job_files` has those that the job shows.
checkpoint_artifacts = Table(
    "checkpoint_artifacts",
    metadata,
    job_column(),
    Column("iteration", BigInteger, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("size", BigInteger, nullable=False),
    Column("sha256", Text, nullable=False),
)

job_files = Table(
    "job_files",
    metadata,
    job_column(),
    Column("kind", Text, primary_key=True),  # "artifacts", or "init" for init_from's checkpoint
    Column("name", Text, primary_key=True),
    Column("size", BigInteger, nullable=False),
    Column("sha256", Text, nullable=False),
)

uploads = Table(
    "uploads",
    metadata,
    Column("sha256", Text, primary_key=True),
    Column("size", BigInteger, nullable=False),
    Column("names", Json, nullable=False),  # every file name that it came with, the newest first
    Column("time", BigInteger, nullable=False),
    # Whether the file was in the storage before this database knew it. It then outlives the row.
    Column("borrowed", Boolean, nullable=False),
)

job_uploads = Table(
    "job_uploads",
    metadata,
    job_column(),
    Column("sha256", ForeignKey(uploads.c.sha256), primary_key=True, index=True),
    Column("names", Json, nullable=False),  # the upload's, when the job was submitted
)

# Stored paths that may have no row: see store/leftovers.py.
leftovers = Table("leftovers", metadata, Column("path", Text, primary_key=True))

# Stored paths whose rows are gone. Each stays listed until its files are too, whatever crashes.
trash = Table("trash", metadata, Column("path", Text, primary_key=True))
