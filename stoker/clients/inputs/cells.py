"""A table's row, its columns' names, and any value as text."""

import contextlib
import datetime
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

MISSING: Any = object()


class Cells(dict[str, Any]):
    """A row of a table. Unlike a JSON object's keys, its other columns are data, and never parameters."""

    problem: str | None = None


def plain_name(name: object) -> str:
    """Without the differences that people do not see: letter case, and how words are joined."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def distinct(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """The names, with a number after each that is taken already or is empty."""
    used, result = {name.casefold() for name in taken}, []
    for place, given in enumerate(names, 1):
        name, count = given or f"column_{place}", 1
        while (candidate := name if count == 1 else f"{name}_{count}").casefold() in used:
            count += 1
        used.add(candidate.casefold())
        result.append(candidate)
    return result


def look_up(record: Any, path: str) -> Any:
    """The value of a column, or of nested keys such as `a.b[0]`; else MISSING."""
    if (value := _step(record, path)) is not MISSING:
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
        wanted = plain_name(name)
        return next((value for key, value in holder.items() if plain_name(key) == wanted), MISSING)
    if (
        isinstance(holder, list)
        and re.fullmatch(r"-?\d{1,9}", name)
        and -len(holder) <= int(name) < len(holder)
    ):
        return holder[int(name)]
    return MISSING


def as_text(value: Any) -> str:
    """As a spreadsheet would show it: a whole number has no decimals, and a date at midnight no time."""
    if value is None or isinstance(value, str):
        return value or ""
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
