"""Which prompt each of llama-server's slots holds, and the slot's id where that is known.

A request that names no slot leaves the choice to the server, which then also draws on its prompt cache in
RAM. So requests name their slots only while one of them needs a certain slot. The ids are looked up then, and
forgotten with the next request that names none.
"""

import asyncio
from dataclasses import dataclass

from engine.backends.llamacpp.prefixes.prompts import common_length
from engine.calls.client import Client
from utils import aio

_SIMILAR = 0.1  # the server prefers a slot that holds more than this share of a prompt
_POLL_S = 0.01
_TYPICAL_BYTES = 1000  # in a shorter prompt, the template's own tokens weigh too much


@dataclass(eq=False)
class Slot:
    prompt: bytes = b""
    cached: int = 0  # how many bytes of the prompt it held before its request
    tokens: int = 0  # of the prompt and the answer
    id: int | None = None
    is_taken: bool = False
    is_sent: bool = False  # its request has gone to the server


class Slots:
    def __init__(self, client: Client, count: int) -> None:
        self._client = client
        self._all = [Slot() for _ in range(count)]  # the most recently used comes last
        self._reserved: set[Slot] = set()  # their requests need this very slot, and have not begun in it
        self._unplaced: set[Slot] = set()  # sent with no id, and the server has not yet chosen
        self._looking_up = asyncio.Lock()
        self.tokens_a_byte = 0.25  # as of the last long prompt that the server counted

    @property
    def tokens(self) -> int:
        return sum(slot.tokens for slot in self._all)

    def idle(self) -> list[Slot]:
        """The least recently used comes first."""
        return [slot for slot in self._all if not slot.is_taken]

    def take(self, prompt: bytes) -> Slot | None:
        """The idle slot that the server would choose: the most similar, or else the least recently used."""
        cached = {slot: common_length(prompt, slot.prompt) for slot in self.idle()}
        if not cached:
            return None
        slot = max(cached, key=cached.__getitem__)
        if cached[slot] <= _SIMILAR * len(prompt):
            slot = next(iter(cached))
        slot.prompt = prompt
        slot.cached = cached[slot]
        slot.is_taken = True
        return slot

    def shared_with_others(self, slot: Slot) -> int:
        """The longest prefix that its prompt has in common with another request's."""
        others = (other for other in self._all if other.is_taken and other is not slot)
        return max((common_length(slot.prompt, other.prompt) for other in others), default=0)

    async def reserve(self, slot: Slot) -> int:
        """Returns the slot's id. Until `mark_begun`, no other request can land in it."""
        self._reserved.add(slot)
        async with self._looking_up:
            while slot.id is None:
                await aio.until(lambda: not self._unplaced, _POLL_S)
                for found, found_id in (await self.likely_ids()).items():
                    found.id = found_id
                if slot.id is None:  # the server has yet to notice that a caller has left
                    await asyncio.sleep(_POLL_S)
        return slot.id

    async def mark_sent(self, slot: Slot) -> dict[str, int]:
        """Call this just before the slot's request is sent. Returns the fields to add to it."""
        if self._reserved:
            fields = {"id_slot": await self.reserve(slot)}
        else:
            fields = {}
            self._unplaced.add(slot)
            for other in self._all:
                other.id = None
        slot.is_sent = True
        self._all.remove(slot)
        self._all.append(slot)
        return fields

    def mark_begun(self, slot: Slot) -> None:
        """The server has begun on the slot's request."""
        self._reserved.discard(slot)
        self._unplaced.discard(slot)

    def counted(self, slot: Slot, prompt_tokens: int) -> None:
        slot.tokens = prompt_tokens
        if len(slot.prompt) >= _TYPICAL_BYTES:
            self.tokens_a_byte = prompt_tokens / len(slot.prompt)

    def release(self, slot: Slot) -> None:
        if slot in self._unplaced or not slot.is_sent:  # the server has read no more of the prompt
            slot.prompt = slot.prompt[: slot.cached]
        self.mark_begun(slot)
        slot.is_taken = False
        slot.is_sent = False

    async def likely_ids(self) -> dict[Slot, int]:
        """Of the slots with no request in the server. They are certain if no request is on its way there."""
        known = {slot: slot.id for slot in self._all if slot.id is not None}
        ours = [slot for slot in self._all if slot.id is None and not slot.is_sent]
        listed = await self._client.json("/slots", None)
        theirs = [
            entry for entry in listed if not entry["is_processing"] and entry["id"] not in known.values()
        ]
        # Task ids rise, so the server's idle slots are in the same order of last use as ours.
        theirs.sort(key=lambda entry: entry.get("id_task", -1))
        pairs = zip(reversed(ours), reversed(theirs), strict=False)
        return known | {slot: entry["id"] for slot, entry in pairs}
