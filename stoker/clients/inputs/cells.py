"""A table's row, its columns' names, and any value as text."""

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

MISSING: Any = object()
CONTINUED = re.compile(r"(.*) \(continued \d+\)", re.DOTALL)

_STRAY_START = re.compile(r"\A(\s*\n|[ \xa0](?=\S))")
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_NUMBER = re.compile(r"[+-]?[$€£¥]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)? ?[%$€£¥]?")


class Cells(dict[str, Any]):
    """A row of a table. Unlike a JSON object's keys, its other columns are data, and never parameters."""

    problem: str | None = None
    is_hidden = False


@dataclass(frozen=True)
class Shown:
    """A cell of a workbook. A prompt gets its text, and a table that has types gets its value."""

    text: str
    value: Any
    number_format: str
    is_error: bool = False  # such as #N/A
    problem: str | None = None  # why the cell has no value that can be used


class ColumnLayout(NamedTuple):
    width: float = 0  # 0 is the default width
    is_hidden: bool = False


def plain_value(cell: Any) -> Any:
    return cell.value if isinstance(cell, Shown) else cell


def continued_name(name: str, part: int) -> str:
    """The name of a column that holds the next part of a text that is too long for one cell."""
    return f"{name} (continued {part})"


def without_stray_spaces(text: str) -> str:
    """Remove blank space at the end, and blank lines or a single space in front. Indentation stays."""
    text = text.rstrip()
    return _STRAY_START.sub("", text) if text[:1].isspace() else text


def escape_formula(text: str) -> str:
    """Put a `'` before text that a spreadsheet would run as a formula, or that looks escaped already."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unescape_formula(text: str) -> str:
    return text[1:] if text.startswith("'") and escape_formula(text[1:]) == text else text


def plain_name(name: object) -> str:
    """The name in lower case and with `_` between its words, for comparing it with others."""
    return re.sub(r"[\s_-]+", "_", as_text(name).strip().casefold())


@functools.lru_cache(4096, typed=True)
def _plain_key(key: Hashable) -> str:
    """Every row is searched for the same few names."""
    return plain_name(key)


def distinct(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """The names, with a number after each that is taken already or is empty."""
    used = {name.casefold() for name in taken}
    result = []
    for place, given in enumerate(names, 1):
        stem = given or f"column_{place}"
        name = stem
        count = 1
        while name.casefold() in used:
            count += 1
            name = f"{stem}_{count}"
        used.add(name.casefold())
        result.append(name)
    return result


def look_up(record: Any, path: str) -> Any:
    """The value of a column, or of nested keys such as `a.b[0]`; else MISSING."""
    value = _step(record, path)
    if value is not MISSING:
        return value
    for step in re.findall(r"[^.\[\]]+", path) or [""]:
        record = _step(record, step)
    return record


def root_of(path: str) -> str:
    """The column or key in which a path such as `a.b[0]` begins."""
    return re.split(r"[.\[]", path)[0]


def _step(holder: Any, name: str) -> Any:
    if isinstance(holder, Mapping):
        if name in holder:
            return holder[name]
        wanted = _plain_key(name)
        return next((value for key, value in holder.items() if _plain_key(key) == wanted), MISSING)
    if isinstance(holder, list) and re.fullmatch(r"-?\d{1,9}", name):
        with contextlib.suppress(IndexError):
            return holder[int(name)]
    return MISSING


def as_text(value: Any) -> str:
    """As a spreadsheet would show it: a whole number has no decimals, and a date at midnight no time."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, Shown):
        return value.text
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, dict | list | bool):
        with contextlib.suppress(RecursionError):
            return json.dumps(value, ensure_ascii=False, default=as_text, skipkeys=True)
        return "(nested too deep)"
    return str(value)


def writable_text(value: Any) -> str:
    """As `as_text`, without the NULs and undecodable bytes that no table can hold."""
    return re.sub("[\ud800-\udfff\0]", "\ufffd", as_text(value))
