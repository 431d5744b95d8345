"""How many jobs a worker should take from a queue. A job that was taken cannot be handed back."""

import time
from collections.abc import Sequence

from engine.link import Link
from engine.loading.loader import Loader
from engine.scheduler.scheduler import Scheduler

_LEAST_GROUPED = 64
_GROUPED_PER_SLOT = 8


class Intake:
    def __init__(self, links: Sequence[Link], loader: Loader | None) -> None:
        """The first link is the main engine's."""
        self._links = links
        self._loader = loader
        settings = links[0].settings
        self._prefetch = settings.prefetch
        # Jobs are taken ahead, so that those for one model or adapter can run together.
        self.groups_jobs = bool(loader or settings.lora_adapters) and settings.prefetch != 0

    def room(self, fetch_s: float) -> int:
        """For a queue that needs `fetch_s` to bring more.

        A job's route is not known beforehand. So this is no more than could start if all were for the
        busiest chat model, and a few ahead while its slots are coming free briskly.
        """
        chat, *others = self._loaded()
        if chat.is_paused:
            return 0
        ahead = chat.turnover.endings_within(fetch_s) if self._prefetch is None else self._prefetch
        room = chat.room - self._jobs_for_unloaded_models + self.awaiting_their_turn
        if chat.turnover.is_brisk(time.monotonic()):
            room += ahead
        other_rooms = [other.room for other in others]
        room += sum(min(count, 0) for count in other_rooms)  # jobs that wait for another engine count too
        # An embedding should pass a long chat. The price is that one chat may be taken, and wait here.
        if ahead and chat.room == 0 and others and min(other_rooms) >= 0 and max(other_rooms) > 0:
            room = max(room, 1)
        return min(room, chat.slots)

    @property
    def awaiting_their_turn(self) -> int:
        """The jobs for another model or adapter than the one that runs. Up to a limit, they take no room."""
        if not self.groups_jobs:
            return 0
        chat = self._loaded()[0]
        count = chat.waiting_for_adapter + self._jobs_for_unloaded_models
        if self._loader:
            count += self._loader.adapters.waiting
        return min(count, self._prefetch or max(_LEAST_GROUPED, _GROUPED_PER_SLOT * chat.slots))

    @property
    def _jobs_for_unloaded_models(self) -> int:
        return sum(link.scheduler.jobs for link in self._links if link.scheduler.is_paused)

    def _loaded(self) -> list[Scheduler]:
        """The schedulers of the models that are loaded. The busiest chat model's comes first."""
        loaded = [link for link in self._links if not link.scheduler.is_paused]
        chats = [link for link in loaded if not link.task]
        first = max(chats, key=lambda link: link.scheduler.jobs, default=self._links[0])
        return [first.scheduler, *(link.scheduler for link in loaded if link is not first)]
