"""JSON Lines, a JSON array, or indented objects one after another, without loading the whole file."""

import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from stoker.clients.inputs.lines import FENCE, Values, read_text
from stoker.clients.inputs.rows import MAX_ROW_CHARS, TOO_LONG, BadRow

# A string cannot span lines, so one that is left open ends with its line and spoils only its own row.
_TOKEN = re.compile(r'"[^"\\\n]*(?:\\.?[^"\\\n]*)*"?|[\[\]{},:]|\s+|(?://|#).*|[^"\[\]{},:\s]+')
_STRING_OR_LAST_COMMA = re.compile(r'("[^"\\]*(?:\\.?[^"\\]*)*"?)|,(?=\s*[}\]])')
_BLOCK_CHARS = 1 << 16


def read_json(text: IO[str]) -> Values:
    lines = _is_lines(text.read(_BLOCK_CHARS))
    text.seek(0)
    if not lines:
        yield from _elements(text)
        return
    for number, line in read_text(text):
        if isinstance(line, BadRow):
            yield number, line
        elif not line.startswith(("#", "//")):
            yield number, parse(line.removesuffix(","))


def parse(source: str) -> Any:
    """The value, or a BadRow. NaN, which pandas writes for an empty cell, is read as null."""
    if len(source) > MAX_ROW_CHARS:
        return BadRow(TOO_LONG)
    try:
        try:
            return _loads(source)
        except json.JSONDecodeError:
            return _loads(_STRING_OR_LAST_COMMA.sub(lambda found: found[1] or " ", source))
    except json.JSONDecodeError as error:
        return BadRow(f"it is not valid JSON ({error.msg.removesuffix(' at')}, at character {error.pos + 1})")
    except (RecursionError, ValueError):
        return BadRow("it is nested too deep, or holds a number of thousands of digits")


def _loads(source: str) -> Any:
    return json.loads(source, parse_constant=lambda _: None, strict=False)


def _is_lines(head: str) -> bool:
    lines = (line.strip() for line in head.split("\n"))
    first, second, *_ = *islice((s for s in lines if s and not s.startswith(("#", "//", "```"))), 2), "", ""
    if first.startswith("["):  # an array, unless each line is a list of messages
        return second.startswith(("[", "{", '"')) and isinstance(parse(first), list)
    spans_lines = first.startswith("{") and isinstance(parse(first.removesuffix(",")), BadRow)
    return not (spans_lines and second and not second.startswith("{"))


def _tokens(text: IO[str]) -> Iterator[str]:
    held = ""
    while block := text.read(max(_BLOCK_CHARS, len(held))):
        # The last token may go on in the next block.
        *whole, held = _TOKEN.findall(held + block)
        yield from whole
    yield held


def _elements(text: IO[str]) -> Values:
    """Cut at the brackets, and leave the parsing of each element to `parse`."""
    parts: list[str] = []
    nesting: list[str] = []
    line = start = 1
    size, previous, in_array = 0, "", False
    for token in _tokens(text):
        blank = not token.strip("\ufeff\x1a\x00").strip()
        if blank or token.startswith(("//", "#")) or FENCE.fullmatch(token):
            line += token.count("\n")
            parts += " " if parts and size <= MAX_ROW_CHARS else ""
            continue
        if token == "{" and nesting[-1:] == ["{"] and previous != ":":
            # No object can start here, so the one before was never closed.
            yield start, parse("".join(parts))
            parts, nesting = [], []
        previous = token
        if not parts:
            if token == "," or token == ("]" if in_array else "["):
                in_array ^= token != ","
                continue
            start, size = line, 0
        if size <= MAX_ROW_CHARS:
            parts.append(token)
            size += len(token)
        if token in ("{", "["):
            nesting.append(token)
        elif token in ("}", "]") and nesting:
            nesting.pop()
        if not nesting:
            yield start, parse("".join(parts))
            parts = []
    if parts:
        yield start, parse("".join(parts))
    elif in_array:
        yield line, BadRow("the array is never closed, so the file may be cut short")


def read_one(source: str) -> Any:
    """The one value in a text, read as leniently as a file's rows are. Raises BadRow."""
    values = [value for _, value in islice(_elements(io.StringIO(source)), 2)]
    if values and isinstance(values[0], BadRow):
        raise values[0]
    if len(values) != 1:
        raise BadRow("it must hold one JSON object")
    return values[0]
