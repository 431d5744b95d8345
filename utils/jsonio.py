"""JSON at orjson's speed, with the standard library's tolerance and bounds on nesting and width."""

import gc
import json
import re
from collections.abc import Iterator
from typing import Any

import orjson

from utils.errors import InvalidRequest, TooLarge

MAX_DEPTH = 100
MAX_VALUES = 2_000_000

_LARGE_BYTES = 100_000
_NESTING = (dict, list)
_TOKENS = re.compile(rb'"[^"]*"?|[\[\]{}]')


def loads(raw: bytes | str) -> Any:
    """Parse JSON, or raise ValueError.

    A value that is nested too deep to parse is cut off at twice MAX_DEPTH. So `too_deep` still refuses it,
    and the rest of the document survives: one bad job must not lose its whole batch.
    """
    if len(raw) < _LARGE_BYTES or not gc.isenabled():
        return _parsed(raw)
    gc.disable()  # the collector would walk the growing document repeatedly, at several times the cost
    try:
        return _parsed(raw)
    finally:
        gc.enable()


def _parsed(raw: bytes | str) -> Any:
    try:
        return orjson.loads(raw)
    except orjson.JSONDecodeError:  # also NaN, a lone surrogate, or more than 1024 levels
        return json.loads(_pruned(raw.encode(errors="surrogatepass") if isinstance(raw, str) else raw))


def dumps(value: Any) -> bytes:
    """Compact UTF-8 JSON. Raises TypeError for what JSON cannot hold."""
    try:
        return orjson.dumps(value)
    except TypeError:  # also an integer past 64 bits, a key that is a number, or a lone surrogate
        try:
            return json.dumps(value, separators=(",", ":")).encode()
        except (ValueError, RecursionError) as error:
            raise TypeError(str(error)) from None


def for_engine(value: Any) -> bytes:
    """As `dumps`, with U+FFFD for half of a surrogate pair, as a client leaves when it cuts an emoji."""
    raw = dumps(value)
    if b"\\ud" not in raw:
        return raw
    return re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(value, ensure_ascii=False)).encode()


def too_deep(value: Any) -> bool:
    """Whether it is nested over MAX_DEPTH levels deep. Each step lists the containers one level down."""
    level = [value] if isinstance(value, _NESTING) else []
    for _ in range(MAX_DEPTH):
        level = [
            child
            for group in level
            if group
            for child in (group.values() if isinstance(group, dict) else group)
            if isinstance(child, _NESTING)
        ]
        if not level:
            return False
    return True


def too_wide(text: str) -> bool:
    """Whether JSON text has over MAX_VALUES values, an empty array or object counting twice.

    Ask before parsing: tiny values take up to 40 times their text in memory, and seconds to build.
    """
    if len(text) <= MAX_VALUES or sum(map(text.count, ",[{")) <= MAX_VALUES:
        return False
    values = 0
    for _, _, bare in _blocks(text.encode(errors="surrogatepass"), 65536):
        values += bare.count(b",") + bare.count(b"[") + bare.count(b"{")
        if values > MAX_VALUES:
            return True
    return False


def read_object(text: str, name: str, hint: str = "") -> dict[str, Any]:
    """A caller's JSON object, or InvalidRequest. `name` says what the text is, for the error."""
    if too_wide(text):
        raise TooLarge(f"{name} holds more than the limit of {MAX_VALUES:,} JSON values.")
    try:
        value = loads(text)
    except ValueError as error:
        raise InvalidRequest(f"{name} is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"{name} must be a JSON object.{hint}")
    return value


def _blocks(raw: bytes, size: int) -> Iterator[tuple[int, bytes, bytes]]:
    """Cut JSON into blocks of about `size` bytes, never within a string.

    Each comes as its offset, its bytes with escaped quotes blanked out, and its bytes without any strings.
    Callers count in whole blocks, because a Python step for each token would take seconds.
    """
    plain = raw.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    start = 0
    while start < len(plain):
        end = start + size
        if plain.count(b'"', start, end) % 2:  # the block would end within a string
            end = plain.find(b'"', end) + 1 or len(plain)
        block = plain[start:end]
        yield start, block, b"".join(block.split(b'"')[::2])
        start = end


def _pruned(raw: bytes) -> bytes:
    """With null for whatever is nested twice as deep as is allowed."""
    limit = 2 * MAX_DEPTH
    kept = []
    start = 0  # of the next stretch to keep
    depth = 0
    for offset, block, bare in _blocks(raw, 256):
        opened = bare.count(b"[") + bare.count(b"{")
        closed = bare.count(b"]") + bare.count(b"}")
        if depth + opened < limit or depth - closed >= limit:  # this block cannot cross the limit
            depth += opened - closed
            continue
        for token in _TOKENS.finditer(block):
            if token[0] in (b"[", b"{"):
                depth += 1
                if depth == limit:
                    kept += [raw[start : offset + token.start()], b"null"]
            elif token[0] in (b"]", b"}"):
                if depth == limit:
                    start = offset + token.end()
                depth -= 1
    if depth >= limit:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    return b"".join([*kept, raw[start:]])
