"""The table of logged images and texts."""

from sqlalchemy import BigInteger, Column, Index, Integer, LargeBinary, Table, Text

from trainshed_service.store.tables.base import metadata
from trainshed_service.store.tables.jobs import Json, job_column

media = Table(
    "media",
    metadata,
    Column("id", Integer, primary_key=True),  # never used again, so that its content can be cached
    job_column(primary_key=False),
    Column("attempt", Integer, nullable=False),
    Column("rank", Integer, nullable=False),
    Column("number", BigInteger, nullable=False),  # counts the rank's items in that attempt
    Column("name", Text, nullable=False),
    Column("operation", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("iteration", BigInteger, nullable=False),
    Column("at", Json, nullable=False),
    Column("time", BigInteger, nullable=False),
    Column("caption", Text, nullable=False),
    Column("size", Integer, nullable=False),
    Column("data", LargeBinary, nullable=False),  # last, so that SQLite lists rows without it
    Index(None, "job", "attempt", "rank", "number", unique=True),
    sqlite_autoincrement=True,
)
