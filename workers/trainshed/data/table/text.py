"""CSV and TSV as people save them: find the header, then parse strictly."""

import csv
import re
from functools import partial, reduce
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trainshed.data.files import LocalFile
from trainshed.data.table.header import Header, find_header, number_places
from trainshed.data.table.names import key, quoted
from trainshed.data.table.sheet import Sheet, first, without_blanks
from trainshed_core.config.data import Table
from trainshed_core.errors import JobError
from trainshed_core.table_text import HEAD_CHARACTERS, decode, records

_TOTALS = ("total", "totals", "grand total", "sum")
_BLOCK_BYTES = 2**24


def read_text(
    raw: bytes, file: LocalFile, wanted: list[str], targets: list[str], config: Table
) -> Sheet:
    text = decode(raw, config.encoding)
    if text is None:
        raise file.error("it is neither Parquet nor readable text; name its `data.encoding`")
    csv.field_size_limit(max(csv.field_size_limit(), _BLOCK_BYTES))
    header = find_header(text[:HEAD_CHARACTERS], file, wanted, targets, config)
    return _Body(text, header, file).sheet(config)


class _Body:
    """The rows below the header."""

    def __init__(self, text: str, header: Header, file: LocalFile) -> None:
        self._header, self._file = header, file
        self._text = "".join(text.split("\n", header.line)[header.line :])
        self._has_quotes = '"' in self._text
        if self._has_quotes and header.separator != " ":
            # Arrow takes a quote as one only at the very start of a cell.
            opening = rf' (?<![^\n{re.escape(header.separator)}] ) *"'
            self._text = re.sub(opening, '"', self._text)

    def sheet(self, config: Table) -> Sheet:
        names = self._names()
        columns = [pc.utf8_trim_whitespace(cells) for cells in self._parse(len(names)).columns]
        filled = reduce(pc.or_, (pc.not_equal(cells, "") for cells in columns))
        if not pc.all(filled).as_py():
            columns = [cells.filter(filled) for cells in columns]
        self._check_for_totals(columns[0])
        self._check_quotes(names, columns)
        named = []
        for number, (name, cells) in enumerate(zip(names, columns, strict=True), 1):
            if name:
                columns[number - 1] = without_blanks(cells, config.na_values)
                named.append((" ".join(name.split()), partial(columns.__getitem__, number - 1)))
            # A first column without a name holds the row labels that pandas and R write.
            elif number > 1 and (row := first(pc.not_equal(cells, ""))) is not None:
                raise self._file.error(
                    f"column {number}, {self._place(row)}: {quoted(cells[row])} stands in a column "
                    "that has no name in the header; name the column or remove it"
                )
        return Sheet(self._file, named, len(columns[0]), self._place, self._header.separator)

    def _names(self) -> list[str]:
        """The header, but as wide as the rows where only one of them ends in separators."""
        names = self._header.names
        row = next(records(self._text[:HEAD_CHARACTERS], self._header.separator), None)
        if row is None:
            raise self._file.error("it has a header but no rows")
        cells = row[2]
        if any(names[len(cells) :]) or any(cells[len(names) :]):
            return names
        return (names + [""] * len(cells))[: len(cells)]

    def _parse(self, width: int) -> pa.Table:
        separator, names = self._header.separator, [str(index) for index in range(width)]

        def unless_blank(row: pyarrow.csv.InvalidRow) -> str:
            return "error" if row.text.replace(separator, "").replace('""', "").strip() else "skip"

        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(self._text.encode()),
                pyarrow.csv.ReadOptions(
                    column_names=names, use_threads=False, block_size=_BLOCK_BYTES
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=separator,
                    newlines_in_values=self._has_quotes,
                    invalid_row_handler=unless_blank,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid as error:
            raise self._why_not(width) or self._file.error(f"cannot parse it: {error}") from None

    def _why_not(self, width: int) -> JobError | None:
        names, last = self._header.names, 0
        try:
            for line, last, cells in records(self._text, self._header.separator):
                if len(cells) != width:
                    return self._file.error(
                        f"line {self._header.line + line} has {len(cells)} cells, but the header "
                        f"has {len(names)}: "
                        + _width_remedy(names, cells, line < last, self._header.separator)
                    )
        except csv.Error:
            line = self._header.line + last + 1
            return self._file.error(f"line {line} opens a quote that is never closed")
        return None

    def _check_quotes(self, names: list[str], columns: list[pa.ChunkedArray]) -> None:
        """A quote left open swallows the rows after it, and the table may still parse."""
        if not self._has_quotes or all(first(pc.match_substring(c, "\n")) is None for c in columns):
            return
        separator, lines = self._header.separator, self._text.split("\n")
        for line, last, cells in records(self._text, separator):
            if line < last and _swallows_rows(lines[line - 1 : last], cells, separator):
                pairs = zip(names, cells, strict=False)
                name = next((name for name, cell in pairs if "\n" in cell), names[-1])
                raise self._file.error(
                    f"column {quoted(name)}, line {self._header.line + line}: a quote opens here "
                    "and is not closed, so the lines after it would be lost; close it or remove it"
                )

    def _check_for_totals(self, labels: pa.ChunkedArray) -> None:
        last = labels[-1].as_py()
        if key(last).rstrip(":") in _TOTALS and first(pc.equal(labels, last)) == len(labels) - 1:
            raise self._file.error(
                f"{self._place(len(labels) - 1)} begins with {quoted(last)}, so it sums up the "
                "rows above and is not one of them; remove it"
            )

    def _place(self, row: int) -> str:
        line, _, _ = next(islice(records(self._text, self._header.separator), row, None))
        return f"line {self._header.line + line}"


def _swallows_rows(lines: list[str], cells: list[str], separator: str) -> bool:
    """Whether the lines of one row are badly quoted, or are each a row like it but for quotes."""
    text = re.sub(rf'" +(?={re.escape(separator)}|$)', '"', "\n".join(lines).rstrip("\n"))
    try:
        next(csv.reader([text], delimiter=separator, strict=True))
    except csv.Error:
        # A last row whose quote stays open loses nothing.
        return "\n" in text
    if any(f"{separator} " in cell for cell in cells):  # Punctuation, as in an address.
        return False
    places = number_places(cells)
    alone = (number_places(line.replace('"', "").split(separator)) for line in lines)
    return any(places) and all(each == places for each in alone)


def _width_remedy(names: list[str], cells: list[str], spans_lines: bool, separator: str) -> str:
    if spans_lines:
        return "a quote opens on it and runs into the next line; close it or remove it"
    if len(cells) < len(names):
        return (
            f"it ends before the column {quoted(names[len(cells)])}. Complete the row, "
            "or remove it if it is a note"
        )
    return (
        f"it goes on after the column {quoted(names[-1])}. "
        f"Put quotes around cells that hold {separator!r}"
    )
