"""Users, tokens and webhooks. What is there already belongs to the service's own token."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    _add_users()
    _add_owners()
    op.create_table(
        "webhooks",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("url", sa.Text(), nullable=False),
        sa.Column("secret", sa.Text()),
        sa.Column("body", sa.Text(), nullable=False),
        sa.Column("tries", sa.Integer(), nullable=False),
        sa.Column("due_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_webhooks"),
    )
    op.create_index("ix_webhooks_due_at", "webhooks", ["due_at"])


def _add_users() -> None:
    op.create_table(
        "users",
        sa.Column("key", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("role", sa.Text()),
        sa.Column("max_devices", sa.Integer()),
        sa.Column("max_priority", sa.Integer()),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("device_seconds", sa.Double(), nullable=False),
        sa.Column("recent_seconds", sa.Double(), nullable=False),
        sa.Column("charged_at", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("key", name="pk_users"),
        sa.UniqueConstraint("name", name="uq_users_name"),
    )
    op.execute(
        "INSERT INTO users (name, role, created_at, device_seconds, recent_seconds, charged_at)"
        " VALUES ('service', 'admin', 0, 0, 0, 0)"
    )
    op.create_table(
        "tokens",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("holder", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.BigInteger()),
        sa.PrimaryKeyConstraint("id", name="pk_tokens"),
        sa.ForeignKeyConstraint(["holder"], ["users.key"], name="fk_tokens_holder"),
        sa.UniqueConstraint("sha256", name="uq_tokens_sha256"),
    )
    op.create_index("ix_tokens_holder", "tokens", ["holder"])


def _add_owners() -> None:
    for table in ("jobs", "sweeps"):
        op.add_column(
            table, sa.Column("owner", sa.Text(), nullable=False, server_default="service")
        )
        op.add_column(table, sa.Column("notify", sa.JSON()))
    op.create_index("ix_jobs_owner_key", "jobs", ["owner", "key"])
    op.add_column(
        "jobs",
        sa.Column("uncharged_milliseconds", sa.BigInteger(), nullable=False, server_default="0"),
    )
    op.add_column("timeline", sa.Column("user_name", sa.Text()))
    op.create_table(
        "upload_senders",
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("names", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("sha256", "owner", name="pk_upload_senders"),
        sa.ForeignKeyConstraint(
            ["sha256"], ["uploads.sha256"], name="fk_upload_senders_sha256", ondelete="CASCADE"
        ),
    )
    op.execute(
        "INSERT INTO upload_senders (sha256, owner, names)"
        " SELECT sha256, 'service', names FROM uploads"
    )
