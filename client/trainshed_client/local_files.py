"""Which of a config's strings name files on this machine, and so must be uploaded."""

import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from trainshed_client.packing import Parcel
from trainshed_client.scripts import place_in
from trainshed_core.config.data import idx_labels_beside
from trainshed_core.config.problems import ConfigError
from trainshed_core.config.script import missing_script
from trainshed_core.config.uploads import UPLOAD_PREFIX, Text, is_url, replace_texts, split_option
from trainshed_core.errors import Problem, did_you_mean
from trainshed_core.folders import CODE_LIMITS

_RELATIVE = ("./", "../", f".{os.sep}", f"..{os.sep}")
"""How an argument begins that names a local file."""
_NEEDS_LABELS = ("train", "validation")


class LocalFiles:
    """`folders_of(field)` gives the folders in which a relative path is looked for."""

    def __init__(self, folders_of: Callable[[str], list[Path]]) -> None:
        self._folders_of = folders_of
        self._problems: list[Problem] = []
        self._code: Path | None = None
        self._is_script = False

    def found_in(self, config: dict[str, Any]) -> dict[str, Any]:
        """A copy of `config` with a `Parcel` for each local file. Raises `ConfigError`."""
        code, self._is_script = config.get("code"), bool(config.get("script"))
        if isinstance(code, Parcel):
            self._code = code.path
        elif isinstance(code, str) and code and not is_url(code):
            self._code = self._existing(code, "code")
        found = replace_texts(config, self._found)
        if isinstance(script := found.get("script"), dict):
            self._check_script(script.get("path"), found.get("code"))
        if isinstance(data := found.get("data"), dict) and data.get("type", "idx") == "idx":
            for split in data.keys() & _NEEDS_LABELS:
                data[split] = self._with_labels(data[split], f"data.{split}", "type" in data)
        if self._problems:
            raise ConfigError(self._problems)
        return found

    def _found(self, text: Text) -> Parcel | str | None:
        field, value, place = text
        if place == "file" and value:
            return self._file(value, field)
        if place == "argument" and field.startswith("script."):
            return self._script_argument(value, field)
        if place == "argument" and value.startswith(_RELATIVE):
            path = self._existing(value, field)
            return self._parcel(path, field) if path else value
        return value

    def _script_argument(self, word: str, field: str) -> Parcel | str | None:
        option, text = ("", word) if self._existing(word, field) else split_option(word)
        found = self._script_path(text, field)
        if isinstance(found, Parcel):
            found.option = option
        return option + found if isinstance(found, str) else found

    def _script_path(self, text: str, field: str) -> Parcel | str | None:
        """A script runs in a copy of `code`, so a path into that needs no upload of its own."""
        is_path = text.startswith(_RELATIVE) or ("/" in text and not text.startswith(("/", "~")))
        if not is_path or (path := self._existing(text, field)) is None:
            return text
        if self._code is None:  # It is on the service already, as for a fork.
            return self._parcel(path, field) if text.startswith("..") else text
        if (inside := place_in(self._code, path)) is not None:
            return text if place_in(self._code, self._code / text) == inside else inside
        return self._parcel(path, field) if text.startswith(_RELATIVE) else text

    def _check_script(self, path: Any, code: Any) -> None:
        """The service looks into archives."""
        if not (isinstance(path, str) and isinstance(code, Parcel)) or path.startswith(("/", "..")):
            return
        names = [member.name for member in code.members]
        if code.is_folder:
            is_there = _exists(code.path / path) or path in names
        else:
            is_there = PurePosixPath(path) == PurePosixPath(code.name) or code.path.suffix != ".py"
        if not is_there:
            self._problems.append(Problem("script.path", missing_script(path, names)))

    def _file(self, text: str, field: str) -> Parcel | str | None:
        if text.startswith(UPLOAD_PREFIX) or is_url(text):
            return text
        if path := self._existing(text, field):
            return self._parcel(path, field)
        if not text.startswith(("/", "~")):  # Those may well be there on the workers.
            path = (self._folders_of(field)[-1] / text).absolute()
            names = [other.name for other in path.parent.glob("*")] if _exists(path.parent) else []
            hint = did_you_mean(path.name, names) or "; a path on the workers must be absolute"
            self._problems.append(Problem(field, f"there is no {path}{hint}"))
        return text

    def _existing(self, text: str, field: str) -> Path | None:
        # Unlike Path's, this leaves a ~ that names no user as it is.
        expanded = os.path.expanduser(text)  # noqa: PTH111
        paths = ((folder / expanded).absolute() for folder in self._folders_of(field))
        return next(filter(_exists, paths), None)

    def _parcel(self, path: Path, field: str) -> Parcel | None:
        try:
            # A script may write into a folder, such as `results`, that it expects to be there.
            parcel = Parcel(path, keeps_empty_folders=self._is_script and field == "code")
        except OSError as error:
            fault = f"cannot read {error.filename}: {error.strerror}"
        else:
            if not (fault := _fault_of(parcel, field)):
                return parcel
        self._problems.append(Problem(field, fault))
        return None

    def _with_labels(self, files: Any, field: str, is_idx: bool) -> Any:
        """A worker looks for the labels beside the images, and an upload has no neighbours."""
        pair = files if isinstance(files, dict) else {"images": files}
        images = pair.get("images")
        if not isinstance(images, Parcel) or pair.get("labels") is not None:
            return files
        names = idx_labels_beside(images.name)
        for labels in map(images.path.with_name, names):
            if labels.is_file():
                return pair | {"labels": self._parcel(labels, f"{field}.labels")}
        if is_idx or names:
            remedy = "give both, as {images: ..., labels: ...}"
            self._problems.append(Problem(field, f"no labels lie beside {images.path}; {remedy}"))
        return files


def _exists(path: Path) -> bool:
    # Unlike Path's, this is False for a folder that may not be read, and for too long a name.
    return os.path.exists(path)  # noqa: PTH110


def _fault_of(parcel: Parcel, field: str) -> str:
    if not (parcel.is_folder or parcel.path.is_file()):
        return f"{parcel.path} is neither a file nor a folder; save its content in a file first"
    if not parcel.members:
        return f"the folder {parcel.path} is empty, but for hidden files and caches"
    too_much = parcel.size > CODE_LIMITS.bytes or len(parcel.members) > CODE_LIMITS.files
    if field == "code" and too_much:
        largest = max(parcel.members, key=lambda member: member.size)
        return (
            f"{parcel.path} is past the limit of {CODE_LIMITS.bytes / 2**30:g} GiB or "
            f"{CODE_LIMITS.files:,} files, and its largest is {largest.name}. "
            "Keep the code in a folder of its own, apart from the data"
        )
    return ""
