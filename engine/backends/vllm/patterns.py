"""A schema's `pattern` may match anywhere in a string, but vLLM matches it against the whole string."""

import copy
import re
from typing import Any

from engine.backends.common.schema_checks import parts_of

# With no character that JSON escapes, since one compiler matches a string's JSON text and another its value.
_ANY_TEXT = r'[^"\\\n\r\t]*'
_ESCAPE_OR_SET = re.compile(r"\\[^AZz]|\[(?:\\.|[^\]\\])*\]")
_INNERMOST_GROUP = re.compile(r"\([^()]*\)")


def matching_anywhere(schema: Any) -> Any:
    """A copy of the schema, whose patterns allow any text at each end that has no anchor."""
    schema = copy.deepcopy(schema)
    for part in parts_of(schema):
        if isinstance(part.get("pattern"), str):
            part["pattern"] = "|".join(map(_padded, _alternatives(part["pattern"])))
    return schema


def _masked(pattern: str) -> str:
    """Of the same length, with blanks for what is escaped or in a set."""
    return _ESCAPE_OR_SET.sub(_blanks, pattern)


def _blanks(found: re.Match[str]) -> str:
    return " " * len(found[0])


def _alternatives(pattern: str) -> list[str]:
    """The pattern, split at each `|` that stands in no group."""
    outside = _masked(pattern)
    while _INNERMOST_GROUP.search(outside):
        outside = _INNERMOST_GROUP.sub(_blanks, outside)
    alternatives = []
    start = 0
    for piece in outside.split("|"):
        alternatives.append(pattern[start : start + len(piece)])
        start += len(piece) + 1
    return alternatives


def _padded(pattern: str) -> str:
    masked = _masked(pattern)
    before = "" if re.search(r"\^|\\A|\(\?[a-z]+\)", masked) else _ANY_TEXT  # flags must stay in front too
    after = "" if re.search(r"\$|\\[Zz]", masked) else _ANY_TEXT
    return before + pattern + after
