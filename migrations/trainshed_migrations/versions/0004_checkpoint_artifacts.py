"""Each checkpoint lists the artifacts that belong to it."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "checkpoint_artifacts",
        sa.Column("job", sa.Integer(), nullable=False),
        sa.Column("iteration", sa.BigInteger(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["job"], ["jobs.key"], name="fk_checkpoint_artifacts_job", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("job", "iteration", "name", name="pk_checkpoint_artifacts"),
    )
    # Earlier releases kept one version of each artifact, and put it back with any checkpoint.
    op.execute(
        "INSERT INTO checkpoint_artifacts (job, iteration, name, size, sha256) "
        "SELECT c.job, c.iteration, f.name, f.size, f.sha256 "
        "FROM checkpoints c JOIN job_files f ON f.job = c.job AND f.kind = 'artifacts'"
    )
