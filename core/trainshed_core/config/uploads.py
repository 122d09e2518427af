"""Upload refs, wherever in a config they stand."""

import re
from collections.abc import Callable
from typing import Any

UPLOAD_REF = re.compile(r"upload:([0-9a-f]{64})")
_PLAIN_TEXT_KEYS = ("name", "labels")


def replace_texts(config: dict[str, Any], replace: Callable[[str, str], str]) -> dict[str, Any]:
    """A copy of `config` in which `replace(field, text)` stands for what may name a file."""

    def visit(value: Any, field: str) -> Any:
        if isinstance(value, dict):
            return {key: visit(item, f"{field}.{key}") for key, item in value.items()}
        if isinstance(value, list):
            return [visit(item, f"{field}.{index}") for index, item in enumerate(value)]
        return replace(field, value) if isinstance(value, str) else value

    return {
        key: value if key in _PLAIN_TEXT_KEYS else visit(value, key)
        for key, value in config.items()
    }


def replace_uploads(config: dict[str, Any], replace: Callable[[str, str], str]) -> dict[str, Any]:
    """A copy of `config` in which `replace(field, sha256)` stands for each upload ref."""

    def replace_ref(field: str, text: str) -> str:
        ref = UPLOAD_REF.fullmatch(text)
        return replace(field, ref[1]) if ref else text

    return replace_texts(config, replace_ref)


def find_uploads(config: dict[str, Any]) -> dict[str, str]:
    """The SHA-256 of the upload that each field names."""
    found: dict[str, str] = {}
    replace_uploads(config, found.setdefault)
    return found
