"""Stoker's picture of llama-server's slots: the prompt that each holds, and its number if that is known.

A request that names no slot leaves the choice to the server, which then also draws on its prompt cache in
RAM. So slots are named only while a request has plans for one. Their numbers are found out then, and
forgotten with the next request that names none.
"""

import asyncio
from dataclasses import dataclass

from engine.calls.client import Client
from utils import aio

_QUICK_BYTES = 64
_SIMILAR = 0.1  # the server prefers a slot that holds more than this share of a prompt
_POLL_S = 0.01


def common_length(one: bytes, other: bytes) -> int:
    """Of their common beginning; 0 if that is negligible."""
    if len(one) < _QUICK_BYTES or not other.startswith(one[:_QUICK_BYTES]):
        return 0
    low, high = _QUICK_BYTES, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if other.startswith(one[low:middle], low) else (low, middle - 1)
    return low


@dataclass(eq=False)
class Seat:
    prompt: bytes = b""
    cached: int = 0  # how much of the prompt the slot holds already
    number: int | None = None
    is_taken: bool = False
    is_running: bool = False  # its request has been sent


class Seats:
    def __init__(self, client: Client, count: int) -> None:
        self._client = client
        self._all = [Seat() for _ in range(count)]  # the most recently used comes last
        self._planning: set[Seat] = set()  # they need a certain slot, and the server has not begun on it
        self._unplaced: set[Seat] = set()  # sent with no number, and the server has not yet chosen
        self._asking = asyncio.Lock()

    def take(self, prompt: bytes) -> Seat | None:
        """The idle seat that the server would choose."""
        held = {seat: common_length(prompt, seat.prompt) for seat in self._all if not seat.is_taken}
        if not held:
            return None
        seat = max(held, key=held.__getitem__)
        seat = seat if held[seat] > _SIMILAR * len(prompt) else next(iter(held))
        seat.prompt, seat.cached, seat.is_taken = prompt, held[seat], True
        return seat

    def shared_with_others(self, seat: Seat) -> int:
        others = (other for other in self._all if other.is_taken and other is not seat)
        return max((common_length(seat.prompt, other.prompt) for other in others), default=0)

    async def number(self, seat: Seat) -> int:
        """From this call until `placed`, no other request can take the seat's slot."""
        self._planning.add(seat)
        async with self._asking:
            while seat.number is None:
                await aio.until(lambda: not self._unplaced, _POLL_S)
                await self._find_numbers()
                if seat.number is None:  # the server has yet to notice that a caller has left
                    await asyncio.sleep(_POLL_S)
        return seat.number

    async def depart(self, seat: Seat) -> dict[str, int]:
        """Call this just before the seat's request is sent. Returns the fields to add to it."""
        if self._planning:
            fields = {"id_slot": await self.number(seat)}
        else:
            fields = {}
            self._unplaced.add(seat)
            for other in self._all:
                other.number = None
        seat.is_running = True
        self._all.remove(seat)
        self._all.append(seat)
        return fields

    def placed(self, seat: Seat) -> None:
        self._planning.discard(seat)
        self._unplaced.discard(seat)

    def release(self, seat: Seat) -> None:
        if seat in self._unplaced or not seat.is_running:
            seat.prompt = seat.prompt[: seat.cached]
        self.placed(seat)
        seat.is_taken = seat.is_running = False

    async def _find_numbers(self) -> None:
        """Task ids rise, so idle slots and idle seats are in the same order of last use."""
        seats = [seat for seat in self._all if seat.number is None and not seat.is_running]
        known, slots = {seat.number for seat in self._all}, await self._client.json("/slots", None)
        idle = [slot for slot in slots if not slot["is_processing"] and slot["id"] not in known]
        idle.sort(key=lambda slot: slot.get("id_task", -1))
        for seat, slot in zip(reversed(seats), reversed(idle), strict=False):
            seat.number = slot["id"]
