"""What the scheduler learns about a pool as sequences pass through it."""

import asyncio
import collections
import contextlib
import statistics
from collections.abc import Awaitable, Callable

from engine.calls.continuing import Demand
from engine.scheduler.entries import Pool
from utils import aio

_RECENT = 64  # answers and prompts from which the usual lengths are taken
_FIRST_ANSWER_TOKENS = 256
_FIRST_JOB_TOKENS = 2048
_POLL_S = 0.02
_MOST_WAIT_S = 5  # for the engine to notice a hang-up. Another client may be keeping its slots busy


class PoolState:
    def __init__(self, tokens: int, cheap_tokens: int | None = None) -> None:
        self.now = Pool(tokens, cheap_tokens or tokens, _FIRST_ANSWER_TOKENS)
        self._cheap_tokens = self.now.cheap_tokens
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
        leaving = self.now.leaving + (tokens if has_hung_up else 0)
        self.now = self.now._replace(leaving=leaving, largest_leftover=max(self.now.largest_leftover, tokens))

    def emptied(self) -> None:
        self.now = self.now._replace(leaving=0, largest_leftover=0)

    def check_hang_ups(self, has_noticed: Callable[[], Awaitable[bool]], then: Callable[[], None]) -> None:
        """Ask in the background until the engine has let go of the tokens that are leaving now."""
        tokens = self.now.leaving

        async def poll() -> None:
            while not await has_noticed():
                await asyncio.sleep(_POLL_S)

        async def check() -> None:
            with contextlib.suppress(TimeoutError):
                await aio.within(_MOST_WAIT_S, poll())
            self.now = self.now._replace(leaving=max(self.now.leaving - tokens, 0))
            self._check = None
            then()

        if tokens and self._check is None:
            self._check = asyncio.create_task(check())
