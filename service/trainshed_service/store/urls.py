"""Database URLs, as users write them."""

import re
from pathlib import Path

from sqlalchemy import URL, exc, make_url

from trainshed_core.errors import CannotStart

_POSTGRESQL_DEFAULTS = {
    "application_name": "trainshed",
    "client_encoding": "utf8",
    "connect_timeout": "5",
    "keepalives_idle": "20",
    "tcp_user_timeout": "30000",
}
_SEVERAL_HOSTS = re.compile(r"(?P<user>[^@]*@)?(?P<hosts>[^/?@]*,[^/?@]*)(?P<rest>[/?][^@]*)?")


def parse_url(url: str) -> URL:
    """Raises `CannotStart`, with a message that never quotes the URL and so its password."""
    scheme, _, rest = url.partition("://")
    if scheme in ("sqlite", "sqlite+pysqlite") and rest[:1] == "/":
        if rest[1:] in ("", ":memory:"):
            raise CannotStart("The database URL must name a file: sqlite:////path/to/file.db.")
        # Taken literally, since a home folder's name may hold "?" or "%".
        return URL.create("sqlite", database=str(Path(rest[1:]).expanduser().absolute()))
    if scheme in ("postgres", "postgresql", "postgresql+psycopg") and (parsed := _postgresql(rest)):
        return parsed
    raise CannotStart(
        "The database URL must look like postgresql://user:password@host:5432/name, with special "
        "characters percent-encoded, or like sqlite:////path/to/file.db."
    )


def _postgresql(rest: str) -> URL | None:
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    hosts = {}
    try:
        # SQLAlchemy takes libpq's `one:5432,two:5433` only as `host` and `port` in the query.
        if several := _SEVERAL_HOSTS.fullmatch(rest):
            listed = conninfo_to_dict(f"postgresql://{several['hosts']}")
            hosts = {name: str(value) for name, value in listed.items()}
            rest = several.expand(r"\g<user>\g<rest>")
        url = make_url(f"postgresql+psycopg://{rest}")
        url = url.set(query={**_POSTGRESQL_DEFAULTS, **hosts, **url.query})
        _, options = url.get_dialect()().create_connect_args(url)
    except (exc.ArgumentError, ProgrammingError, ValueError):
        return None
    host = options.get("host", "")
    if "@" in (url.host or ""):  # The tail of a password, which messages would then show.
        return None
    # Of several hosts, libpq would settle for the first that answers, even a standby.
    wanted = {"target_session_attrs": "read-write"} if "," in host else {}
    return url.set(query={**wanted, **url.query})
