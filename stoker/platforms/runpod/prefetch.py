"""Decides whether, and how many, jobs to take ahead of a free slot."""

import collections
import math

FREE_EVERY_S = 0.25
_WINDOW_S = 1.0


class Prefetch:
    """A job cannot be handed back, so one is taken ahead only when a slot is about to come free."""

    def __init__(self) -> None:
        self._freed: collections.deque[float] = collections.deque()
        self._last_job_s = 0.0

    def slot_freed(self, now: float, job_s: float) -> None:
        self._freed.append(now)
        self._last_job_s = job_s
        while self._freed[0] < now - _WINDOW_S:
            self._freed.popleft()

    def is_due(self, now: float) -> bool:
        if len(self._freed) < 2 or now - self._freed[-1] > FREE_EVERY_S:
            return False
        span_s = self._freed[-1] - self._freed[0]
        often = span_s / (len(self._freed) - 1) <= FREE_EVERY_S
        # Long jobs that began together end together, and then no slot comes free for as long again.
        one_burst = span_s < FREE_EVERY_S and self._last_job_s > _WINDOW_S
        return often and not one_burst

    def count(self, delay_s: float) -> int:
        """As many slots as come free while more jobs are fetched, and two standard deviations more."""
        span_s = self._freed[-1] - self._freed[0] if self._freed else 0
        expected = delay_s * len(self._freed) / max(span_s, FREE_EVERY_S)
        return max(1, math.ceil(expected + 2 * math.sqrt(expected)))
