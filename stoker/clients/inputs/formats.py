"""What a workbook shows for a cell's value, under the cell's number format."""

import contextlib
import datetime
import functools
import re
from typing import Any

from openpyxl.styles.numbers import (
    BUILTIN_FORMATS,
    BUILTIN_FORMATS_MAX_SIZE,
    is_date_format,
    is_timedelta_format,
)
from openpyxl.utils.datetime import CALENDAR_MAC_1904, from_excel
from xlfmt import format_value

from stoker.clients.inputs.cells import Shown, as_text, without_stray_spaces

GENERAL = "General"

_BUILT_IN = {
    **BUILTIN_FORMATS,
    # openpyxl has these two wrong.
    44: r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)',
    47: "mm:ss.0",
    # East Asian dates and times, whose form the file does not record.
    **dict.fromkeys((27, 28, 29, 30, 31, 34, 35, 36, *range(50, 59)), "yyyy-mm-dd"),
    32: "h:mm",
    33: "h:mm:ss",
}
# Excel shows these as each reader's computer is set, so the model gets the unambiguous ISO form.
_LOCAL_DATES = {BUILTIN_FORMATS[14]: "yyyy-mm-dd", BUILTIN_FORMATS[22]: "yyyy-mm-dd hh:mm"}
# From here General gives 1.23457E+11, which would spoil a barcode or a phone number.
_SHOWN_IN_FULL_FROM = 1e11
_ESCAPED_CHARACTER = re.compile("_x(00[01][0-9A-F]|005F)_")
# Quoted text, an escaped character, a colour or a locale; but not [h], which counts hours past 24.
_LITERAL = r'"[^"]*"|\\.|\[(?![hms]+\])[^\]]*\]'
_LOCALE = re.compile(r"\[\$-[^\]]*\]")  # such as [$-409], which xlfmt takes for a dollar sign
_DAY_S = 86_400


def format_of_style(book: Any, style: int) -> str:
    number = book._cell_styles[style].numFmtId if style < len(book._cell_styles) else 0
    if number < BUILTIN_FORMATS_MAX_SIZE:
        return str(_BUILT_IN.get(number, GENERAL))
    return str(book._number_formats[number - BUILTIN_FORMATS_MAX_SIZE] or GENERAL)


def shown(stored: Any, number_format: str, epoch: datetime.datetime) -> Any:
    """A Shown; or the value itself, if it has no format and reads the same."""
    if stored is None:
        return None
    if isinstance(stored, str):
        value = _ESCAPED_CHARACTER.sub(lambda code: chr(int(code[1], 16)), stored).replace("\r\n", "\n")
        text = _text_as_shown(value, number_format)
    else:
        value = _typed(stored, number_format, epoch)
        formatted = _number_as_shown(stored, number_format, epoch)
        text = as_text(value) if formatted is None else formatted
    if number_format == GENERAL and text == as_text(value):
        return value
    return Shown(text, value, number_format)


def _text_as_shown(text: str, number_format: str) -> str:
    if number_format != GENERAL:
        formatted = str(format_value(text, number_format)).strip()
        if formatted != text.strip():  # a format that only pads would cost the indentation
            text = formatted
    return without_stray_spaces(text)


def _typed(stored: Any, number_format: str, epoch: datetime.datetime) -> Any:
    """Dates, times and durations are stored as numbers of days."""
    if type(stored) in (int, float) and _is_date(number_format):
        with contextlib.suppress(OverflowError, ValueError):
            return from_excel(stored, epoch, timedelta=is_timedelta_format(number_format))
    return stored


def _number_as_shown(stored: Any, number_format: str, epoch: datetime.datetime) -> str | None:
    """None if the plain value should be used: General would round it, or the format cannot show it."""
    if number_format.lower() in ("general", "@") and not isinstance(stored, bool):
        if not isinstance(stored, float) or abs(stored) >= _SHOWN_IN_FULL_FROM:
            return None
        number_format = GENERAL
    number_format = _LOCALE.sub("", number_format)
    try:
        if _is_date(number_format):
            number_format = _with_dots_escaped(_LOCAL_DATES.get(number_format, number_format))
            stored = _truncated(stored, number_format)
        text = format_value(stored, number_format, date1904=epoch == CALENDAR_MAC_1904)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None
    if set(text) == {"#"}:  # as for a negative date
        return None
    if "[>" in number_format and str(stored).startswith("-") and not re.search(r"[-(]", text):
        return None  # xlfmt has dropped the sign
    return " ".join(text.split())  # formats pad with spaces, to line up a column


@functools.lru_cache(1024)
def _is_date(number_format: str) -> bool:
    return bool(is_date_format(number_format))


@functools.lru_cache(1024)
def _with_dots_escaped(date_format: str) -> str:
    """xlfmt would leave out the dots of dd.mm.yyyy."""
    return re.sub(rf"({_LITERAL})|\.(?!0)", lambda found: found[1] or r"\.", date_format)


def _truncated(days: Any, date_format: str) -> Any:
    """Excel shows 12:30:45 as 12:30 under h:mm, where xlfmt would round up."""
    codes = re.sub(_LITERAL, "", date_format.lower())
    if "s" in codes or type(days) is not float:
        return days
    seconds = round(days * _DAY_S)
    if seconds < 0:
        return days
    shows_minutes = re.search(r"h\W*m|\[m", codes)
    step_s = 60 if shows_minutes else 3600
    return (seconds - seconds % step_s) / _DAY_S
