"""Predicts, from how fast jobs have been ending, how many slots are about to come free."""

import collections
import math

FREE_EVERY_S = 0.25
_WINDOW_S = 1.0


class Turnover:
    def __init__(self) -> None:
        self._endings: collections.deque[float] = collections.deque()
        self._last_job_s = 0.0

    def job_ended(self, now: float, job_s: float) -> None:
        self._endings.append(now)
        self._last_job_s = job_s
        while self._endings[0] < now - _WINDOW_S:
            self._endings.popleft()

    def is_brisk(self, now: float) -> bool:
        """Whether a slot can be expected to come free within FREE_EVERY_S."""
        if len(self._endings) < 2 or now - self._endings[-1] > FREE_EVERY_S:
            return False
        is_frequent = self._span_s / (len(self._endings) - 1) <= FREE_EVERY_S
        # Long jobs that began together end together, and then no slot comes free for as long again.
        is_one_burst = self._span_s < FREE_EVERY_S and self._last_job_s > _WINDOW_S
        return is_frequent and not is_one_burst

    def endings_within(self, seconds: float) -> int:
        """As many as are expected, and two standard deviations more."""
        expected = seconds * len(self._endings) / max(self._span_s, FREE_EVERY_S)
        return max(1, math.ceil(expected + 2 * math.sqrt(expected)))

    @property
    def _span_s(self) -> float:
        return self._endings[-1] - self._endings[0] if self._endings else 0
