"""Where a job came from: its commit, packages and paths, and whether from a fenced job."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column(
        "jobs", sa.Column("from_fenced", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.add_column("jobs", sa.Column("git", sa.JSON()))
    op.add_column("jobs", sa.Column("packages", sa.Text()))
    op.add_column("jobs", sa.Column("paths_read", sa.JSON()))
    op.add_column("sweeps", sa.Column("git", sa.JSON()))
    op.create_table(
        "package_sets",
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("versions", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("sha256", name="pk_package_sets"),
    )
