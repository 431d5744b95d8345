"""What the scheduler remembers of sequences that may have brought the engine down, or are known to."""

import collections
import hashlib
import time
from collections.abc import Iterable
from typing import NamedTuple

from engine.calls.request import Request
from engine.scheduler.sequence import Sequence, State
from utils import jsonio
from utils.errors import BreaksEngine

BLOCKED_FOR_S = 3600
MOST_RERUNS = 64
MOST_UNEXPLAINED_RERUNS = 2  # the request itself may be the cause, and each loss costs a restart

_MOST_BLOCKED = 1000
_MOST_ABANDONED = 64
_STUCK_AFTER_S = 1
_INCIDENTAL_FIELDS = ("stream", "stream_options", "user", "metadata")


def fingerprint(request: Request) -> bytes:
    """The same for two requests that ask the engine for the same work."""
    fields = sorted(item for item in request.fields.items() if item[0] not in _INCIDENTAL_FIELDS)
    try:
        return hashlib.sha256(jsonio.dumps([request.path, request.model, request.adapter, fields])).digest()
    except TypeError:  # it is not JSON, so the client refuses it before it is sent
        return b""


class _Block(NamedTuple):
    until: float
    cause: str


class Suspects:
    def __init__(self) -> None:
        self.culprits = 0  # how many were ever blocked
        # They ended while the engine showed no progress on them, so it may still be stuck on them.
        self.abandoned: collections.deque[Sequence] = collections.deque(maxlen=_MOST_ABANDONED)
        self._blocks: dict[bytes, _Block] = {}

    def block(self, request: Request, cause: str) -> None:
        self._blocks[fingerprint(request)] = _Block(time.monotonic() + BLOCKED_FOR_S, cause)
        self.culprits += 1
        if len(self._blocks) > _MOST_BLOCKED:
            del self._blocks[next(iter(self._blocks))]

    def refusal(self, request: Request) -> BreaksEngine | None:
        block = self._blocks.get(fingerprint(request)) if self._blocks else None
        if block is None or block.until <= time.monotonic():
            return None
        return BreaksEngine(
            f"This request brings the engine down, even when it runs alone: {block.cause} It is refused "
            "for an hour. Look at its schema, grammar and sampling options."
        )

    def note_abandoned(self, sequence: Sequence) -> None:
        """Call this before a sequence ends with its answer unfinished."""
        if sequence.was_lost or sequence.is_trial:  # the search has it already
            return
        last_token = sequence.run.last_token
        is_silent = last_token is None or time.perf_counter() - last_token > _STUCK_AFTER_S
        if sequence.state is State.LOST or (sequence.state is State.RUNNING and is_silent):
            self.abandoned.append(sequence)

    def forget(self, cleared: Iterable[Sequence]) -> None:
        """The engine has made progress since these were abandoned, so it is not stuck on them."""
        for sequence in cleared:
            if sequence in self.abandoned:
                self.abandoned.remove(sequence)

    def allows_rerun(self, sequence: Sequence) -> bool:
        """Count one more loss of the engine under this sequence. False once there have been too many."""
        sequence.reruns += 1
        if sequence.task and sequence.generated_this_turn > 0:  # it keeps what it has written
            sequence.unexplained_reruns = 0
        elif sequence.culprits_before == self.culprits:
            sequence.unexplained_reruns += 1
        return sequence.reruns <= MOST_RERUNS and sequence.unexplained_reruns <= MOST_UNEXPLAINED_RERUNS
