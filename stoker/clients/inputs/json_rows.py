"""JSON Lines, a JSON array, or indented objects one after another, without loading the whole file."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Any

from stoker.clients.errors import BadRow
from stoker.clients.inputs.lines import FENCE, STRAY_MARKS, Unreadable, Values, read_text
from stoker.clients.inputs.rows import MAX_ROW_CHARS, TOO_LONG

# A string cannot span lines, so one that is left open ends with its line and spoils only its own row.
_TOKEN = re.compile(r'"[^"\\\n]*(?:\\.?[^"\\\n]*)*"?|[\[\]{},:]|\s+|(?://|#).*|[^"\[\]{},:\s]+')
_STRING_OR_LAST_COMMA = re.compile(r'("[^"\\]*(?:\\.?[^"\\]*)*"?)|,(?=\s*[}\]])')
_CLOSED_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')
_BLOCK_CHARS = 1 << 16
_COMMENT_STARTS = ("#", "//")


class _OpenString(BadRow):
    """A row in which a line ends inside a string. The next lines may be more of that string."""

    def __init__(self) -> None:
        super().__init__("it is not valid JSON (a string is not closed on its line)")


def read_json(text: IO[str]) -> Values:
    """A row with an open string is one bad row, if what follows it is surely a row of its own."""
    sure_rows: tuple[type, ...]
    if _is_lines(text):
        values = _lines(text)
        sure_rows = (dict, list, str, _OpenString)
    else:
        values = _elements(text)
        sure_rows = (dict,)  # once a quote is missing, what stands between two strings looks like a string
    open_line = None
    for line, value in values:
        if open_line and not isinstance(value, sure_rows):
            raise Unreadable(
                f"line {open_line}, starts a row with a string that is not closed on its line, so nobody can "
                "tell where the row ends. Close it, and write a line break inside a string as \\n"
            )
        open_line = line if isinstance(value, _OpenString) else None
        yield line, value


def count_json(text: IO[str]) -> Iterator[None]:
    """One item for each row, without parsing it."""
    if _is_lines(text):
        yield from (None for _, line in read_text(text) if not str(line).lstrip().startswith(_COMMENT_STARTS))
        return
    depth = 0  # inside a row, so the brackets of the array of rows do not count
    for token in _tokens(text):
        if depth == 0 and token.startswith(("{", '"')):
            yield None
        if token == "{" or (token == "[" and depth):
            depth += 1
        elif token in ("}", "]") and depth:
            depth -= 1


def _lines(text: IO[str]) -> Values:
    for number, line in read_text(text):
        if isinstance(line, BadRow):
            yield number, line
        elif not line.lstrip().startswith(_COMMENT_STARTS):
            yield number, _parse_line(line.lstrip())


def _parse_line(line: str) -> Any:
    value = parse(line.removesuffix(","))
    is_broken_json = isinstance(value, BadRow) and line.startswith(("{", "[", '"'))
    if is_broken_json and any(map(_is_open, _TOKEN.findall(line))):
        return _OpenString()
    return value


def _is_open(token: str) -> bool:
    return token.startswith('"') and not _CLOSED_STRING.fullmatch(token)


def parse(source: str) -> Any:
    """The value, or a BadRow. NaN, which pandas writes for an empty cell, is read as null."""
    if len(source) > MAX_ROW_CHARS:
        return BadRow(TOO_LONG)
    try:
        try:
            return _loads(source)
        except json.JSONDecodeError:  # try again without trailing commas
            return _loads(_STRING_OR_LAST_COMMA.sub(lambda found: found[1] or " ", source))
    except json.JSONDecodeError as error:
        return BadRow(f"it is not valid JSON ({error.msg.removesuffix(' at')}, at character {error.pos + 1})")
    except (RecursionError, ValueError):
        return BadRow("it is nested too deep, or holds a number of thousands of digits")


def _loads(source: str) -> Any:
    return json.loads(source, parse_constant=lambda _: None, strict=False)


def _is_lines(text: IO[str]) -> bool:
    """Whether each line is a row of its own. Leaves the text at its start."""
    head = text.read(_BLOCK_CHARS)
    if head.lstrip().startswith("[") and "\n" not in head.strip():
        # A long first line is the whole array or one list of messages. The second line tells which.
        head += text.readline(MAX_ROW_CHARS) + text.read(_BLOCK_CHARS)
    text.seek(0)
    stripped = (line.strip() for line in head.split("\n"))
    lines = (line for line in stripped if line and not line.startswith((*_COMMENT_STARTS, "```")))
    first = next(lines, "")
    second = next(lines, "")
    if first.startswith("["):  # an array, unless each line is a list of messages
        return second.startswith(("[", "{", '"')) and isinstance(parse(first), list)
    is_unfinished = first.startswith("{") and isinstance(parse(first.removesuffix(",")), BadRow)
    goes_on = bool(second) and not second.startswith("{")
    return not (is_unfinished and goes_on)


def _tokens(text: IO[str]) -> Iterator[str]:
    held = ""
    while block := text.read(max(_BLOCK_CHARS, len(held))):
        # The last token may go on in the next block.
        *whole, held = _TOKEN.findall(held + block)
        yield from whole
    yield held


@dataclass
class _Element:
    """The tokens of one row, as far as they have been read. Past the limit on size, no more are kept."""

    line: int
    tokens: list[str] = field(default_factory=list)
    size: int = 0
    open_brackets: list[str] = field(default_factory=list)

    def add(self, token: str) -> None:
        if self.size <= MAX_ROW_CHARS:
            self.tokens.append(token)
            self.size += len(token)
        if token in ("{", "["):
            self.open_brackets.append(token)
        elif token in ("}", "]") and self.open_brackets:
            self.open_brackets.pop()

    def value(self) -> Any:
        return _OpenString() if any(map(_is_open, self.tokens)) else parse("".join(self.tokens))


def _elements(text: IO[str]) -> Values:
    """Cut at the brackets, and leave the parsing of each element to `parse`."""
    element = None
    line = 1
    previous = ""
    in_array = False
    for token in _tokens(text):
        if _is_blank_or_comment(token):
            line += token.count("\n")
            if element:
                element.add(" ")
            continue
        if element and token == "{" and element.open_brackets[-1] == "{" and previous != ":":
            # No object can start here, so the one before was never closed.
            yield element.line, element.value()
            element = None
        previous = token
        if not element:
            array_bracket = "]" if in_array else "["
            if token == array_bracket:
                in_array = not in_array
            if token in (array_bracket, ","):
                continue
            element = _Element(line)
        element.add(token)
        if not element.open_brackets:
            yield element.line, element.value()
            element = None
    if element:
        yield element.line, element.value()
    elif in_array:
        yield line, BadRow("the array is never closed, so the file may be cut short")


def _is_blank_or_comment(token: str) -> bool:
    is_blank = not token.strip(STRAY_MARKS).strip()
    return is_blank or token.startswith(_COMMENT_STARTS) or bool(FENCE.fullmatch(token))


def read_one(source: str) -> Any:
    """The one value in a text, read as leniently as a file's rows are. Raises BadRow."""
    values = [value for _, value in islice(_elements(io.StringIO(source)), 2)]
    if values and isinstance(values[0], BadRow):
        raise values[0]
    if len(values) != 1:
        raise BadRow("it must hold one JSON object")
    return values[0]
