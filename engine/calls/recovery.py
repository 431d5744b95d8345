"""What becomes of the requests in an engine that dies or hangs: who is suspected, refused or run again."""

import asyncio
import collections
import hashlib
import time
from dataclasses import dataclass, field

from engine.calls.request import Request
from utils import jsonio
from utils.errors import BreaksEngine, StokerError

MOST_RERUNS = 64
MOST_UNEXPLAINED = 2  # reruns after a loss with no culprit: the request may be it, and each costs a restart
REFUSED_FOR_S = 3600

_MOST_REFUSED = 1000
_MOST_ABANDONED = 64
_STUCK_AFTER_S = 1
_DELIVERED_PATIENCE_S = 10  # a stream that cannot go on waits this long to learn whether it is to blame
_INCIDENTAL = ("stream", "stream_options", "user", "metadata")


class Rerun(Exception):
    """The engine is back, and the request has delivered nothing: send it again."""


@dataclass(eq=False)
class Run:
    """One stay of a request in the engine."""

    request: Request
    streamed: bool  # from the engine, so that its progress shows
    culprits: int  # how many had been found when it began
    delivered: bool = False  # the caller has part of the answer
    events: int = 0
    began: float = field(default_factory=time.monotonic)
    last_seen: float = field(default_factory=time.monotonic)
    was_lost: bool = False  # the engine was restarted under it

    def progressed(self, *, delivered: bool) -> None:
        self.events += 1
        self.delivered, self.last_seen = delivered, time.monotonic()


def fingerprint(request: Request) -> bytes:
    fields = sorted((name, value) for name, value in request.fields.items() if name not in _INCIDENTAL)
    try:
        return hashlib.sha256(jsonio.dumps([request.path, fields])).digest()
    except TypeError:  # the client refuses it before it is sent
        return b""


class Recovery:
    """One for each link. It does nothing until a supervisor that owns the engine sets `is_on`."""

    def __init__(self) -> None:
        self.is_on = False
        self.runs: dict[Run, None] = {}  # oldest first
        self.answered = 0  # requests that ran to their end
        # The caller left while it saw no progress. The engine may still be stuck on it.
        self.abandoned: collections.deque[Run] = collections.deque(maxlen=_MOST_ABANDONED)
        self._refused: dict[bytes, tuple[float, str]] = {}  # until when, and what it did to the engine
        self._culprits = 0
        self._settled = asyncio.Event()

    def begin(self, request: Request, *, streamed: bool) -> Run:
        run = Run(request, streamed, self._culprits)
        self.runs[run] = None
        return run

    def end(self, run: Run, *, abandoned: bool) -> None:
        del self.runs[run]
        was_stuck = not run.events or time.monotonic() - run.last_seen > _STUCK_AFTER_S
        if self.is_on and abandoned and was_stuck and not run.was_lost:
            self.abandoned.append(run)

    def forget(self, cleared: set[Run]) -> None:
        """The engine has made progress since these were abandoned."""
        for run in cleared.intersection(self.abandoned):
            self.abandoned.remove(run)

    def check(self, request: Request) -> None:
        """Raise if this request was found to bring the engine down."""
        if self._refused:
            until, cause = self._refused.get(fingerprint(request), (0, ""))
            if until > time.monotonic():
                raise BreaksEngine(
                    f"This request brings the engine down, even when it runs alone: {cause} It is refused "
                    "for an hour. Look at its schema, grammar and sampling options."
                )

    def refuse(self, request: Request, cause: str) -> None:
        self._refused[fingerprint(request)] = time.monotonic() + REFUSED_FOR_S, cause
        self._culprits += 1
        if len(self._refused) > _MOST_REFUSED:
            del self._refused[next(iter(self._refused))]

    def suspects(self) -> list[Run]:
        """Call this when the engine is lost: all that it held, oldest first."""
        held = [*self.abandoned, *self.runs]
        self.abandoned.clear()
        for run in held:
            run.was_lost = True
        return held

    def settle(self) -> None:
        """The supervisor has found out what it could."""
        self._settled.set()
        self._settled = asyncio.Event()

    async def verdict(self, run: Run, error: StokerError, *, is_settled: bool) -> Exception:
        """What to raise for a request that lost touch with the engine: a refusal, `Rerun` or `error`."""
        if self.is_on and not is_settled:
            settled = asyncio.ensure_future(self._settled.wait())
            try:
                await asyncio.wait([settled], timeout=_DELIVERED_PATIENCE_S if run.delivered else None)
            finally:
                settled.cancel()
        self.check(run.request)
        if not (self.is_on and run.was_lost) or run.delivered:
            return error
        run.request.reruns += 1
        run.request.unexplained += run.culprits == self._culprits
        is_within = run.request.reruns <= MOST_RERUNS and run.request.unexplained <= MOST_UNEXPLAINED
        return Rerun() if is_within else error
