"""Finds the request that brought an engine down, by running each suspect alone on the restarted one."""

import asyncio
import collections
import time
from collections.abc import Collection

from engine.calls.recovery import Run, fingerprint
from engine.calls.request import Request
from engine.link import Link
from engine.supervisor.trials import DYING_S, Hang, prove_working, send
from utils import aio, jsonio
from utils.errors import EngineDied, EngineUnavailable, StokerError

_IN_ALL_S = 120
_LONG_BYTES = 4000
_LIKELY_FIELDS = {"response_format", "json_schema", "grammar", "format", "tools", "structured_outputs"}


class CulpritSearch:
    """For one loss of the engine. The search outlasts the further losses that its own trials cause."""

    def __init__(self, link: Link, loss: StokerError, earlier: Collection[bytes], patience_s: float) -> None:
        """`earlier` are the fingerprints of the last search's suspects, if that found no culprit."""
        self._link, self._patience_s, self._earlier = link, patience_s, earlier
        held = link.recovery.suspects()
        # A hang began with a request that has been there for long, and a crash follows a new one.
        runs = {fingerprint(run.request): run for run in (held if isinstance(loss, Hang) else held[::-1])}
        self.fingerprints = set(runs)

        def innocence(key: bytes) -> tuple[bool, bool]:
            return not _is_likely(runs[key]), key not in earlier

        self.suspects = collections.deque(runs[key] for key in sorted(runs, key=innocence))
        self._losses, self._lost_at = [loss.message], time.monotonic()
        self._is_on_trial = False
        self._left_s: float = _IN_ALL_S

    async def hold_trials(self) -> None:
        """Return once no suspect is left. Raises if the engine is lost again."""
        if self.suspects:
            await self._require_working(self._patience_s)  # or the engine is broken, whoever calls it
        while self.suspects and self._left_s > 0:
            run, began, self._is_on_trial = self.suspects[0], time.monotonic(), True
            try:
                await self._replay(run)
            except EngineDied:
                raise
            except (TimeoutError, StokerError):
                pass
            # The engine cannot be stopped within a batch of a long prompt, and is silent for as long.
            is_long = len(jsonio.dumps(run.request.fields)) > _LONG_BYTES
            await self._require_working(self._link.settings.stall_timeout if is_long else self._patience_s)
            self._left_s -= time.monotonic() - began
            self._is_on_trial = False
            self.suspects.popleft()
            del self._losses[1:]

    def culprit(self, loss: StokerError) -> Request | None:
        """After a further loss. One alone could be chance, so the suspect must have seen two of a kind."""
        was_on_trial, self._is_on_trial = self._is_on_trial, False
        if was_on_trial and loss.message in self._losses:
            culprit = self.suspects.popleft().request
            self.suspects = collections.deque(filter(_is_likely, self.suspects))  # a batch shares its schema
            self.fingerprints.clear()
            del self._losses[1:]
            return culprit
        if was_on_trial:
            self._losses.append(loss.message)
        return None

    async def _replay(self, run: Run) -> None:
        """One that is suspected again gets the time to reach the point at which the engine was lost."""
        is_again = fingerprint(run.request) in self._earlier
        ran_s = (run.last_seen if run.streamed else self._lost_at) - run.began
        limit_s = self._patience_s + (2 * ran_s if is_again else 0)
        await aio.within(
            limit_s, send(self._link, run.request, run.streamed, None if is_again else run.events)
        )

    async def _require_working(self, patience_s: float) -> None:
        try:
            await prove_working(self._link, patience_s)
        except (Hang, EngineDied):
            raise
        except EngineUnavailable:
            await asyncio.sleep(DYING_S)  # so that the supervisor can say how it ended
            raise


def _is_likely(run: Run) -> bool:
    return not _LIKELY_FIELDS.isdisjoint(run.request.fields)
