"""Logged images and texts, and whether a job can pause."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_JSON = sa.JSON(none_as_null=True)


def upgrade() -> None:
    op.add_column(
        "jobs", sa.Column("pausable", sa.Boolean(), nullable=False, server_default=sa.true())
    )
    op.add_column("checkpoints", sa.Column("media", _JSON, nullable=False, server_default="[]"))
    op.create_table(
        "media",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("job", sa.Integer(), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("rank", sa.Integer(), nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("operation", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("iteration", sa.BigInteger(), nullable=False),
        sa.Column("at", _JSON, nullable=False),
        sa.Column("time", sa.BigInteger(), nullable=False),
        sa.Column("caption", sa.Text(), nullable=False),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["job"], ["jobs.key"], name="fk_media_job", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id", name="pk_media"),
        sqlite_autoincrement=True,
    )
    columns = ["job", "attempt", "rank", "number"]
    op.create_index("ix_media_job_attempt_rank_number", "media", columns, unique=True)
