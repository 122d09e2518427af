"""Dates and times as people write them, as seconds since 1970 in UTC."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainshed.data.table.ids import are_ids
from trainshed.data.table.names import quoted
from trainshed.data.table.sheet import Column, first, without_missing
from trainshed_core.config.data import SERIAL_DATES

Seconds = NDArray[np.float64]

_SAMPLE_ROWS = 100
_ORDERS = {"dmy": "%d/%m/%Y", "mdy": "%m/%d/%Y", "ymd": "%y-%m-%d"}
_MAY_BE_DATE = re.compile(r"(?i)\d[-/]\d|\d\.\d+\.\d|[a-z]{3}|^\d{8}$")
_CLOCK = (
    r"(?i)(?:t|,? +at +|[, ]+)(?P<clock>\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? *(?:[ap]\.?m\.?)? *"
    r"(?:z|utc|gmt)? *(?:[-+]\d\d(?::?\d\d)?)?)"
)
_SERIAL = r"^[1-6]\d{4}([.,]\d+)?$"
"""A spreadsheet's count of days, for the years 1927 to 2091."""
_SERIAL_OF_1970 = 25_569
_RECENT_SERIALS = range(36_526, 51_136)  # The years 2000 to 2039.
_DATE_NAME = re.compile(r"(?i:(^|(?<!\bto)\W)(date|datum|datetime|timestamp)($|\W))|[a-z]Date$")
_FILLERS = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? |(?<=\d)(st|nd|rd|th)\b( of)?")
_MONTH_ENDINGS = re.compile(r"(?<=[a-z]{3})(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)\b")
_FIELDS = {"Y": r"(1[6-9]|2[0-2])\d\d", "y": r"\d\d", "N": r"\d\d?", "B": "[a-z]{3}"}
_FIELDS |= {"/": "[-/.]", "_": "[-/., ]*"}
_SHAPES: dict[str, str | dict[str, str]] = {
    "Y/N/N": "%Y %m %d",
    "N/N/Y": {"dmy": "%d %m %Y", "mdy": "%m %d %Y"},
    "y-y-y": {"dmy": "%d %m %y", "mdy": "%m %d %y", "ymd": "%y %m %d"},
    r"N\x2fN\x2fy|y\.y\.y": {"dmy": "%d %m %y", "mdy": "%m %d %y"},  # But no version, as 1.2.10.
    "N_B_Y": "%d %b %Y",
    "N_B_y": "%d %b %y",
    "B_N_Y": "%b %d %Y",
    "Y_B_N": "%Y %b %d",
    "Yyy": "%Y%m%d",
    r"Y[-\x2f]y": "%Y %m",
    r"y[-\x2f]Y": "%m %Y",
    "B_Y": "%b %Y",
}
"""The `strptime` format of each spelling once its parts are set apart by spaces."""
_FORMATS = [(re.compile(k.translate(str.maketrans(_FIELDS))), v) for k, v in _SHAPES.items()]


def is_mostly_dates(column: Column) -> bool:
    sample = column.sample(_SAMPLE_ROWS)
    texts = sample.to_pylist()
    if _are_serials(sample):
        return _serials_are_dates(column)
    if 2 * sum(1 for text in texts if _MAY_BE_DATE.search(text)) <= len(texts):
        return False
    read = np.any([~np.isnan(each) for each in _readings(sample).values()], axis=0)
    # 20210305 and 2021-03 are also how numbers and ranges look.
    if all(re.fullmatch(r"\d+([-/]\d+)?", text) for text in texts):
        return bool(read.all())
    return bool(read.mean() > 0.5)


def _are_serials(cells: pa.ChunkedArray) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, _SERIAL)).as_py())


def _serials_are_dates(column: Column) -> bool:
    """A spreadsheet saves a date that has lost its format as a number, such as 45356."""
    cells = without_missing(column.cells.cast(pa.string()))
    if not _are_serials(cells):
        return False
    if _DATE_NAME.search(column.name.replace("_", " ")):
        return True
    days = [float(text.replace(",", ".")) for text in pc.unique(cells).drop_null().to_pylist()]
    # Amounts seldom keep to this range, and those that do mostly have cents or are round.
    recent = all(day.is_integer() and int(day) in _RECENT_SERIALS for day in days)
    if recent and len(days) >= 10 and any(day % 5 for day in days) and not are_ids(column):
        raise column.error(
            first(pc.is_valid(cells)) or 0,
            "and all the others may be numbers, or dates as a spreadsheet counts them. List the "
            "column in `data.numeric` or `data.categorical`, or set `data.dates` to "
            f"{{{quoted(column.name)}: {SERIAL_DATES}}}",
        )
    return False


def read_dates(column: Column, form: str | None, usual: str | None) -> tuple[Seconds, str | None]:
    """The column's moments, NaN where missing, and the order of day and month if that mattered.

    `form` is a `strptime` format. A file in which no cell has it is read as if there were none,
    and `usual` is then the order for a file that does not show its own.
    """
    cells = without_missing(column.cells.cast(pa.string()))
    present = pc.is_valid(cells).to_numpy()
    if form is not None and form != SERIAL_DATES:
        seconds = _each(cells, partial(_moment, form=form))
        if not np.isnan(seconds).all():
            _expect_all(column, seconds, present, f"with the format {quoted(form)} (`data.dates`)")
            return seconds, usual
        if "%d" in form and "%m" in form and not form.startswith(("%Y", "%y")):
            usual = "dmy" if form.index("%d") < form.index("%m") else "mdy"
    readings = _readings(cells)
    unread = {order: int(np.isnan(seconds).sum()) for order, seconds in readings.items()}
    best = [order for order in readings if unread[order] == min(unread.values())]
    order = usual if usual in best else best[0]
    seconds = readings[order]
    how = "in the spelling of the others" if form is None else f"with the format {quoted(form)}"
    _expect_all(column, seconds, present, how)
    for other in best:
        if order != usual and (differs := (readings[other] != seconds) & present).any():
            ways = (f"{{{quoted(column.name)}: {quoted(_ORDERS[way])}}}" for way in (order, other))
            raise column.error(
                int(differs.argmax()),
                "can be read as two dates, and no other cell shows which part is the day. Give "
                f"its format in `data.dates`, such as {' or '.join(ways)}",
            )
    return seconds, order if len(best) < len(readings) else usual


def _expect_all(column: Column, seconds: Seconds, present: NDArray[np.bool_], how: str) -> None:
    if (unread := np.isnan(seconds) & present).any():
        raise column.error(
            int(unread.argmax()),
            f"is not a date {how}. Correct it, give the column's format in `data.dates`, list the "
            'cell in `data.na_values` if it means "missing", or list the column in `data.drop`',
        )


def _readings(cells: pa.ChunkedArray) -> dict[str, Seconds]:
    """The moments under each order of day, month and year."""
    if _are_serials(cells):
        days = pc.replace_substring(cells, ",", ".").cast(pa.float64()).to_numpy()
        return {"ymd": np.round((days - _SERIAL_OF_1970) * 86_400)}
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):  # All of it is ISO 8601.
            micro = cells.cast(pa.timestamp("us", zone)).cast(pa.int64())
            return {"ymd": micro.cast(pa.float64(), safe=False).to_numpy() / 1e6}
    # Apart, days and times of day have few different values each.
    days = pc.replace_substring_regex(cells, _CLOCK, " ", max_replacements=1)
    clocks = pc.struct_field(pc.extract_regex(cells, _CLOCK), "clock").fill_null("0:00")
    into_day = _each(clocks, _clock)
    return {order: _each(days, partial(_day, order=order)) + into_day for order in _ORDERS}


def _each(cells: pa.ChunkedArray, parse: Callable[[str], float]) -> Seconds:
    unique = pc.unique(cells)
    parsed = np.array([math.nan if text is None else parse(text) for text in unique.to_pylist()])
    seconds: Seconds = parsed[pc.index_in(cells, unique).to_numpy()]
    return seconds


def _day(text: str, order: str) -> float:
    text = _MONTH_ENDINGS.sub("", _FILLERS.sub("", text.lower().strip()))
    for shape, forms in _FORMATS:
        if shape.fullmatch(text) and (
            form := forms if isinstance(forms, str) else forms.get(order)
        ):
            return _moment(" ".join(re.findall(r"\d+|[a-z]+", text)), form)
    return math.nan


def _clock(text: str) -> float:
    """The seconds from midnight in UTC."""
    text = re.sub(r"\s|(?<=[APM])\.|(UTC|GMT)(?= *[-+])", "", text.upper()).replace(",", ".")
    text = re.sub(r"([-+]\d\d)$", r"\g<1>00", re.sub("UTC|GMT", "Z", text))
    text = re.sub(r"(\.\d{6})\d+", r"\1", text)
    form = "%I:%M" if "M" in text else "%H:%M"
    for field, pattern in ((":%S", r"^\d+:\d+:"), (".%f", r"\."), ("%p", "M"), ("%z", "[-+Z]")):
        form += field if re.search(pattern, text) else ""
    return _moment(f"1970 {text}", f"%Y {form}")


def _moment(text: str, form: str) -> float:
    try:
        moment = datetime.strptime(text, form)  # noqa: DTZ007
    except ValueError:
        return math.nan
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
