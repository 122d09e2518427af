"""Script jobs on their way to the service: one without a config file, and the paths in its args."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainshed_client.errors import Invalid
from trainshed_core.errors import did_you_mean


def script_config(
    script: Path, code: Path | None, arguments: Sequence[str], metrics: Sequence[str]
) -> dict[str, Any]:
    """The config of `python script *arguments`. Each of `metrics` is `name=pattern`."""
    if not script.is_file():
        near = did_you_mean(script.name, (file.name for file in script.parent.glob("*.py")))
        raise Invalid.of({"": f"there is no script {script}{near}"})
    folder = code or script.parent
    if not folder.is_dir() or (path := place_in(folder, script)) is None:
        raise Invalid.of({"--code": f"give a folder that holds {script}"})
    for metric in metrics:
        if "=" not in metric:
            usage = r"write NAME=PATTERN, as in 'loss=loss (\S+)'"
            raise Invalid.of({"--metric": f'{usage}, not "{metric}"'})
    patterns = dict(metric.split("=", 1) for metric in metrics)
    return {
        "name": script.name,
        "code": folder,
        "script": {"path": path, "args": list(arguments), "metrics": patterns},
    }


def place_in(code: Path, file: Path) -> str | None:
    """The file's path inside the folder `code`, if it lies there. Links are uploaded as files."""
    folder, path = (Path(os.path.normpath(each.absolute())) for each in (code, file))
    return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else None
