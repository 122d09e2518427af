"""Comparing names, and showing them in messages."""

from collections.abc import Iterable

from trainshed_core.table_text import key as key


def quoted(text: object) -> str:
    text = str(text)
    return f'"{text}"' if len(text) <= 60 else f'"{text[:60]}…"'


def listed(names: Iterable[str], most: int = 20) -> str:
    names = list(names)
    return ", ".join(map(quoted, names[:most])) + (", …" if len(names) > most else "")
