"""JSON Lines, a JSON array, or indented objects one after another, without loading the whole file."""

import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from stoker.clients.errors import BadRow
from stoker.clients.inputs.lines import FENCE, Unreadable, Values, read_text
from stoker.clients.inputs.rows import MAX_ROW_CHARS, TOO_LONG

# A string cannot span lines, so one that is left open ends with its line and spoils only its own row.
_TOKEN = re.compile(r'"[^"\\\n]*(?:\\.?[^"\\\n]*)*"?|[\[\]{},:]|\s+|(?://|#).*|[^"\[\]{},:\s]+')
_STRING_OR_LAST_COMMA = re.compile(r'("[^"\\]*(?:\\.?[^"\\]*)*"?)|,(?=\s*[}\]])')
_CLOSED_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_BLOCK_CHARS = 1 << 16


class _OpenString(BadRow):
    """A row in which a line ends inside a string. The next lines may be more of that string."""

    def __init__(self) -> None:
        super().__init__("it is not valid JSON (a string is not closed on its line)")


def read_json(text: IO[str]) -> Values:
    is_lines = _is_lines(text)
    # In an array, what stands between two strings can pass for a string once a quote is missing.
    certain_rows = (dict, list, str, _OpenString) if is_lines else (dict,)
    open_on = None
    for line, value in _lines(text) if is_lines else _elements(text):
        if open_on and not isinstance(value, certain_rows):
            raise Unreadable(
                f"line {open_on}, starts a row with a string that is not closed on its line, so nobody can "
                "tell where the row ends. Close it, and write a line break inside a string as \\n"
            )
        open_on = line if isinstance(value, _OpenString) else None
        yield line, value


def count_json(text: IO[str]) -> Iterator[None]:
    """One item for each row, without parsing it."""
    if _is_lines(text):
        yield from (None for _, line in read_text(text) if not str(line).lstrip().startswith(("#", "//")))
        return
    depth = 0
    for token in _tokens(text):
        if token in ("{", "[") or token.startswith('"'):
            if depth == 0 and token == "[":  # the array of rows
                continue
            if depth == 0:
                yield None
            if token in ("{", "["):
                depth += 1
        elif token in ("}", "]") and depth:
            depth -= 1


def _lines(text: IO[str]) -> Values:
    for number, line in read_text(text):
        if isinstance(line, BadRow):
            yield number, line
        elif not line.lstrip().startswith(("#", "//")):
            value = parse(line.lstrip().removesuffix(","))
            is_open = isinstance(value, BadRow) and line.lstrip().startswith(("{", "[", '"'))
            yield number, _OpenString() if is_open and any(map(_is_open, _TOKEN.findall(line))) else value


def _is_open(token: str) -> bool:
    return token.startswith('"') and not _CLOSED_STRING.fullmatch(token)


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


def _is_lines(text: IO[str]) -> bool:
    """Leaves the text at its start."""
    head = text.read(_BLOCK_CHARS)
    if head.lstrip().startswith("[") and "\n" not in head.strip():  # a long list of messages, or the array
        head += text.readline(MAX_ROW_CHARS) + text.read(_BLOCK_CHARS)
    text.seek(0)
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
            yield start, _element(parts)
            parts = []
            nesting = []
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
            yield start, _element(parts)
            parts = []
    if parts:
        yield start, _element(parts)
    elif in_array:
        yield line, BadRow("the array is never closed, so the file may be cut short")


def _element(tokens: list[str]) -> Any:
    return _OpenString() if any(map(_is_open, tokens)) else parse("".join(tokens))


def read_one(source: str) -> Any:
    """The one value in a text, read as leniently as a file's rows are. Raises BadRow."""
    values = [value for _, value in islice(_elements(io.StringIO(source)), 2)]
    if values and isinstance(values[0], BadRow):
        raise values[0]
    if len(values) != 1:
        raise BadRow("it must hold one JSON object")
    return values[0]
