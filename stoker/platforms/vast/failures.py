"""Decides which failures a caller should try again. Vast's client retries 408, 429 and 5xx without end."""

import hashlib
import time

from utils.errors import StokerError

PERMANENT = 424  # Failed Dependency, which TGI also uses for a failed generation
REMEMBER_S = 3600
_MAX_REMEMBERED = 10_000


class Failures:
    """A 500 or 501 is permanent at once. Another 5xx or a 408 is permanent when the same request fails twice.

    So a request that kills or hangs the engine is not retried for ever, and the others in flight are retried.
    """

    def __init__(self) -> None:
        self._failed_at: dict[bytes, float] = {}

    def status(self, error: StokerError, shown: int, shared: bool, request: bytes, began: float) -> int:
        """The status to send in place of `shown`, which is the dialect's.

        `shared` says that the failure hit every running request. `began` is by `time.monotonic()`.
        """
        if error.status < 500 and error.status != 408:
            return shown
        if error.status in (500, 501) and not shared:
            return PERMANENT
        status = 500 if shown == PERMANENT else shown  # TGI's dialect says 424 for 500
        key = hashlib.sha256(request).digest()
        earlier = self._failed_at.pop(key, None)
        self._failed_at[key] = time.monotonic()
        if len(self._failed_at) > _MAX_REMEMBERED:
            del self._failed_at[next(iter(self._failed_at))]
        # An identical request that was in flight beside this one met the same failure, and does not count.
        is_retry = earlier is not None and 0 < began - earlier < REMEMBER_S
        return PERMANENT if is_retry else status
