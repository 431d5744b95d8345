"""What the scheduler learns about a pool as sequences pass through it."""

import asyncio
import collections
import statistics
from collections.abc import Awaitable, Callable

from engine.calls.continuing import Demand
from engine.scheduler.entries import Pool

_RECENT = 64  # answers and prompts from which the usual lengths are taken
_FIRST_ANSWER_TOKENS = 256
_FIRST_JOB_TOKENS = 2048
_POLL_S = 0.02
_MOST_WAIT_S = 5  # for the engine to notice a hang-up. Another client may be keeping its slots busy


class PoolState:
    def __init__(self, tokens: int, on_room: Callable[[], None], cheap_tokens: int | None = None) -> None:
        """`on_room` is called when the tokens of calls that have hung up no longer count."""
        self.now = Pool(tokens, cheap_tokens or tokens, _FIRST_ANSWER_TOKENS)
        self._cheap_tokens = self.now.cheap_tokens
        self._on_room = on_room
        self._hang_ups: dict[object, int] = {}  # the tokens of each
        self._check: asyncio.Task[None] | None = None
        self._answers: collections.deque[int] = collections.deque(maxlen=_RECENT)
        self._prompts: collections.deque[int] = collections.deque(maxlen=_RECENT)

    @property
    def usual_job_tokens(self) -> int:
        if not self._prompts:
            return _FIRST_JOB_TOKENS
        return int(statistics.median(self._prompts)) + self.now.usual_answer // 2 + 1

    def arrived(self, demand: Demand) -> None:
        self._prompts.append(demand.prompt_tokens)
        # Histories slow the others down whether they run or lie idle, so they may as well run.
        self.now = self.now._replace(
            cheap_tokens=self.now.tokens if demand.finds_histories else self._cheap_tokens
        )

    def answer_ended(self, tokens: int) -> None:
        self._answers.append(tokens)
        self.now = self.now._replace(usual_answer=sum(self._answers) // len(self._answers))

    def slot_left(self, tokens: int, *, has_hung_up: bool) -> None:
        self.now = self.now._replace(largest_leftover=max(self.now.largest_leftover, tokens))
        if has_hung_up:
            hang_up = object()
            self._hang_ups[hang_up] = tokens
            self.now = self.now._replace(leaving=self.now.leaving + tokens)
            asyncio.get_running_loop().call_later(_MOST_WAIT_S, self._release, {hang_up})

    def emptied(self) -> None:
        self._hang_ups.clear()
        self.now = self.now._replace(leaving=0, largest_leftover=0)

    def check_hang_ups(self, has_noticed: Callable[[], Awaitable[bool]]) -> None:
        """Ask in the background until the engine has let go of the tokens that are leaving now."""

        async def check(hang_ups: set[object]) -> None:
            try:
                while hang_ups & self._hang_ups.keys() and not await has_noticed():
                    await asyncio.sleep(_POLL_S)
            finally:
                self._check = None
            self._release(hang_ups)

        if self._hang_ups and self._check is None:
            self._check = asyncio.create_task(check(set(self._hang_ups)))

    def _release(self, hang_ups: set[object]) -> None:
        tokens = sum(self._hang_ups.pop(hang_up, 0) for hang_up in hang_ups)
        self.now = self.now._replace(leaving=self.now.leaving - tokens)
        self._on_room()
