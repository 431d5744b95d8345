"""A string's `pattern`, `format` and lengths as one schema that the engines enforce."""

import functools
import math
from typing import Any

from engine.backends.common.constraints import formats, lengths, patterns
from engine.backends.common.constraints.patterns import Unenforceable

_MAX_OWN_LENGTH = 1999  # that the compiler can count to by itself
_HTTP_URL_LENGTH = 2083  # by which pydantic's HttpUrl is known
_ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"


@functools.lru_cache(maxsize=256)
def narrowed(pattern: str | None, form: str | None, least: int, most: float) -> dict[str, Any] | None:
    """None if no string fits. Raises re.error or Unenforceable."""
    pattern = _pattern_for(pattern, form, most)
    if least > most:
        return None
    can_count = least <= _MAX_OWN_LENGTH and (most <= _MAX_OWN_LENGTH or most == math.inf)
    if can_count and not pattern:
        schema: dict[str, Any] = {"type": "string"}
        if least:
            schema["minLength"] = least
        if most < math.inf:
            schema["maxLength"] = most
        return schema
    node = patterns.parsed(pattern) if pattern else patterns.ANY_TEXT
    fitted = lengths.within(node, least, most)
    return {"type": "string", "pattern": patterns.written(fitted)} if fitted else None


def _pattern_for(pattern: str | None, form: str | None, most: float) -> str | None:
    """One pattern for both keywords. Two well-known ones with look-aheads have an equivalent without."""
    if pattern == PYDANTIC_DECIMAL + r"\d*\.?\d*$":
        pattern = r"^-?\d+(\.\d+)?$"
    if form == "email" and pattern and pattern.startswith(_ZOD_EMAIL):  # the format's pattern meets it
        pattern = None
    if not form:
        return pattern
    if not pattern:
        is_http = form == "uri" and most == _HTTP_URL_LENGTH
        return f"^{formats.HTTP_URL if is_http else formats.PATTERNS[form]}$"
    if not (pattern.startswith("^") and pattern.endswith(("$", "$)"))):
        raise Unenforceable("a `format` beside it, unless the pattern spells out the whole string")
    return pattern
