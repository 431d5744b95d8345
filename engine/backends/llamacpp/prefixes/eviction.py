"""Makes room in a pool by emptying the idle slots that were used longest ago.

Left to itself, llama-server empties the idle slot with the lowest id, which is also the one that it fills
next. So live conversations would push each other out, while dead ones stayed. And it makes no room at all for
a restored prefix.
"""

import asyncio
import collections
import contextlib
import zlib
from typing import NamedTuple

from engine.backends.llamacpp.prefixes.slots import Slot, Slots
from engine.calls.client import Client
from utils.errors import StokerError

_SLACK = 0.05  # of the pool is freed beyond the need, so that few requests have to wait for an eviction
_LEAST_HISTORY_BYTES = 2000
_CLOSING_BYTES = 8  # the brackets that end a prompt, and that its next turn lacks
_MEMORY = 64  # prompts that are known again when they return, and requests for which a return counts


class _Opening(NamedTuple):
    """What a conversation's next prompt will begin with."""

    length: int
    checksum: int
    last_bytes: bytes  # which rule out nearly every other prompt, at less cost than the checksum

    @classmethod
    def of(cls, prompt: bytes) -> "_Opening":
        opening = prompt[:-_CLOSING_BYTES]
        return cls(len(opening), zlib.crc32(opening), opening[-32:])

    def begins(self, prompt: bytes) -> bool:
        return (
            prompt.endswith(self.last_bytes, 0, self.length)
            and zlib.crc32(prompt[: self.length]) == self.checksum
        )


class Eviction:
    """`cheap_tokens` is less than `tokens` on a build where idle slots slow the others down.

    There, more than `cheap_tokens` are kept only while conversations come back for their histories.
    """

    def __init__(self, client: Client, slots: Slots, tokens: int, cheap_tokens: int) -> None:
        self._client = client
        self._slots = slots
        self._tokens = tokens
        self._cheap_tokens = cheap_tokens
        self._openings: collections.deque[_Opening] = collections.deque(maxlen=_MEMORY)
        self._requests_since_a_return = _MEMORY

    @property
    def keeps_histories(self) -> bool:
        return self._requests_since_a_return < _MEMORY

    def arrived(self, prompt: bytes) -> None:
        """Call this before a request waits for its turn: meanwhile its history could be evicted."""
        has_returned = any(opening.begins(prompt) for opening in self._openings)
        self._requests_since_a_return = 0 if has_returned else self._requests_since_a_return + 1

    async def make_room(self, slot: Slot) -> None:
        """For the prompt that `slot` has just been taken for."""
        if len(slot.prompt) >= _LEAST_HISTORY_BYTES and self._cheap_tokens < self._tokens:
            self._openings.append(_Opening.of(slot.prompt))
        slot.tokens = max(slot.tokens, round(len(slot.prompt) * self._slots.tokens_a_byte))
        most = self._tokens if self.keeps_histories else self._cheap_tokens
        excess = self._slots.tokens - most
        if excess <= 0:
            return
        excess += round(_SLACK * most)
        victims = []
        for idle in self._slots.idle():
            if excess > 0 and idle.tokens:
                excess -= idle.tokens
                victims.append(idle)
        if victims:
            await self._empty(victims)

    async def _empty(self, victims: list[Slot]) -> None:
        for slot in victims:
            slot.prompt = b""
            slot.tokens = 0
        with contextlib.suppress(StokerError):  # the request itself will meet whatever is wrong
            ids = await self._slots.likely_ids()
            paths = [
                f"/slots/{ids[slot]}?action=erase" for slot in victims if slot in ids and not slot.is_taken
            ]
            # The server puts off erasing a slot that has just become busy, so this does not wait for long.
            await asyncio.gather(*(self._client.probe(path, {}, timeout_s=1) for path in paths))
