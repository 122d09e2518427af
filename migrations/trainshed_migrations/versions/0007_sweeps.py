"""Sweeps and their trials."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

_JSON = sa.JSON(none_as_null=True)


def upgrade() -> None:
    op.add_column("jobs", sa.Column("sweep", sa.Text()))
    op.add_column("jobs", sa.Column("stop_reason", sa.Text()))
    op.create_index("ix_jobs_sweep_key", "jobs", ["sweep", "key"])
    op.create_table(
        "sweeps",
        sa.Column("key", sa.Integer(), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("folded_name", sa.Text(), nullable=False),
        sa.Column("labels", _JSON, nullable=False),
        sa.Column("config", _JSON, nullable=False),
        sa.Column("devices", _JSON, nullable=False),
        sa.Column("idempotency_key", sa.Text()),
        sa.Column("request_hash", sa.Text()),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("pausing", sa.Boolean(), nullable=False),
        sa.Column("insists", sa.Boolean(), nullable=False),
        sa.Column("trials", sa.Integer(), nullable=False),
        sa.Column("parallel", sa.Integer()),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("ended_at", sa.BigInteger()),
        sa.PrimaryKeyConstraint("key", name="pk_sweeps"),
        sa.UniqueConstraint("id", name="uq_sweeps_id"),
        sa.UniqueConstraint("idempotency_key", name="uq_sweeps_idempotency_key"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_sweeps_state", "sweeps", ["state"])
    op.create_table(
        "trials",
        sa.Column("sweep", sa.Integer(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("job", sa.Integer()),
        sa.Column("parameters", _JSON, nullable=False),
        sa.Column("state", sa.Text()),
        sa.Column("reason", sa.Text()),
        sa.Column("value", sa.Double()),
        sa.Column("has_model", sa.Boolean(), nullable=False),
        sa.Column("reports", _JSON, nullable=False),
        sa.Column("steps", sa.BigInteger(), nullable=False),
        sa.Column("next_iteration", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(
            ["sweep"], ["sweeps.key"], name="fk_trials_sweep", ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(["job"], ["jobs.key"], name="fk_trials_job", ondelete="SET NULL"),
        sa.PrimaryKeyConstraint("sweep", "number", name="pk_trials"),
    )
    op.create_index("ix_trials_job", "trials", ["job"])
    op.create_index("ix_trials_state_sweep", "trials", ["state", "sweep"])
    op.create_index("ix_trials_sweep_value", "trials", ["sweep", "value"])
    op.create_table(
        "sweep_uploads",
        sa.Column("sweep", sa.Integer(), nullable=False),
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("names", _JSON, nullable=False),
        sa.ForeignKeyConstraint(
            ["sweep"], ["sweeps.key"], name="fk_sweep_uploads_sweep", ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(["sha256"], ["uploads.sha256"], name="fk_sweep_uploads_sha256"),
        sa.PrimaryKeyConstraint("sweep", "sha256", name="pk_sweep_uploads"),
    )
    op.create_index("ix_sweep_uploads_sha256", "sweep_uploads", ["sha256"])
