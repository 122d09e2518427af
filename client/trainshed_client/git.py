"""The commit that a job is submitted from."""

import re
import subprocess
from pathlib import Path

from trainshed_client.draft import Draft
from trainshed_client.packing import Parcel
from trainshed_core.schemas.provenance import GIT_HEADER

_GIT_SECONDS = 10


def git_headers(draft: Draft) -> dict[str, str]:
    """Of the repository that holds the draft's code, or where it has none its config file."""
    code = draft.values.get("code")
    inherits_code = "init_from" in draft.values and "model" not in draft.values
    if isinstance(code, Parcel):
        place = code.path
    elif draft.file and not (code or inherits_code):
        place = draft.file
    else:
        return {}
    place = place.resolve()
    folder = place if place.is_dir() else place.parent
    if not any((each / ".git").exists() for each in (folder, *folder.parents)):
        return {}
    status = _git(folder, "status", "--porcelain=v2", "--branch", "--no-ahead-behind", "-uno")
    if not (commit := re.search(rb"^# branch\.oid ([0-9a-f]+)$", status, re.MULTILINE)):
        return {}
    # Other untracked files are results and notes, which would make nearly every tree dirty.
    modules = "*.py" if place.is_dir() else f":(literal){place.name}"
    has_changes = any(not line.startswith(b"#") for line in status.splitlines())
    dirty = has_changes or _git(folder, "ls-files", "--others", "--exclude-standard", "--", modules)
    return {GIT_HEADER: commit[1].decode() + ("-dirty" if dirty else "")}


def _git(folder: Path, *arguments: str) -> bytes:
    """Its output. Empty where git is missing or fails, which must not hold up a job."""
    # A repository's own settings could name a program as its monitor.
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=", *arguments]
    try:
        return subprocess.run(
            command, cwd=folder, capture_output=True, check=True, timeout=_GIT_SECONDS
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return b""
