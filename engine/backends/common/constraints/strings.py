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
    if pattern == PYDANTIC_DECIMAL + r"\d*\.?\d*$":
        pattern = r"^-?\d+(\.\d+)?$"
    if form == "email" and pattern and pattern.startswith(_ZOD_EMAIL):  # which every address here meets
        pattern = None
    if pattern and form and not (pattern.startswith("^") and pattern.endswith(("$", "$)"))):
        raise Unenforceable("a `format` beside it, unless the pattern spells out the whole string")
    if form and not pattern:
        is_http = form == "uri" and most == _HTTP_URL_LENGTH
        pattern = f"^{formats.HTTP_URL if is_http else formats.PATTERNS[form]}$"
    if least > most:
        return None
    if not pattern and least <= _MAX_OWN_LENGTH and not _MAX_OWN_LENGTH < most < math.inf:
        return (
            {"type": "string"}
            | ({"minLength": least} if least else {})
            | ({"maxLength": most} if most < math.inf else {})
        )
    node = patterns.parsed(pattern) if pattern else patterns.ANY_TEXT
    fitted = lengths.within(node, least, most)
    return {"type": "string", "pattern": patterns.written(fitted)} if fitted else None
