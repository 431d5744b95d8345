"""The requests that were found to bring the engine down."""

import hashlib
import time
from typing import NamedTuple

from engine.calls.request import Request
from utils import jsonio
from utils.errors import BreaksEngine

BLOCKED_FOR_S = 3600

_MOST_BLOCKED = 1000
_INCIDENTAL_FIELDS = ("stream", "stream_options", "user", "metadata")


def fingerprint(request: Request) -> bytes:
    """The same for two requests that ask the engine for the same work."""
    fields = sorted(item for item in request.fields.items() if item[0] not in _INCIDENTAL_FIELDS)
    try:
        return hashlib.sha256(jsonio.dumps([request.path, fields])).digest()
    except TypeError:  # it is not JSON, so the client refuses it before it is sent
        return b""


class _Entry(NamedTuple):
    until: float
    cause: str


class Blocklist:
    def __init__(self) -> None:
        self.culprits = 0  # how many were ever added
        self._entries: dict[bytes, _Entry] = {}

    def add(self, request: Request, cause: str) -> None:
        self._entries[fingerprint(request)] = _Entry(time.monotonic() + BLOCKED_FOR_S, cause)
        self.culprits += 1
        if len(self._entries) > _MOST_BLOCKED:
            del self._entries[next(iter(self._entries))]

    def refusal(self, request: Request) -> BreaksEngine | None:
        if not self._entries:
            return None
        entry = self._entries.get(fingerprint(request))
        if entry is None or entry.until <= time.monotonic():
            return None
        return BreaksEngine(
            f"This request brings the engine down, even when it runs alone: {entry.cause} It is refused "
            "for an hour. Look at its schema, grammar and sampling options."
        )
