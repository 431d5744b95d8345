"""Finds the request that brought an engine down, by running each suspect alone on the restarted one."""

import collections
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection

from engine.calls.request import Request
from engine.scheduler import losses
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import Sequence
from engine.scheduler.suspects import fingerprint
from utils import aio, jsonio
from utils.errors import EngineDied, StokerError

_ALL_TRIALS_S = 120
_EXTRA_TOKENS = 64  # a trial runs this far past twice the point at which the engine was lost
_LONG_PROMPT_BYTES = 4000
# Most crashes and hangs come from compiling one of these.
_RISKY_FIELDS = {"response_format", "json_schema", "grammar", "format", "tools", "structured_outputs"}

# Raises unless the engine answers a short request. Its argument says whether a long prompt went before.
Probe = Callable[[bool], Awaitable[None]]


class CulpritSearch:
    """For one loss of the engine. The search outlasts the further losses that its own trials cause."""

    def __init__(self, scheduler: Scheduler, loss: StokerError, earlier: Collection[bytes]) -> None:
        """`earlier` are the fingerprints of the last search's suspects, if that found no culprit."""
        self._scheduler = scheduler
        self._earlier = earlier
        self._lost_at = time.perf_counter()
        self._losses = [loss.message]  # the first, and those during the present suspect's trials
        self._is_on_trial = False
        self._left_s: float = _ALL_TRIALS_S

        held = scheduler.engine_lost(loss)
        if losses.blames_nobody(loss) or not scheduler.recovers:
            held = []
        if not isinstance(loss, losses.Hang):
            held.reverse()  # a crash tends to follow the newest request, and a hang the oldest
        distinct = {fingerprint(sequence.request): sequence for sequence in held}
        self.fingerprints = set(distinct)
        likeliest_first = sorted(distinct, key=lambda key: (not _is_risky(distinct[key]), key not in earlier))
        self.suspects = collections.deque(distinct[key] for key in likeliest_first)

    async def hold_trials(self, probe: Probe, trial_s: float) -> None:
        """Return once no suspect is left, or the time is up. Raises if the engine is lost again."""
        if self.suspects:
            await probe(False)  # if this fails, the engine is broken whoever calls it
        while self.suspects and self._left_s > 0:
            suspect = self.suspects[0]
            began = time.monotonic()
            self._is_on_trial = True
            await self._try(suspect, trial_s)
            await probe(len(jsonio.dumps(suspect.request.fields)) > _LONG_PROMPT_BYTES)
            self._is_on_trial = False
            self._left_s -= time.monotonic() - began
            self._next_suspect()

    def culprit(self, loss: StokerError) -> Request | None:
        """Call this after each further loss. It blocks the suspect once that has caused enough of a kind."""
        was_on_trial = self._is_on_trial
        self._is_on_trial = False
        if not was_on_trial or losses.blames_nobody(loss):
            return None
        self._losses.append(loss.message)
        if self._losses.count(loss.message) < losses.losses_to_blame(loss):
            return None
        culprit = self.suspects[0].request
        self._scheduler.suspects.block(culprit, loss.message)
        self._next_suspect()
        # The requests of one batch share a schema, so those that have one are still tried.
        self.suspects = collections.deque(filter(_is_risky, self.suspects))
        self.fingerprints.clear()
        return culprit

    def _next_suspect(self) -> None:
        self.suspects.popleft()
        del self._losses[1:]

    async def _try(self, suspect: Sequence, trial_s: float) -> None:
        """One that is suspected a second time gets as long as it takes to reach the point of the loss."""
        run = suspect.run
        is_suspected_again = fingerprint(suspect.request) in self._earlier
        if is_suspected_again:
            reached_at = (run.last_token or run.began) if run.is_streamed else self._lost_at
            trial_s += 2 * (reached_at - run.began)
        enough_tokens = 2 * run.events + _EXTRA_TOKENS

        async with self._scheduler.trial(suspect) as trial:
            endings: list[Awaitable[object]] = [_read_to_end(trial)]
            if not is_suspected_again:
                endings.append(aio.until(lambda: trial.run.events > enough_tokens))
            with contextlib.suppress(TimeoutError):
                await aio.within(trial_s, aio.first_of(*endings))


async def _read_to_end(trial: Sequence) -> None:
    try:
        async for _ in trial.buffer:
            pass
    except EngineDied:
        raise
    except StokerError:
        pass  # the probe that follows tells whether the engine has survived


def _is_risky(sequence: Sequence) -> bool:
    return not _RISKY_FIELDS.isdisjoint(sequence.request.fields)
