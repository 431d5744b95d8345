"""From a reply's bytes, cut anywhere, to its JSON values."""

import re
from typing import Any

from stoker.clients import codec, errors
from stoker.clients.errors import RequestFailed

MAX_EVENT_BYTES = 256_000_000

_LINE_END = re.compile(rb"[\n\r\0]")


class Decoder:
    """Reads server-sent events, values ended by newline or NUL, or one JSON document, whichever comes."""

    def __init__(self) -> None:
        self.done = False  # whether `data: [DONE]` has come
        self._line = bytearray()  # the start of a line whose end has not come
        self._document = bytearray()  # the lines so far of JSON that spans several
        self._data = bytearray()  # the same, for the `data` lines of one event

    def feed(self, chunk: bytes) -> list[Any]:
        *lines, tail = _LINE_END.split(chunk)
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += tail
        if len(self._line) + len(self._document) + len(self._data) > MAX_EVENT_BYTES:
            message = f"The server sent an event of more than {MAX_EVENT_BYTES:,} bytes."
            raise RequestFailed(message, errors.INVALID_RESPONSE)
        values: list[Any] = []
        for line in lines:
            if line:
                self._take(line, values)
        return values

    def close(self) -> list[Any]:
        values = self.feed(b"\n")
        rest = bytes(self._data or self._document).strip()
        if not rest:
            return values
        try:
            return [*values, codec.loads(rest)]
        except ValueError:
            if self._data or rest.startswith((b"{", b"[")):
                raise RequestFailed("The reply ends in the middle of an event.", errors.INCOMPLETE) from None
            start = rest[:200].decode(errors="replace")
            raise RequestFailed(f"The reply is not JSON: {start}", errors.INVALID_RESPONSE) from None

    def _take(self, line: bytes, values: list[Any]) -> None:
        if self._document:
            self._document += line
        elif line.startswith(b"data:"):
            data = line[5:].strip()
            if data == b"[DONE]":
                self.done = True
                return
            # An event may span several `data` lines: it is whole once it parses.
            self._data += data
            if self._data and _parse_into(values, bytes(self._data)):
                self._data.clear()
        elif line.startswith(b"error:"):  # older llama.cpp builds
            values.append({"error": line[6:].decode(errors="replace")})
        elif line.startswith((b":", b"event:", b"id:", b"retry:")):
            return
        elif not _parse_into(values, line):
            self._document += line.strip()


def _parse_into(values: list[Any], raw: bytes) -> bool:
    try:
        values.append(codec.loads(raw))
    except ValueError:
        return False
    return True
