"""Finds the line of YAML that was left unfinished, since the parser trips only on a later one."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, StreamMark, YAMLError
from ruamel.yaml.tokens import ScalarToken

_NO_COLON = "this line has no `: ` between its key and its value"
_OPEN_QUOTE = "this quote is never closed"
_CLOSERS = {"{": "}", "[": "]"}
_AFTER_QUOTE = re.compile(r"[ \t]*(\r?$|[#,:\]}])", re.MULTILINE)
_AFTER_KEY = re.compile(r"[ \t]*:")


def find_unfinished(text: str, error: MarkedYAMLError) -> tuple[str, StreamMark] | None:
    """What was left open before `error`, and where. None if the parser's own place is right."""
    opened: list[Any] = []
    for token in _tokens(text, error.problem_mark or error.context_mark):
        if token.id in _CLOSERS:
            opened.append(token)
        elif token.id in _CLOSERS.values():
            del opened[-1:]
        elif isinstance(token, ScalarToken) and (cause := _overran(text, token, bool(opened))):
            return cause, token.start_mark
    if error.context == "while scanning a quoted scalar":
        return _OPEN_QUOTE, error.context_mark
    for bracket in reversed(opened):
        start = bracket.start_mark.index
        if text.count(bracket.id, start) > text.count(_CLOSERS[bracket.id], start):
            return f"this `{bracket.id}` is never closed", bracket.start_mark
    if error.context == "while scanning a simple key":
        return _NO_COLON, error.context_mark
    return None


def _tokens(text: str, stop: StreamMark) -> Iterator[Any]:
    with suppress(YAMLError, AssertionError, ValueError, OverflowError):  # All that ruamel raises.
        for token in YAML(typ="safe", pure=True).scan(text):
            if token.start_mark.index >= stop.index:
                return
            yield token


def _overran(text: str, scalar: ScalarToken, in_brackets: bool) -> str | None:
    """Why a value ran on into lines that are not part of it, if it did."""
    start, end = scalar.start_mark, scalar.end_mark
    if start.line == end.line:
        return None
    if scalar.style in ("'", '"'):
        return None if _AFTER_QUOTE.match(text, end.index) else _OPEN_QUOTE
    starts_its_line = not text[start.index - start.column : start.index].strip(" -")
    is_key = scalar.plain and starts_its_line and _AFTER_KEY.match(text, end.index)
    return _NO_COLON if is_key and not in_brackets else None
