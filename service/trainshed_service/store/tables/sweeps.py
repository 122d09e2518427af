"""The tables of sweeps and their trials. Times are milliseconds since 1970, UTC."""

from sqlalchemy import BigInteger, Boolean, Column, Double, ForeignKey, Index, Integer, Table, Text

from trainshed_service.store.tables.base import metadata
from trainshed_service.store.tables.jobs import Json, jobs, uploads

sweeps = Table(
    "sweeps",
    metadata,
    Column("key", Integer, primary_key=True),  # in order of submission, and never used again
    Column("id", Text, nullable=False, unique=True),
    Column("name", Text, nullable=False),
    Column("folded_name", Text, nullable=False),  # without case or accents, to search by
    Column("owner", Text, nullable=False),
    Column("labels", Json, nullable=False),
    Column("config", Json, nullable=False),
    Column("notify", Json),  # that part of the config, kept apart since its URL is a secret
    Column("git", Json),
    Column("devices", Json, nullable=False),  # what one trial needs
    Column("idempotency_key", Text, unique=True),
    Column("request_hash", Text),
    Column("state", Text, nullable=False, index=True),
    Column("reason", Text, nullable=False),
    Column("pausing", Boolean, nullable=False),
    Column("insists", Boolean, nullable=False),  # resumed after its first trials had failed
    Column("trials", Integer, nullable=False),
    Column("parallel", Integer),
    Column("created_at", BigInteger, nullable=False),
    Column("ended_at", BigInteger),
    sqlite_autoincrement=True,
)

trials = Table(
    "trials",
    metadata,
    Column("sweep", ForeignKey(sweeps.c.key, ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("job", ForeignKey(jobs.c.key, ondelete="SET NULL"), index=True),
    Column("parameters", Json, nullable=False),
    # Null until the sweep has taken in its job's ending. Till then the job's state stands for it.
    Column("state", Text),
    Column("reason", Text),
    Column("value", Double),
    Column("has_model", Boolean, nullable=False),
    # What the pruner was told. A restart supersedes events, but not decisions that they led to.
    Column("reports", Json, nullable=False),  # pairs of a step and a value, null if not finite
    Column("steps", BigInteger, nullable=False),  # how many values of the metric have been read
    Column("next_iteration", BigInteger, nullable=False),  # where reading goes on
    Index(None, "state", "sweep"),
    Index(None, "sweep", "value"),
)

sweep_uploads = Table(
    "sweep_uploads",
    metadata,
    Column("sweep", ForeignKey(sweeps.c.key, ondelete="CASCADE"), primary_key=True),
    Column("sha256", ForeignKey(uploads.c.sha256), primary_key=True, index=True),
    Column("names", Json, nullable=False),  # the upload's, when the sweep was submitted
)
