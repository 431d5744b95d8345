"""How many jobs to ask the queue for. A poll cannot choose their routes, and a job cannot be handed back."""

import collections
import time

from engine.link import Link
from engine.pool import Pool
from stoker.platforms.runpod.prefetch import Prefetch


class Intake:
    def __init__(self, pool: Pool) -> None:
        self._main, *self._sides = pool.links
        self._ahead, self._polls = pool.settings.prefetch, pool.settings.max_polls
        self._prefetch = Prefetch()
        self.in_handler = collections.Counter[Link]()  # jobs in a slot, or waiting for one

    def handler_finished(self, link: Link, began: float) -> None:
        self.in_handler[link] -= 1
        if link is self._main:
            now = time.monotonic()
            self._prefetch.slot_freed(now, now - began)

    def room(self, round_trip_s: float) -> int:
        """No more than could start, if all were the main engine's."""
        slots, free = self._main.slots, self._free(self._main)
        delay_s = round_trip_s * (1 + 1 / self._polls)  # a poll may first have to wait for another's end
        ahead = self._prefetch.count(delay_s) if self._ahead is None else self._ahead
        room = free + (ahead if self._prefetch.is_due(time.monotonic()) else 0)
        sides = [self._free(link) for link in self._sides]
        room += sum(min(count, 0) for count in sides)  # jobs that wait for a side engine take up room too
        # An embedding should pass a long chat. The price is that one chat may be taken, and wait here.
        if ahead and free == 0 and any(count > 0 for count in sides) and min(sides) >= 0:
            room = max(room, 1)
        return min(room, slots)

    def _free(self, link: Link) -> int:
        """A job may hold several slots, one for each of its choices."""
        return link.slots - max(self.in_handler[link], link.waiting + link.running)
