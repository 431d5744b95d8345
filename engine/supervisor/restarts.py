"""How often an engine may be started again, and how soon."""

import asyncio
import time

from utils.errors import EngineUnavailable, StokerError

_WINDOW_S = 3600
_CREDIT = 3  # restarts beyond the limit, while there are suspects whose guilt would excuse them
_MOST_EXCUSES_IN_A_ROW = 20  # with no request answered in between: the engine fails whatever it is sent
_HASTY_S = 30  # restarts that follow each other within this time get longer and longer pauses
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 8


class RestartBudget:
    def __init__(self, per_hour: int) -> None:
        self._per_hour = per_hour
        self._spent: list[float] = []  # when
        self._before = 0  # how many of them came before the present loss
        self._excuses = self._answered = 0

    def begin(self) -> None:
        """Call this at each loss of an engine that was serving."""
        self._spent = [when for when in self._spent if when > time.monotonic() - _WINDOW_S]
        self._before = len(self._spent)

    async def spend(self, loss: StokerError, *, on_credit: bool) -> None:
        """Wait until the engine may start, or raise."""
        if len(self._spent) >= self._per_hour + (_CREDIT if on_credit and self._per_hour else 0):
            raise self._giving_up(loss)
        if hasty := sum(when > time.monotonic() - _HASTY_S for when in self._spent):
            await asyncio.sleep(min(_FIRST_PAUSE_S * 2 ** (hasty - 1), _LONGEST_PAUSE_S))
        self._spent.append(time.monotonic())

    def excuse(self, answered: int) -> bool:
        """A request caused this loss, so its restarts do not count. `answered` is a running total."""
        self._excuses, self._answered = (self._excuses if answered == self._answered else 0) + 1, answered
        if self._excuses > _MOST_EXCUSES_IN_A_ROW:
            return False
        del self._spent[self._before :]
        return True

    def settle(self, loss: StokerError) -> None:
        """Raise if restarts were taken on credit, and nothing has excused them."""
        if len(self._spent) > self._per_hour:
            raise self._giving_up(loss)

    def _giving_up(self, loss: StokerError) -> EngineUnavailable:
        return EngineUnavailable(
            f"{loss.message} Giving up after {len(self._spent)} restarts (MAX_RESTARTS)."
        )
