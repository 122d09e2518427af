"""The tables of users and their webhooks. Times are milliseconds since 1970, UTC."""

from sqlalchemy import BigInteger, Column, Double, ForeignKey, Integer, Table, Text

from trainshed_service.store.tables.base import metadata
from trainshed_service.store.tables.jobs import Json, uploads

users = Table(
    "users",
    metadata,
    Column("key", Integer, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("role", Text),  # null once removed: the row stays, so that their jobs keep their limits
    Column("max_devices", Integer),
    Column("max_priority", Integer),
    Column("created_at", BigInteger, nullable=False),
    Column("device_seconds", Double, nullable=False),
    Column("recent_seconds", Double, nullable=False),  # the same, decayed up to charged_at
    Column("charged_at", BigInteger, nullable=False),
)

tokens = Table(
    "tokens",
    metadata,
    Column("id", Text, primary_key=True),
    Column("holder", ForeignKey(users.c.key), nullable=False, index=True),
    Column("name", Text, nullable=False),
    Column("sha256", Text, nullable=False, unique=True),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger),
)

# Who has sent each upload, and under which file names.
upload_senders = Table(
    "upload_senders",
    metadata,
    Column("sha256", ForeignKey(uploads.c.sha256, ondelete="CASCADE"), primary_key=True),
    Column("owner", Text, primary_key=True),
    Column("names", Json, nullable=False),
)

# Endings that are yet to be posted. Each outlives its job or sweep.
webhooks = Table(
    "webhooks",
    metadata,
    Column("id", Text, primary_key=True),
    Column("subject", Text, nullable=False),  # the id of the job or sweep
    Column("url", Text, nullable=False),
    Column("secret", Text),
    Column("body", Text, nullable=False),
    Column("tries", Integer, nullable=False),
    Column("due_at", BigInteger, nullable=False, index=True),
)
