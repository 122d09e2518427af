"""Each job's names for its uploads, and notes of the files that a crash could leave."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("job_uploads", sa.Column("names", sa.JSON(), nullable=False, server_default="[]"))
    op.execute(
        "UPDATE job_uploads"
        " SET names = (SELECT names FROM uploads WHERE uploads.sha256 = job_uploads.sha256)"
    )
    op.add_column(
        "uploads", sa.Column("borrowed", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.create_table(
        "leftovers",
        sa.Column("path", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("path", name="pk_leftovers"),
    )
