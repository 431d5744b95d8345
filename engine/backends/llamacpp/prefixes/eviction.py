"""Makes room in a pool by emptying the idle slots that were used longest ago.

Left to itself, llama-server empties the idle slot with the lowest id, which is also the one that it fills
next. So live conversations would push each other out, while dead ones stayed. And it makes no room at all for
a restored prefix.
"""

import asyncio
import collections
import contextlib

from engine.backends.llamacpp.prefixes.slots import Slot, Slots
from engine.calls.client import Client
from utils.errors import StokerError

_SLACK = 0.1  # of the pool is freed beyond the need, so that few requests have to wait for an eviction
_BYTES_A_TOKEN = 3  # for a prompt that the server has not counted yet
_OPENING_BYTES = 512  # by which an evicted conversation is known again
_MEMORY = 64  # requests for which one that came back is remembered, and evicted ones likewise


class Eviction:
    """`cheap_tokens` is less than `tokens` on a build where idle slots slow the others down."""

    def __init__(self, client: Client, slots: Slots, tokens: int, cheap_tokens: int) -> None:
        self._client = client
        self._slots = slots
        self._tokens = tokens
        self._cheap_tokens = cheap_tokens
        self._evicted: collections.deque[bytes] = collections.deque(maxlen=_MEMORY)
        self._requests_since_a_return = _MEMORY

    async def make_room(self, slot: Slot) -> None:
        """For the prompt that `slot` has just been taken for."""
        has_returned = slot.cached >= max(_OPENING_BYTES, slot.bytes_before // 2)
        if has_returned or slot.prompt[:_OPENING_BYTES] in self._evicted:
            self._requests_since_a_return = 0
        else:
            self._requests_since_a_return += 1
        # Histories are worth their cost only while conversations come back for them.
        most = self._tokens if self._requests_since_a_return < _MEMORY else self._cheap_tokens

        slot.tokens = max(slot.tokens, len(slot.prompt) // _BYTES_A_TOKEN)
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
            if len(slot.prompt) >= _OPENING_BYTES:
                self._evicted.append(slot.prompt[:_OPENING_BYTES])
            slot.prompt = b""
            slot.tokens = 0
        with contextlib.suppress(StokerError):  # the request itself will meet whatever is wrong
            ids = await self._slots.likely_ids()
            paths = [
                f"/slots/{ids[slot]}?action=erase" for slot in victims if slot in ids and not slot.is_taken
            ]
            # The server puts off erasing a slot that has just become busy, so this does not wait for long.
            await asyncio.gather(*(self._client.probe(path, {}, timeout_s=1) for path in paths))
