"""The memory that pictures take in a worker: what running jobs hold, and what is kept for later ones."""

import time
from collections import OrderedDict
from typing import NamedTuple

from engine.pipeline.pictures.media import Media
from utils.errors import Overloaded

MAX_HELD_BYTES = 1_000_000_000

_ENTRY_BYTES = 500  # what an entry costs beside its picture


class Lease:
    """Counts bytes against the worker's limit, until it is closed."""

    held_by_all = 0

    def __init__(self) -> None:
        self.held = 0

    def take(self, size: int) -> None:
        if Lease.held_by_all + size > MAX_HELD_BYTES:
            raise Overloaded("The worker holds too many pictures at the moment. Try again.")
        self.held += size
        Lease.held_by_all += size

    def close(self) -> None:
        Lease.held_by_all -= self.held
        self.held = 0


class Outcome(NamedTuple):
    """What became of a source. With neither field set, it was right as it came."""

    media: Media | None = None
    failure: str | None = None


class _Entry(NamedTuple):
    outcome: Outcome
    size: int
    expires: float


class Cache:
    """Drops what was used longest ago, once it holds more than `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()

    def get(self, key: bytes) -> Outcome | None:
        entry = self._entries.get(key)
        if entry is None or entry.expires <= time.monotonic():
            return None
        self._entries.move_to_end(key)
        return entry.outcome

    def put(self, key: bytes, outcome: Outcome, lifetime_s: float = float("inf")) -> None:
        if key in self._entries:
            self._bytes -= self._entries.pop(key).size
        size = _ENTRY_BYTES + (len(outcome.media.base64) if outcome.media else 0)
        self._entries[key] = _Entry(outcome, size, time.monotonic() + lifetime_s)
        self._bytes += size
        while self._bytes > self._max_bytes:
            _, oldest = self._entries.popitem(last=False)
            self._bytes -= oldest.size
