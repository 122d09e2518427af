"""The rank and the traceback of each failure on a timeline."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("timeline", sa.Column("rank", sa.Integer()))
    op.add_column("timeline", sa.Column("traceback", sa.Text()))
