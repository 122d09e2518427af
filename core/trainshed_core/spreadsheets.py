"""Users' text in a CSV file."""

import re

# A plain number, such as the class -1, stays a number.
_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)(\s*[=+\-@＝＋－＠]|[\t\r\n])")  # noqa: RUF001


def as_text(cell: str) -> str:
    """A cell that a spreadsheet shows rather than runs."""
    return f"'{cell}" if _FORMULA.match(cell) else cell
