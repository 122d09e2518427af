"""The versions of the packages that a job finds, read off their folders' names in a millisecond."""

import os
import re
import site
from contextlib import suppress
from pathlib import Path
from platform import python_version

MAX_PACKAGES = 5000
_METADATA_FOLDER = re.compile(r"([\w.]+)-([\w.!+]+)(?:-py[\d.]+)?\.(?:dist|egg)-info", re.ASCII)


def node_folders() -> list[str]:
    """Where the node's own packages lie, in the order of the search."""
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [folder for folder in user + site.getsitepackages() if Path(folder).is_dir()]


def package_versions(job_site: Path | None) -> dict[str, str]:
    """By name, with `python` among them. Those in `job_site` come before the node's."""
    versions = {"python": python_version()}
    for folder in ([str(job_site)] if job_site else []) + node_folders():
        with suppress(OSError):
            for found in filter(None, map(_METADATA_FOLDER.fullmatch, os.listdir(folder))):  # noqa: PTH208
                if len(versions) < MAX_PACKAGES:
                    versions.setdefault(re.sub(r"[_.]+", "-", found[1]).lower(), found[2])
    return dict(sorted(versions.items()))
