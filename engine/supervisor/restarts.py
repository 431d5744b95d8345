"""How often an engine may be started again, and how soon."""

import asyncio
import time

from utils.errors import EngineUnavailable, StokerError

_WINDOW_S = 3600
_EXTRA_RESTARTS = 3  # allowed past the limit while we test whether one request causes the crash
_MOST_CULPRITS_IN_A_ROW = 20  # with no request answered in between, the engine fails whatever it is sent
_RECENT_S = 30  # restarts that follow each other within this time get longer and longer pauses
_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 8


class RestartBudget:
    def __init__(self, per_hour: int) -> None:
        self._per_hour = per_hour
        self._times: list[float] = []  # of the restarts that count
        self._before_loss = 0  # how many of them came before the present loss
        self._culprits_in_a_row = 0
        self._answered_at_last_culprit = 0

    def begin(self) -> None:
        """Call this at each loss of an engine that was serving."""
        self._times = [when for when in self._times if when > time.monotonic() - _WINDOW_S]
        self._before_loss = len(self._times)

    async def spend(self, loss: StokerError, *, has_suspects: bool) -> None:
        """Wait until the engine may start, or raise."""
        extra = _EXTRA_RESTARTS if has_suspects and self._per_hour else 0
        if len(self._times) >= self._per_hour + extra:
            raise self._giving_up(loss)
        recent = sum(when > time.monotonic() - _RECENT_S for when in self._times)
        if recent:
            await asyncio.sleep(min(_FIRST_PAUSE_S * 2 ** (recent - 1), _LONGEST_PAUSE_S))
        self._times.append(time.monotonic())

    def refund(self, answered: int) -> bool:
        """A request caused this loss, so its restarts do not count. False after too many such in a row.

        `answered` is the running total of requests that the engine has answered.
        """
        if answered != self._answered_at_last_culprit:
            self._culprits_in_a_row = 0
        self._culprits_in_a_row += 1
        self._answered_at_last_culprit = answered
        if self._culprits_in_a_row > _MOST_CULPRITS_IN_A_ROW:
            return False
        del self._times[self._before_loss :]
        return True

    def settle(self, loss: StokerError) -> None:
        """Raise if extra restarts were taken, and no culprit was found to refund them."""
        if len(self._times) > self._per_hour:
            raise self._giving_up(loss)

    def _giving_up(self, loss: StokerError) -> EngineUnavailable:
        return EngineUnavailable(
            f"{loss.message} Giving up after {len(self._times)} restarts (MAX_RESTARTS)."
        )
