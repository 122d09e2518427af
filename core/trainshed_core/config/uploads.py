"""Which of a config's strings name files: the client, the service and the workers all ask here."""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

from pydantic import BaseModel

from trainshed_core.config.base import FILE_MARK
from trainshed_core.config.job import JobConfig
from trainshed_core.config.problems import Path

UPLOAD_PREFIX = "upload:"

_UPLOAD_REF = re.compile(UPLOAD_PREFIX + "([0-9a-f]{64})")
_START_OF_REF = re.compile(UPLOAD_PREFIX + "[0-9a-fA-F]{4}")
_PACKAGE_FILE = re.compile(r"(?!-|.*://).+\.(whl|tar\.gz|zip|txt)")
"""An entry of `environment.pip` that is the path of a package or of a requirements file."""
_OPTION = re.compile("([^/=]*=)?(.*)", re.DOTALL)
_PLAIN_TEXT_KEYS = ("name", "labels")

Place = Literal["file", "argument", "other"]
"""A `File` key or a package's path; anything below a factory's `args`; or any other key."""


class Text(NamedTuple):
    """A string of a config that may name a file."""

    field: str
    value: str
    place: Place

    @property
    def sha256(self) -> str | None:
        """The upload that it names, if it is an upload ref."""
        ref = _UPLOAD_REF.fullmatch(self.value)
        return ref[1] if ref else None

    @property
    def is_broken_ref(self) -> bool:
        """Whether it is meant as an upload ref, but was cut short or mistyped."""
        if self.sha256:
            return False
        if self.place == "argument":
            return _START_OF_REF.match(self.value) is not None
        return self.place == "file" and self.value.startswith(UPLOAD_PREFIX)


def is_url(file: str) -> bool:
    return "://" in file


def split_option(word: str) -> tuple[str, str]:
    """A script's argument such as `--data=x` as `--data=` and `x`. Any other as "" and itself."""
    _, option, value, _ = _OPTION.split(word, maxsplit=1)
    return option or "", value


def replace_texts(config: dict[str, Any], replace: Callable[[Text], Any]) -> dict[str, Any]:
    """A copy of `config`, valid or not, with `replace(text)` for each of its `Text`s."""

    def visit(value: Any, path: Path) -> Any:
        if isinstance(value, dict):
            return {key: visit(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [visit(item, (*path, index)) for index, item in enumerate(value)]
        if not isinstance(value, str):
            return value
        text = Text(".".join(map(str, path)), value, _place_of(path, value))
        option, rest = split_option(value) if path[:2] == ("script", "args") else ("", value)
        if option and _START_OF_REF.match(rest):
            return f"{option}{replace(text._replace(value=rest))}"
        return replace(text)

    return {
        key: value if key in _PLAIN_TEXT_KEYS else visit(value, (key,))
        for key, value in config.items()
    }


def find_texts(config: dict[str, Any]) -> list[Text]:
    found: list[Text] = []
    replace_texts(config, found.append)
    return found


def replace_uploads(config: dict[str, Any], replace: Callable[[str, str], str]) -> dict[str, Any]:
    """A copy of `config` in which `replace(field, sha256)` stands for each upload ref."""
    return replace_texts(
        config, lambda text: replace(text.field, text.sha256) if text.sha256 else text.value
    )


def find_uploads(config: dict[str, Any]) -> dict[str, str]:
    """The SHA-256 of the upload that each field names."""
    return {text.field: text.sha256 for text in find_texts(config) if text.sha256}


def _place_of(path: Path, value: str) -> Place:
    match path:
        case ("sweep", "parameters", str(key), "values", int(), *inner):
            path = (*key.split("."), *inner)  # Where a trial has the value.
    if path in _FILE_KEYS:
        return "file"
    if path[:-1] == ("environment", "pip") and _PACKAGE_FILE.fullmatch(value):
        return "file"
    return "argument" if "args" in path[1:-1] else "other"


def _file_keys(annotation: Any, known: dict[type, set[Path]]) -> set[Path]:
    """The keys below a type that are a `File`. `known` keeps those of each model."""
    if annotation is FILE_MARK:
        return {()}
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return {path for inner in get_args(annotation) for path in _file_keys(inner, known)}
    if annotation not in known:
        known[annotation] = set()  # Ends the search in a model that contains itself.
        known[annotation] = {
            (name, *path)
            for name, field in annotation.model_fields.items()
            for path in _file_keys(field.rebuild_annotation(), known)
        }
    return known[annotation]


_FILE_KEYS = _file_keys(JobConfig, {})
