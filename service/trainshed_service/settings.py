"""The service's settings: each is a flag of `trainshed serve` and a `TRAINSHED_*` variable."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from trainshed_core.home import DEFAULT_HOME, DEFAULT_PORT

LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"


def _unless_service_link(port: object) -> object:
    """Kubernetes sets TRAINSHED_PORT=tcp://host:port in every pod if a Service has our name."""
    return DEFAULT_PORT if isinstance(port, str) and port.startswith("tcp://") else port


def _host_list(hosts: object) -> object:
    if not isinstance(hosts, str):
        return hosts
    listed = hosts.lower().replace(",", " ").split()
    for host in listed:
        if not re.fullmatch(r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?", host):
            raise ValueError(
                "list each as host or host:port, such as hooks.slack.com, not as a URL"
            )
    return listed


def _split(values: object) -> object:
    if not isinstance(values, str):
        return values
    return [value.strip() for value in values.split(",") if value.strip()]


def _absolute(paths: tuple[str, ...]) -> tuple[str, ...]:
    if not all(path.startswith("/") for path in paths):
        raise ValueError("list absolute paths, with commas between them")
    return paths


Names = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="TRAINSHED_", env_ignore_empty=True, frozen=True, use_attribute_docstrings=True
    )

    home: Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())] = DEFAULT_HOME
    """The folder of the token, and by default of the database and the stored files."""
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65535), BeforeValidator(_unless_service_link)] = (
        DEFAULT_PORT
    )
    """The port to listen on; 0 takes a free one."""
    database_url: str | None = Field(default=None, repr=False)
    """A PostgreSQL or SQLite URL. Default: SQLite in the home folder."""
    ray_address: str | None = None
    """`host:port` of a Ray cluster's head. Default: a Ray of the service's own, on this machine."""
    storage_url: str | None = None
    """A folder or fsspec URL for uploads, checkpoints and artifacts. Default: the home folder."""
    cpus: Annotated[int, Field(ge=1)] | None = None
    """How many cores the service's own Ray hands out. Default: all."""
    token: str | None = Field(default=None, repr=False)
    """The token that may do everything. Default: one made in the home folder."""
    read_token: str | None = Field(default=None, repr=False)
    """A token that may only read."""
    webhook_hosts: Annotated[tuple[str, ...], NoDecode, BeforeValidator(_host_list)] = ()
    """The hosts that `notify` may post to, with commas between them. Default: none."""
    webhook_secret: str | None = Field(default=None, repr=False)
    """The key that signs webhooks. Default: one made in the home folder."""
    allow_unfenced_members: bool = False
    """Have members, and run their jobs, where those cannot be wholly fenced."""
    member_writable: Annotated[Names, AfterValidator(_absolute)] = ()
    """Folders that members' jobs may write to, besides their own. Commas lie between them."""
    member_hidden: Annotated[Names, AfterValidator(_absolute)] = ()
    """Files and folders that members' jobs may not read, besides the service's."""
    member_secrets: Names = ()
    """The workers' variables that members may name in `environment.secrets`."""
    max_upload_bytes: Annotated[int, Field(ge=1)] = 100 * 2**30
    """The largest upload."""
    unused_upload_seconds: Annotated[float, Field(gt=0)] = 24 * 3600
    """How long an upload that no job uses is kept."""
    idle_seconds: Annotated[float, Field(ge=0)] = 60
    """How long an idle device of a shared cluster stays warm before Ray gets it back."""
    stop_timeout_seconds: Annotated[float, Field(ge=0)] = 60
    """How long jobs get to checkpoint when the service stops."""
    stop_with_stdin: bool = False
    """Stop when standard input closes, as the service that `trainshed run` starts does."""
    lazy_scheduler: bool = False
    """Start neither Ray nor any job until one is submitted or resumed."""

    @classmethod
    def other_variables(cls) -> dict[str, str]:
        """This process's environment without the settings, which hold the service's secrets."""
        ours = {f"TRAINSHED_{name.upper()}" for name in cls.model_fields}
        return {name: value for name, value in os.environ.items() if name.upper() not in ours}

    @property
    def database(self) -> str:
        return self.database_url or f"sqlite:///{self.home / 'trainshed.db'}"

    @property
    def storage(self) -> str:
        return self.storage_url or str(self.home / "storage")
