"""Numbered lines, of bounded length."""

import re
from collections.abc import Iterator
from typing import IO, Any

from stoker.clients.errors import BadRow
from stoker.clients.inputs.cells import without_stray_spaces
from stoker.clients.inputs.rows import MAX_ROW_CHARS, TOO_LONG

Values = Iterator[tuple[int, Any]]
"""What a reader yields: the line that each row starts on, and its value or a BadRow."""

# Joined files have byte-order marks inside them, and old editors end a file with Ctrl-Z.
STRAY_MARKS = "\ufeff\x1a\x00"
# Files copied from a chat come inside a Markdown code block.
FENCE = re.compile(r"\s*```\w*\s*")


class Unreadable(Exception):
    """Where the next row starts is not known. The text finishes the sentence "in.csv, ..."."""


def numbered(text: IO[str]) -> Iterator[tuple[int, str | BadRow]]:
    number = 0
    while line := text.readline(MAX_ROW_CHARS + 1):
        number += 1
        if len(line) <= MAX_ROW_CHARS or line.endswith("\n"):
            yield number, line.strip(STRAY_MARKS)
            continue
        while line and not line.endswith("\n"):
            line = text.readline(1 << 20)
        yield number, BadRow(TOO_LONG)


def read_text(text: IO[str]) -> Values:
    for number, line in numbered(text):
        if isinstance(line, BadRow):
            yield number, line
        elif line.strip() and not FENCE.fullmatch(line):
            yield number, without_stray_spaces(line)
